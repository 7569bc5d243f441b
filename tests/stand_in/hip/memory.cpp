// Segments, pages and their reported faults, sharing, fills and copies.
#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "tests/stand_in/hip/layer.h"

using namespace stand_in::hip;

namespace stand_in::hip {
namespace {

using detail::refuse_if;
using detail::state;

// 0 outside any.
CUdeviceptr reservation_of(CUdeviceptr address) {
  const detail::Memory& memory = state().memory;
  return memory.reserved(address, 1) ? std::prev(memory.reservations.upper_bound(address))->first
                                     : 0;
}

auto granular(const char* function, std::size_t size) {
  return locked(function, [size] {
    detail::require(size % state().config.granularity == 0, "granularity",
                    "the size is no multiple of the granularity", CUDA_ERROR_OUT_OF_MEMORY);
  });
}

// Since 6.0 the fields are in CUDA's order, whichever headers this is built with.
auto read_properties(const char* function, const hipMemAllocationProp* given,
                     CUmemAllocationProp& read) {
  return locked(function, [given, &read] {
    detail::require(layer().config.version >= 600, "argument", "HIP 5 has another layout");
    std::memcpy(&read, given, offsetof(CUmemAllocationProp, allocFlags));
    refuse_if(
        read.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE && !layer().config.exportable_pages,
        CUDA_ERROR_NOT_SUPPORTED);
  });
}

CUresult wait_before_mapping() {
  if (!config().faults.mapping_waits_for_default_stream) return CUDA_SUCCESS;
  const CUresult bound = bind_device();
  return bound != CUDA_SUCCESS ? bound : detail::enter(__func__, detail::Needs::kGpu, [] {
    const detail::Device& device = detail::device_at(detail::current_device());
    detail::Clock clock = device.legacy.clock;
    state().timeline.merge(clock, device.blocking_work);
    detail::wait_for(clock);
  });
}

template <class Result>
Result* as(auto** pointer) {
  return reinterpret_cast<Result*>(pointer);
}

}  // namespace
}  // namespace stand_in::hip

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return call_on_device(__func__, [&] { return cuMemGetInfo(free, total); });
}

hipError_t hipMalloc(void** ptr, size_t size) {
  return call_on_device(__func__, [&] { return cuMemAlloc(as<CUdeviceptr>(ptr), size); });
}

hipError_t hipFree(void* ptr) {
  return call_on_device(__func__, [&] { return cuMemFree(driver(ptr)); });
}

hipError_t hipHostMalloc(void** ptr, size_t size, unsigned int flags) {
  constexpr unsigned int kCoherent = hipHostMallocCoherent | hipHostMallocMapped;
  const auto note_coherence = locked(__func__, [&] {
    layer().incoherent.erase(driver(*ptr));
    if (flags != 0 && (flags & kCoherent) == 0) layer().incoherent.insert(driver(*ptr));
  });
  return call_on_device(__func__, [&] { return cuMemHostAlloc(ptr, size, 0); }, note_coherence);
}

hipError_t hipHostFree(void* ptr) {
  return call_on_device(__func__, [&] { return cuMemFreeHost(ptr); });
}

hipError_t hipMemGetAllocationGranularity(size_t* granularity, const hipMemAllocationProp* prop,
                                          hipMemAllocationGranularity_flags option) {
  CUmemAllocationProp read{};
  return call(__func__, read_properties(__func__, prop, read), [&] {
    return cuMemGetAllocationGranularity(granularity, &read,
                                         static_cast<CUmemAllocationGranularity_flags>(option));
  });
}

hipError_t hipMemAddressReserve(void** ptr, size_t size, size_t alignment, void* addr,
                                unsigned long long flags) {
  return call(__func__, granular(__func__, size), [&] {
    return cuMemAddressReserve(as<CUdeviceptr>(ptr), size, alignment, driver(addr), flags);
  });
}

hipError_t hipMemAddressFree(void* devPtr, size_t size) {
  const CUdeviceptr base = driver(devPtr);
  const auto intact = locked(__func__, [&] {
    refuse_if(layer().broken_reservations.contains(base), CUDA_ERROR_INVALID_VALUE);
  });
  const auto return_kept = locked(__func__, [&] {
    while (const auto kept = layer().kept_pages.extract(base)) {
      stand_in::detail::Memory& memory = state().memory;
      memory.release(*memory.handles.extract(kept.mapped()).mapped());
    }
    std::erase_if(layer().last_reservation, [&](const auto& it) { return it.second == base; });
  });
  return call(__func__, intact, [&] { return cuMemAddressFree(base, size); }, return_kept);
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t size,
                        const hipMemAllocationProp* prop, unsigned long long flags) {
  CUmemAllocationProp read{};
  stand_in::detail::Descriptor taken;
  const auto take_descriptor = locked(__func__, [&] {
    if (!layer().config.faults.pages_take_descriptors) return;
    taken = stand_in::detail::Descriptor(open("/", O_PATH | O_CLOEXEC));
    refuse_if(taken.get() < 0, CUDA_ERROR_OUT_OF_MEMORY);
  });
  return call(
      __func__, read_properties(__func__, prop, read), granular(__func__, size), take_descriptor,
      [&] { return cuMemCreate(as<CUmemGenericAllocationHandle>(handle), size, &read, flags); },
      locked(__func__, [&] { layer().page_descriptors[driver(*handle)] = std::move(taken); }));
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
  const CUmemGenericAllocationHandle page = driver(handle);
  bool kept = false;
  const auto apply_faults = locked(__func__, [&] {
    const stand_in_hip::Faults& faults = layer().config.faults;
    stand_in::detail::live(state().memory.handles, page);
    layer().page_descriptors.erase(page);
    const bool mapped = std::ranges::any_of(
        state().memory.mappings, [&](const auto& it) { return it.second.handle == page; });
    const auto was_in = layer().last_reservation.extract(page);
    if (!was_in) return;
    if (mapped && faults.early_release_breaks_address_free) {
      layer().broken_reservations.insert(was_in.mapped());
    }
    if (faults.pages_stay_with_addresses) layer().kept_pages.emplace(was_in.mapped(), page);
    kept = faults.pages_stay_with_addresses || faults.release_frees_nothing;
  });
  return call(__func__, apply_faults, [&] { return kept ? CUDA_SUCCESS : cuMemRelease(page); });
}

