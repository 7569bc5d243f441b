// Memory that comes already mapped, from cuMemAlloc and cuMemHostAlloc, and queries on addresses.
#include <cstring>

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
  for (const auto& [handle, graph] : state().graphs) kept = kept || graph->uses(mapping);
  for (const auto& [handle, graph] : state().executables) kept = kept || graph->uses(mapping);
  if (kept) report("graph", "a live graph");
}

namespace {

CUdeviceptr allocate_segment(Kind kind, std::uint64_t size) {
  const int device = current_device();
  require(size > 0, "argument", "the size is 0");
  forbid_by_capture_mode();
  Memory& memory = state().memory;
  const auto allocation = memory.allocate(kind, device, size);
  const CUdeviceptr address = memory.map(allocation);
  memory.release(*allocation);
  return address;
}

const Mapping* segment_starting_at(CUdeviceptr address, Kind kind) {
  const Mapping* mapping = state().memory.mapping_at(address);
  const bool found =
      mapping != nullptr && mapping->address == address && mapping->allocation->kind == kind;
  return found ? mapping : nullptr;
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
  check_unused(segment());
  const bool reported = state().violations.size() != known;
  wait_for(device_at(segment().allocation->device).all_work);
  if (!reported) check_unused(segment());
  state().memory.unmap(segment().address);
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return enter(__func__, Needs::kGpu, [&] {
    deref(free) = state().config.memory - state().memory.held[current_device()];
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

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    const Mapping* mapping = state().memory.mapping_at(ptr);
    require(mapping != nullptr, "argument", "the address is not mapped", CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = mapping->address;
    if (size != nullptr) *size = mapping->allocation->size;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    const Mapping* mapping = segment_starting_at(ptr, Kind::kSegment);
    require(mapping != nullptr, "ipc", "not the base of memory from cuMemAlloc");
    deref(handle) = {};
    std::memcpy(handle->reserved, &mapping->allocation->id, sizeof mapping->allocation->id);
  });
}
