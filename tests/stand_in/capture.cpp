// Stream capture, the calls that it forbids, and graphs.
#include <algorithm>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

template <class Offends>
void forbid(CUresult result, std::string_view what, const Offends& offends) {
  bool offended = false;
  for (const auto& capture : state().captures) {
    if (offends(*capture)) offended = capture->invalid = true;
  }
  require(!offended, "capture", what, result);
}

bool has_blocking_stream(const Capture& capture, int device) {
  const auto found = capture.devices.find(device);
  return found != capture.devices.end() && found->second;
}

CUstreamCaptureStatus capture_status(const Stream& stream) {
  for (const auto& capture : state().captures) {
    refuse_if(stream.kind == StreamKind::kLegacy && has_blocking_stream(*capture, stream.device),
              CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const auto capture = stream.capture.lock();
  if (capture == nullptr) return CU_STREAM_CAPTURE_STATUS_NONE;
  return capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void require_mode(CUstreamCaptureMode mode) {
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "argument", "unknown capture mode");
}

}  // namespace

void break_capture(Capture& capture, CUresult result, std::string_view what) {
  capture.invalid = true;
  misuse(result, "capture", what);
}

Capture* active_capture(const Stream& stream) {
  Capture* const capture = stream.capture.lock().get();
  refuse_if(capture != nullptr && capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return capture;
}

void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture) {
  stream.capture = capture;
  stream.captured.clear();
  stream.tail.clear();
  capture->devices[stream.device] |= stream.kind == StreamKind::kBlocking;
}

void forbid_by_capture_mode() {
  const Thread& thread = this_thread();
  if (thread.mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this thread's capture mode bars the call",
         [&](const Capture& capture) {
           if (capture.thread == &thread) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
           return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                  thread.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
         });
}

void forbid_if_capturing(const Stream& stream) {
  if (const auto capture = stream.capture.lock()) {
    break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
  }
}

void forbid_if_device_captures(int device) {
  forbid(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of this context is capturing",
         [&](const Capture& capture) { return capture.devices.contains(device); });
}

void forbid_implicit_capture(const Stream& stream) {
  if (stream.kind != StreamKind::kLegacy) return;
  forbid(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
         "the legacy stream is used while a blocking stream captures",
         [&](const Capture& capture) { return has_blocking_stream(capture, stream.device); });
}

}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return enter(__func__, Needs::kInit, [&] {
    require_mode(deref(mode));
    std::swap(*mode, this_thread().mode);
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return enter(__func__, Needs::kGpu, [&] { deref(status) = capture_status(find_stream(stream)); });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* captureStatus_out,
                                cuuint64_t* id, CUgraph* graph, const CUgraphNode** dependencies,
#if CUDA_VERSION >= 13000
                                const CUgraphEdgeData** edgeData_out,
#endif
                                size_t* num) {
  return enter(__func__, Needs::kGpu, [&] {
    const Stream& asked = find_stream(stream);
    deref(captureStatus_out) = capture_status(asked);
    if (*captureStatus_out != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (dependencies != nullptr) *dependencies = asked.tail.data();
    if (num != nullptr) *num = asked.tail.size();
#if CUDA_VERSION >= 13000
    if (edgeData_out != nullptr) {
      require(dependencies != nullptr, "argument", "edge data comes only with the dependencies");
      thread_local std::vector<CUgraphEdgeData> edges;
      edges.assign(asked.tail.size(), {});
      *edgeData_out = edges.data();
    }
#endif
    if (id != nullptr) *id = active_capture(asked)->id;
    if (graph != nullptr) *graph = active_capture(asked)->graph;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return enter(__func__, Needs::kGpu, [&] {
    require_mode(mode);
    Stream& origin = find_stream(stream);
    require(origin.kind != StreamKind::kLegacy, "capture", "the legacy stream cannot capture",
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(origin.capture.expired(), "capture", "the stream is already capturing",
            CUDA_ERROR_ILLEGAL_STATE);
    state().captures.push_back(
        std::make_shared<Capture>(Capture{origin.id, &this_thread(), mode, false, {}, {}}));
    join_capture(origin, state().captures.back());
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return enter(__func__, Needs::kGpu, [&] {
    deref(graph) = nullptr;
    const Stream& origin = find_stream(stream);
    const auto capture = origin.capture.lock();
    require(capture != nullptr, "capture", "the stream is not capturing", CUDA_ERROR_ILLEGAL_STATE);
    if (capture->origin != origin.id) {
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream began it");
    }
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != &this_thread()) {
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began it");
    }
    std::erase(state().captures, capture);
    refuse_if(capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(capture->timeline.all_before(origin.captured), "capture", "a fork was not joined",
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    *graph = capture->graph;
    if (is_broken(stand_in::Broken::kObjects)) capture->user_objects.clear();
    // Its executables and its launches share it, and so its user objects.
    const auto whole = std::make_shared<std::pair<Timeline, std::vector<std::shared_ptr<void>>>>(
        std::move(capture->timeline), std::move(capture->user_objects));
    state().graphs[*graph] = {whole, &whole->first};
  });
}

#if CUDA_VERSION >= 13000
// Nodes have handles only while they are being captured.
CUresult cuGraphNodeGetDependencies(CUgraphNode hNode, CUgraphNode* dependencies,
                                    CUgraphEdgeData* edgeData, size_t* numDependencies) {
  return enter(__func__, Needs::kGpu, [&] {
    require(edgeData == nullptr || dependencies != nullptr, "argument",
            "edge data comes only with the dependencies");
    const auto owner = std::ranges::find_if(
        state().captures, [&](const auto& it) { return it->nodes.contains(hNode); });
    require(owner != state().captures.end(), "argument", "no capture has this node");
    const std::vector<CUgraphNode>& before = (*owner)->nodes.at(hNode);
    const std::size_t room = dependencies != nullptr ? deref(numDependencies) : 0;
    for (std::size_t i = 0; i < room; ++i) {
      dependencies[i] = i < before.size() ? before[i] : nullptr;
      if (edgeData != nullptr) edgeData[i] = {};
    }
    deref(numDependencies) =
        dependencies != nullptr ? std::min(room, before.size()) : before.size();
  });
}
#endif

// Only the number of a finished graph's nodes can be had.
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* num) {
  return enter(__func__, Needs::kGpu, [&] {
    const std::size_t count = live(state().graphs, graph)->steps().size();
    refuse_if(nodes != nullptr && count != 0, CUDA_ERROR_NOT_SUPPORTED);
    deref(num) = count;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph, unsigned long long flags) {
  return enter(__func__, Needs::kGpu, [&] {
    // Neither matters here: graphs have no allocation nodes, and priorities order nothing.
    constexpr unsigned long long kKnown = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                                          CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    require((flags & ~kKnown) == 0, "argument", "unknown flags");
    const auto& work = live(state().graphs, graph);
    deref(exec) = fresh_handle<CUgraphExec>();
    state().executables[*exec] = work;
  });
}

// Races between the graph's branches were looked for at capture, so it runs as one piece of work.
CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    std::vector<Step> steps = live(state().executables, exec)->steps();
    Stream& on = use_stream(stream);
    forbid_if_capturing(on);
    for (Step& step : steps) {
      for (Buffer& was : step.buffers) {
        if (is_broken(stand_in::Broken::kGraphs) && was.writes &&
            state().memory.reserved(was.address, 1)) {
          step.effect = nullptr;
        }
        const auto now = state().memory.resolve(was.device, was.address, was.size, was.writes);
        if (now && !state().config.graphs_keep_pages && state().memory.reserved(was.address, 1))
          was = *now;
        if (now == was) continue;
        misuse(CUDA_ERROR_ILLEGAL_ADDRESS, "graph",
               describe(was.address, was.size) + " are not the memory that was captured");
      }
    }
    steps.push_back({{}, [graph = state().executables.at(exec)](const auto&) {}});
    submit(on, std::move(steps));
  });
}

// An object has one reference here, which can only be moved to a graph that is being captured.
CUresult cuUserObjectCreate(CUuserObject* object_out, void* ptr, CUhostFn destroy,
                            unsigned int initialRefcount, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(
        destroy != nullptr && initialRefcount == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
        "argument", "needs a destructor, one reference and its one flag");
    deref(object_out) = fresh_handle<CUuserObject>();
    state().user_objects[*object_out] = {
        ptr, [destroy](void* it) { run_host_function([=] { destroy(it); }); }};
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned int count) {
  return enter(__func__, Needs::kGpu, [&] {
    require(count == 1, "argument", "the object has one reference");
    destroy(state().user_objects, object);
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count,
                                 unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    const auto owner = std::ranges::find(state().captures, graph, &Capture::graph);
    refuse_if(owner == state().captures.end() || count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE,
              CUDA_ERROR_NOT_SUPPORTED);
    (*owner)->user_objects.push_back(live(state().user_objects, object));
    state().user_objects.erase(object);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
  return enter(__func__, Needs::kGpu, [&] { destroy(state().executables, exec); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return enter(__func__, Needs::kGpu, [&] { destroy(state().graphs, graph); });
}
