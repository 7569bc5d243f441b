// IPC handles, for segments and for events.
#include <cstring>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

Answer answer_for_memory(CUdeviceptr address, std::uint64_t id) {
  const Mapping* mapping = state().memory.mapping_at(address);
  if (mapping == nullptr || mapping->allocation->id != id) return {};
  return {Status::kDone, state().memory.export_descriptor(mapping->allocation)};
}

Answer respond(Question question, std::uint64_t object) {
  if (question == Question::kOpenMemory) {
    const auto found = state().ipc_segments.find(object);
    return found == state().ipc_segments.end() ? Answer{}
                                               : answer_for_memory(found->second, object);
  }
  const auto found = state().events.find(reinterpret_cast<CUevent>(object));
  if (found == state().events.end()) return {};
  Event& event = found->second;
  if (question == Question::kFinishEvent) state().timeline.finish(event.clock);
  if (question == Question::kReplaceEvent) event.clock.clear();
  return {state().timeline.reached(event.clock) ? Status::kDone : Status::kPending, Descriptor{}};
}

template <class Handle>
Handle handle_for(std::uint64_t object) {
  const Remote remote{listen_with(respond), object};
  Handle handle{};
  std::memcpy(handle.reserved, &remote, sizeof remote);
  return handle;
}

template <class Handle>
Remote remote_in(const Handle& handle) {
  Remote remote{};
  std::memcpy(&remote, handle.reserved, sizeof remote);
  require(!is_this_process(remote.process), "ipc", "the handle was made by this process",
          CUDA_ERROR_INVALID_CONTEXT);
  return remote;
}

void reach_peer(int device, int owner, unsigned int flags) {
  if (device == owner || device_at(device).peers.contains(owner)) return;
  refuse_if(!state().config.peers || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  device_at(device).peers.insert(owner);
}

Mapping& opened_at(CUdeviceptr address) {
  Mapping* mapping = state().memory.mapping_at(address);
  require(mapping != nullptr && mapping->address == address && mapping->opens > 0, "ipc",
          "not an address from cuIpcOpenMemHandle");
  return *mapping;
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    const Mapping* mapping = segment_starting_at(ptr, Kind::kSegment);
    require(mapping != nullptr, "ipc", "not the base of memory from cuMemAlloc");
    deref(handle) = handle_for<CUipcMemHandle>(mapping->allocation->id);
    state().ipc_segments[mapping->allocation->id] = ptr;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* ptr, CUipcMemHandle handle, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    CUdeviceptr& result = deref(ptr);
    const int device = current_device();
    require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "argument", "unknown flags");
    forbid_by_capture_mode();
    const Answer answer = ask(remote_in(handle), Question::kOpenMemory);
    // No violation, since the importer cannot know that the exporter has freed it or exited.
    refuse_if(answer.status == Status::kGone, CUDA_ERROR_INVALID_VALUE);
    const auto label = Arena::label_of(answer.descriptor.get());
    refuse_if(!label, CUDA_ERROR_OUT_OF_MEMORY);
    reach_peer(device, label->device, flags);
    Memory& memory = state().memory;
    const auto allocation = memory.import(answer.descriptor.get(), *label);
    if (allocation->opened_at == 0) allocation->opened_at = memory.map(allocation);
    memory.release(*allocation);
    result = allocation->opened_at;
    ++memory.mapping_at(result)->opens;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr ptr) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    forbid_by_capture_mode();
    Mapping& mapping = opened_at(ptr);
    if (--mapping.opens > 0) return;
    check_unused(mapping);
    state().memory.unmap(ptr);
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return enter(__func__, Needs::kGpu, [&] {
    const Event& shared = live(state().events, event);
    require((shared.flags & CU_EVENT_INTERPROCESS) != 0 && !shared.remote, "ipc",
            "the event was not created here for other processes", CUDA_ERROR_INVALID_HANDLE);
    deref(handle) = handle_for<CUipcEventHandle>(reinterpret_cast<std::uint64_t>(event));
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  return enter(__func__, Needs::kGpu, [&] {
    CUevent& result = deref(event);
    const int device = current_device();
    const Remote remote = remote_in(handle);
    refuse_if(ask(remote, Question::kQueryEvent).status == Status::kGone, CUDA_ERROR_INVALID_VALUE);
    result = fresh_handle<CUevent>();
    state().events[result] = {.device = device,
                              .flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING,
                              .remote = remote};
  });
}