hipError_t hipMemMap(void* ptr, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) {
  return call(
      __func__, wait_before_mapping,
      [&] { return cuMemMap(driver(ptr), size, offset, driver(handle), flags); },
      locked(__func__,
             [&] { layer().last_reservation[driver(handle)] = reservation_of(driver(ptr)); }));
}

hipError_t hipMemUnmap(void* ptr, size_t size) {
  const auto apply_fault = locked(__func__, [&] {
    const auto* const first = state().memory.mapping_at(driver(ptr));
    if (first != nullptr && first->allocation->size < size &&
        layer().config.faults.wide_unmap_breaks_address_free) {
      layer().broken_reservations.insert(reservation_of(driver(ptr)));
    }
  });
  return call(__func__, apply_fault, wait_before_mapping,
              [&] { return cuMemUnmap(driver(ptr), size); });
}

hipError_t hipMemSetAccess(void* ptr, size_t size, const hipMemAccessDesc* desc, size_t count) {
  const auto apply_fault = locked(__func__, [&] {
    const CUdeviceptr base = reservation_of(driver(ptr));
    refuse_if(layer().config.faults.access_rejects_sub_ranges && base != driver(ptr) &&
                  state().memory.any_mapped(base, driver(ptr) - base),
              CUDA_ERROR_INVALID_VALUE);
  });
  std::vector<CUmemAccessDesc> rights(count);
  std::ranges::transform(std::span(desc, count), rights.begin(), [](const hipMemAccessDesc& it) {
    return std::bit_cast<CUmemAccessDesc>(it);
  });
  return call(__func__, apply_fault,
              [&] { return cuMemSetAccess(driver(ptr), size, rights.data(), count); });
}

hipError_t hipMemExportToShareableHandle(void* shareableHandle,
                                         hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType handleType,
                                         unsigned long long flags) {
  return call(__func__, [&] {
    return cuMemExportToShareableHandle(shareableHandle, driver(handle),
                                        static_cast<CUmemAllocationHandleType>(handleType), flags);
  });
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* osHandle,
                                           hipMemAllocationHandleType shHandleType) {
  if (config().version < 701)
    osHandle = reinterpret_cast<void*>(std::intptr_t{*static_cast<int*>(osHandle)});
  return call(__func__, [&] {
    return cuMemImportFromShareableHandle(as<CUmemGenericAllocationHandle>(handle), osHandle,
                                          static_cast<CUmemAllocationHandleType>(shHandleType));
  });
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* devPtr) {
  return call_on_device(__func__, [&] {
    return cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), driver(devPtr));
  });
}

hipError_t hipIpcOpenMemHandle(void** devPtr, hipIpcMemHandle_t handle, unsigned int flags) {
  const unsigned int lazy_peer_access = config().version <= 502 ? 0 : 1;
  return call_on_device(__func__, [&] {
    if (flags != lazy_peer_access) return CUDA_ERROR_INVALID_VALUE;
    return cuIpcOpenMemHandle(as<CUdeviceptr>(devPtr), std::bit_cast<CUipcMemHandle>(handle),
                              CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  });
}

hipError_t hipIpcCloseMemHandle(void* devPtr) {
  return call_on_device(__func__, [&] { return cuIpcCloseMemHandle(driver(devPtr)); });
}

hipError_t hipMemsetD32Async(hipDeviceptr_t dst, int value, size_t count, hipStream_t stream) {
  const auto apply_fault = locked(__func__, [&] {
    if (layer().config.faults.mappings_read_as_zeros && reservation_of(driver(dst)) != 0) value = 0;
  });
  return call_on_device(__func__, apply_fault, [&] {
    return cuMemsetD32Async(driver(dst), static_cast<unsigned int>(value), count, driver(stream));
  });
}

hipError_t hipMemcpyDtoHAsync(void* dst, hipDeviceptr_t src, size_t sizeBytes, hipStream_t stream) {
  return call_on_device(
      __func__, [&] { return cuMemcpyDtoHAsync(dst, driver(src), sizeBytes, driver(stream)); });
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t dst, void* src, size_t sizeBytes, hipStream_t stream) {
  return call_on_device(
      __func__, [&] { return cuMemcpyHtoDAsync(driver(dst), src, sizeBytes, driver(stream)); });
}
