// Memory that comes already mapped, whether allocated or registered, and queries on addresses.
#include "tests/stand_in/shared_device.h"
#include "tests/stand_in/state.h"

namespace stand_in::detail {

void check_unused(const Mapping& mapping) {
  const auto report = [&](std::string_view tag, const char* user) {
    violation(tag, describe(mapping.address, mapping.allocation->size) + " are used by " + user);
  };
  if (state().timeline.uses(mapping)) report("in-use", "unfinished work");
  bool kept = false;
  for (const auto& capture : state().captures) {
    kept = kept || (!capture->invalid && capture->timeline.uses(mapping));
  }
  if (state().config.graphs_keep_pages || mapping.allocation->kind != Kind::kVirtual) {
    for (const auto& [handle, graph] : state().graphs) kept = kept || graph->uses(mapping);
    for (const auto& [handle, graph] : state().executables) kept = kept || graph->uses(mapping);
  }
  if (kept) report("graph", "a live graph");
}

const Mapping* segment_starting_at(CUdeviceptr address, Kind kind) {
  const Mapping* mapping = state().memory.mapping_at(address);
  const bool found = mapping != nullptr && mapping->address == address &&
                     mapping->allocation->kind == kind && !mapping->allocation->imported;
  return found ? mapping : nullptr;
}

namespace {

CUdeviceptr allocate_segment(Kind kind, std::uint64_t size, CUdeviceptr at = 0) {
  const int device = current_device();
  require(size > 0, "argument", "the size is 0");
  forbid_by_capture_mode();
  Memory& memory = state().memory;
  const auto allocation = memory.allocate(kind, device, size);
  const CUdeviceptr address = memory.map(allocation, at);
  memory.release(*allocation);
  return address;
}

void free_segment(Kind kind, CUdeviceptr address) {
  current_device();
  forbid_by_capture_mode();
  if (address == 0) return;
  const auto segment = [&]() -> const Mapping& {
    const Mapping* mapping = segment_starting_at(address, kind);
    require(mapping != nullptr, "dead-handle", "not the base of a live allocation of this kind");
    return *mapping;
  };
  // Checked before the wait, because no caller may count on the driver to wait.
  const std::size_t known = state().violations.size();
  if (!state().config.free_protects_work) check_unused(segment());
  const bool reported = state().violations.size() != known;
  if (!is_broken(Broken::kFree)) wait_for(device_at(segment().allocation->device).all_work);
  if (!reported) check_unused(segment());
  const Allocation& allocation = *segment().allocation;
  if (allocation.label && allocation.arena->held_elsewhere(*allocation.label)) {
    violation("ipc", describe(address, allocation.size) + " are still open in another process");
  }
  state().ipc_segments.erase(allocation.id);
  state().memory.unmap(address);
}

void describe_pointer(CUdeviceptr address, const Mapping* mapping, CUpointer_attribute attribute,
                      void* result) {
  const bool known = mapping != nullptr;
  const bool host = known && on_host(mapping->allocation->kind);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      deref(static_cast<unsigned int*>(result)) = 0;
      if (known) {
        *static_cast<unsigned int*>(result) = host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      }
      return;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      deref(static_cast<int*>(result)) = known ? mapping->allocation->device : CU_DEVICE_INVALID;
      return;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      deref(static_cast<CUdeviceptr*>(result)) = known ? address : 0;
      return;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      deref(static_cast<void**>(result)) = host ? reinterpret_cast<void*>(address) : nullptr;
      return;
    default:
      misuse(CUDA_ERROR_INVALID_VALUE, "argument", "the stand-in does not know this attribute");
  }
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return enter(__func__, Needs::kGpu, [&] {
    deref(free) = state().config.memory - state().memory.held(current_device());
    for (const auto& [pid, held] : held_by_others(current_device()))
      *free -= std::min<std::size_t>(*free, held);
    deref(total) = state().config.memory;
  });
}

CUresult cuMemAlloc(CUdeviceptr* ptr, size_t size) {
  return enter(__func__, Needs::kGpu, [&] {
    CUdeviceptr& result = deref(ptr);
    result = allocate_segment(Kind::kSegment, size);
  });
}

CUresult cuMemFree(CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] { free_segment(Kind::kSegment, ptr); });
}

CUresult cuMemHostAlloc(void** pp, size_t size, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    constexpr unsigned int kKnown =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require((flags & ~kKnown) == 0, "argument", "unknown flags");
    void*& result = deref(pp);
    result = reinterpret_cast<void*>(allocate_segment(Kind::kPinned, size));
  });
}

CUresult cuMemFreeHost(void* p) {
  return enter(__func__, Needs::kGpu,
               [&] { free_segment(Kind::kPinned, reinterpret_cast<CUdeviceptr>(p)); });
}

CUresult cuMemHostRegister(void* p, size_t size, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    constexpr unsigned int kModelled = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    refuse_if((flags & ~kModelled) != 0, CUDA_ERROR_NOT_SUPPORTED);
    const auto address = reinterpret_cast<CUdeviceptr>(p);
    require(p != nullptr && !state().memory.reserved(address, 1), "argument", "not host memory");
    refuse_if(state().memory.any_mapped(address, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    allocate_segment(Kind::kRegistered, size, address);
  });
}

CUresult cuMemHostUnregister(void* p) {
  return enter(__func__, Needs::kGpu, [&] {
    const auto address = reinterpret_cast<CUdeviceptr>(p);
    require(segment_starting_at(address, Kind::kRegistered) != nullptr, "dead-handle",
            "not the base of registered memory", CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    free_segment(Kind::kRegistered, address);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    const Mapping* mapping = state().memory.mapping_at(ptr);
    require(mapping != nullptr, "argument", "the address is not mapped", CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = mapping->address;
    if (size != nullptr) *size = mapping->allocation->size;
  });
}

// Unlike the other queries, this one succeeds with zeros for an address that it does not know.
CUresult cuPointerGetAttributes(unsigned int num, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    const Mapping* mapping = state().memory.mapping_at(ptr);
    for (unsigned int index = 0; index < num; ++index) {
      describe_pointer(ptr, mapping, (&deref(attributes))[index], (&deref(data))[index]);
    }
  });
}
