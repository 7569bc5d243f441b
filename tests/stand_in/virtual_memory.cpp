// Reservations, physical handles, mappings and access rights. None of these calls waits, needs a
// context or disturbs a capture.
#include <algorithm>
#include <span>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

constexpr auto kDescriptorType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr unsigned int kFabricType = 8;  // has no name before CUDA 12.3
constexpr int kHostNumaLocation = 3;     // nor this before 12.2

template <class Body>
CUresult enter_virtual(std::string_view function, unsigned long long flags, const Body& body) {
  return enter(function, Needs::kGpu, [&] {
    refuse_if(!state().config.virtual_memory, CUDA_ERROR_NOT_SUPPORTED);
    require(flags == 0, "argument", "flags must be 0");
    body(state().memory);
  });
}

void require_granular(CUdeviceptr address, std::uint64_t size) {
  const std::uint64_t granularity = state().config.granularity;
  require(size > 0 && size % granularity == 0 && address % granularity == 0, "granularity",
          "the size and the address must be multiples of the granularity");
}

int device_in(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "argument", "the location is no device");
  device_at(location.id);
  return location.id;
}

bool is_on_host(const CUmemAllocationProp& properties) {
  return static_cast<int>(properties.location.type) == kHostNumaLocation;
}

// A page on the host belongs to no device, and any can be given access to it.
int device_in(const CUmemAllocationProp& properties) {
  require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED, "argument", "the type is not pinned");
  // Fabric handles also depend on how the host is set up, so trying is the only way to find out.
  refuse_if(properties.requestedHandleTypes == kFabricType, CUDA_ERROR_NOT_SUPPORTED);
  require(properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE ||
              properties.requestedHandleTypes == kDescriptorType,
          "ipc", "the device does not offer this handle type", CUDA_ERROR_NOT_SUPPORTED);
  if (!is_on_host(properties)) return device_in(properties.location);
  require(state().config.driver_version >= 12020, "argument", "the location is no device");
  refuse_if(!state().config.host_pages, CUDA_ERROR_NOT_SUPPORTED);
  refuse_if(properties.location.id < 0 || properties.location.id >= state().config.numa_nodes,
            CUDA_ERROR_INVALID_VALUE);
  require(properties.allocFlags.gpuDirectRDMACapable == 0, "argument", "RDMA is for device memory");
  return 0;
}

std::uint64_t room_on_node(const Memory& memory, int node) {
  std::uint64_t room =
      state().config.host_memory / static_cast<std::uint64_t>(state().config.numa_nodes);
  for (const auto& [handle, it] : memory.handles) {
    if (it->host_page && it->numa_node == node) room -= std::min(room, it->size);
  }
  return room;
}

std::vector<Mapping*> whole_mappings(CUdeviceptr address, std::uint64_t size) {
  require(size > 0, "argument", "the size is 0");
  std::vector<Mapping*> found;
  while (size > 0) {
    Mapping* mapping = state().memory.mapping_at(address);
    require(mapping != nullptr && mapping->allocation->kind == Kind::kVirtual, "mapping",
            "the range is not fully mapped by cuMemMap");
    require(mapping->address == address && mapping->allocation->size <= size, "mapping",
            "the range covers part of a mapping");
    found.push_back(mapping);
    address = mapping->end();
    size -= mapping->allocation->size;
  }
  return found;
}

void check_grant(const Allocation& allocation, const CUmemAccessDesc& grant) {
  const stand_in::Config& config = state().config;
  const int device = device_in(grant.location);
  require(grant.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ||
              grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
              grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
          "argument", "unknown access flags");
  refuse_if(device != allocation.device && !allocation.host_page && !config.peers,
            CUDA_ERROR_INVALID_DEVICE);
  refuse_if(config.access_fails || (config.rdma_access_fails && allocation.rdma),
            CUDA_ERROR_UNKNOWN);
  refuse_if(state().memory.held(allocation.device) > config.most_resident, CUDA_ERROR_NOT_READY);
}

void apply_grant(Mapping& mapping, const CUmemAccessDesc& grant) {
  if (is_broken(Broken::kPeers) && grant.location.id != mapping.allocation->device) return;
  CUmemAccess_flags& right = mapping.rights[grant.location.id];
  if (grant.flags < right) check_unused(mapping);
  right = grant.flags;
  if (right == CU_MEM_ACCESS_FLAGS_PROT_NONE) mapping.rights.erase(grant.location.id);
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags option) {
  return enter_virtual(__func__, 0, [&](Memory&) {
    device_in(deref(prop));
    require(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, "argument", "unknown option");
    deref(granularity) = state().config.granularity;
  });
}

// The hint is checked and then ignored, as the driver is free to do.
CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
  return enter_virtual(__func__, flags, [&](Memory& memory) {
    CUdeviceptr& result = deref(ptr);
    require(size > 0 && size % host_page() == 0 && addr % host_page() == 0, "reservation",
            "the size and the hint must be multiples of the host page");
    require((alignment & (alignment - 1)) == 0, "reservation", "the alignment is no power of two");
    const std::uint64_t slack = std::max(alignment, state().config.granularity);
    refuse_if(size > state().config.largest_reservation || size + slack < size,
              CUDA_ERROR_OUT_OF_MEMORY);
    const CUdeviceptr start = reserve_addresses(0, size + slack);
    refuse_if(start == 0, CUDA_ERROR_OUT_OF_MEMORY);
    result = (start + slack - 1) / slack * slack;
    free_addresses(start, result - start);
    free_addresses(result + size, start + slack - result);
    memory.reservations[result] = size;
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    const auto found = memory.reservations.find(ptr);
    require(found != memory.reservations.end() && found->second == size, "reservation",
            "not the base and size of a reservation");
    require(!memory.any_mapped(ptr, size), "reservation", "memory is still mapped inside");
    free_addresses(ptr, size);
    memory.reservations.erase(found);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return enter_virtual(__func__, flags, [&](Memory& memory) {
    CUmemGenericAllocationHandle& result = deref(handle);
    const int device = device_in(deref(prop));
    require_granular(0, size);
    const bool rdma = prop->allocFlags.gpuDirectRDMACapable != 0;
    refuse_if(rdma && !state().config.rdma, CUDA_ERROR_NOT_SUPPORTED);
    refuse_if(is_on_host(*prop) && state().config.host_pages_blocked, CUDA_ERROR_NOT_PERMITTED);
    refuse_if(is_on_host(*prop) && size > room_on_node(memory, prop->location.id),
              CUDA_ERROR_OUT_OF_MEMORY);
    const auto allocation = memory.allocate(Kind::kVirtual, device, size, is_on_host(*prop));
    allocation->numa_node = prop->location.id;
    allocation->rdma = rdma;
    allocation->exportable = prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    result = allocation->id;
    memory.handles.emplace(result, allocation);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    Allocation& allocation = *live(memory.handles, handle);
    if (!is_broken(stand_in::Broken::kRelease)) memory.release(allocation);
    memory.handles.erase(memory.handles.find(handle));
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return enter_virtual(__func__, flags, [&](Memory& memory) {
    const auto& allocation = live(memory.handles, handle);
    require_granular(ptr, size);
    require(offset == 0 && size == allocation->size, "mapping", "a handle is mapped whole",
            CUDA_ERROR_NOT_SUPPORTED);
    require(memory.reserved(ptr, size), "reservation", "the range is not inside one reservation");
    require(!memory.any_mapped(ptr, size), "mapping", "the range is already mapped");
    memory.mapping_at(memory.map(allocation, ptr))->handle = handle;
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    for (const Mapping* mapping : whole_mappings(ptr, size)) {
      check_unused(*mapping);
      memory.unmap(mapping->address);
    }
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return enter_virtual(__func__, 0, [&](Memory&) {
    require(count > 0, "argument", "there is no descriptor");
    if (is_broken(stand_in::Broken::kAccess)) wait_for(device_at(current_device()).all_work);
    const std::span grants{&deref(desc), count};
    const std::vector<Mapping*> mappings = whole_mappings(ptr, size);
    for (const Mapping* mapping : mappings) {
      for (const CUmemAccessDesc& grant : grants) check_grant(*mapping->allocation, grant);
    }
    for (Mapping* mapping : mappings) {
      for (const CUmemAccessDesc& grant : grants) apply_grant(*mapping, grant);
      set_host_access(*mapping, !mapping->rights.empty());
    }
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    const Mapping* mapping = memory.mapping_at(reinterpret_cast<CUdeviceptr>(addr));
    // A fair way to ask whether an address is virtual memory at all, so no violation.
    refuse_if(mapping == nullptr || mapping->handle == 0, CUDA_ERROR_INVALID_VALUE);
    deref(handle) = mapping->handle;
    memory.handles.emplace(mapping->handle, mapping->allocation);
    ++mapping->allocation->references;
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* prop,
                                                CUmemGenericAllocationHandle handle) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    const Allocation& allocation = *live(memory.handles, handle);
    deref(prop) = {};
    prop->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    if (allocation.exportable) prop->requestedHandleTypes = kDescriptorType;
    prop->location.type = allocation.host_page ? static_cast<CUmemLocationType>(kHostNumaLocation)
                                               : CU_MEM_LOCATION_TYPE_DEVICE;
    prop->location.id = allocation.device;
    prop->allocFlags.gpuDirectRDMACapable = allocation.rdma ? 1 : 0;
  });
}

// The caller closes the descriptor, and until then it keeps the pages alive.
CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return enter_virtual(__func__, flags, [&](Memory& memory) {
    int& result = deref(static_cast<int*>(shareable));
    const auto& allocation = live(memory.handles, handle);
    require(allocation->exportable && type == kDescriptorType, "ipc",
            "this process did not request this handle type at creation");
    result = memory.export_descriptor(allocation).release();
    refuse_if(result < 0, CUDA_ERROR_OUT_OF_MEMORY);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType type) {
  return enter_virtual(__func__, 0, [&](Memory& memory) {
    CUmemGenericAllocationHandle& result = deref(handle);
    require(type == kDescriptorType, "ipc", "the device does not offer this handle type",
            CUDA_ERROR_NOT_SUPPORTED);
    const auto exported = static_cast<int>(reinterpret_cast<std::intptr_t>(osHandle));
    const auto label = Arena::label_of(exported);
    require(label && label->kind == Kind::kVirtual, "ipc", "not an open, exported descriptor");
    auto allocation = is_broken(stand_in::Broken::kImports)
                          ? memory.allocate(label->kind, label->device, label->size)
                          : memory.import(exported, *label);
    result = fresh_id();
    memory.handles.emplace(result, std::move(allocation));
  });
}
