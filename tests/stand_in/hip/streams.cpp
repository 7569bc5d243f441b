// Streams, events and capture.
#include "tests/stand_in/hip/layer.h"
#include "tests/stand_in/work.h"

using namespace stand_in::hip;

namespace stand_in::hip {
namespace {

// Only the special handles depend on the thread's device.
template <class Step>
hipError_t call_on_stream(const char* function, hipStream_t stream, const Step& step) {
  const auto known = locked(function, [&] {
    detail::require(driver(stream) != CU_STREAM_LEGACY || layer().config.version >= 700,
                    "dead-handle", "this release takes hipStreamLegacy for a pointer");
  });
  const bool special = reinterpret_cast<std::uintptr_t>(stream) <= 2;
  return call(function, known, [&] { return special ? bind_device() : CUDA_SUCCESS; }, step);
}

void read_origin(hipEvent_t event, bool waits) {
  const int version = layer().config.version;
  const auto origin = layer().origins.find(event);
  if (origin == layer().origins.end() || version < (waits ? 507 : 602)) return;
  const auto stream = detail::state().streams.find(driver(origin->second.handle));
  if (stream == detail::state().streams.end() || stream->second.id != origin->second.stream) {
    detail::require(waits && !origin->second.freed, "dead-handle",
                    "the event's stream has been destroyed", CUDA_ERROR_CAPTURED_EVENT);
  } else if (const auto capture = stream->second.capture.lock(); capture && version < 604) {
    detail::break_capture(*capture, CUDA_ERROR_CAPTURED_EVENT, "the event's stream is capturing");
  }
}

template <class Step>
hipError_t observe_event(const char* function, hipEvent_t event, bool waits, const Step& step) {
  const auto barred = locked(function, [] {
    if (!layer().config.faults.queries_ignore_capture_mode) return;
    for (const auto& capture : detail::state().captures) {
      if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
          capture->thread != &detail::this_thread()) {
        detail::break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                              "another thread's global capture bars the call");
      }
    }
  });
  return call(function, barred, locked(function, [=] { read_origin(event, waits); }), step);
}

}  // namespace
}  // namespace stand_in::hip

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned int flags) {
  return call_on_device(__func__,
                        [&] { return cuStreamCreate(reinterpret_cast<CUstream*>(stream), flags); });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  const auto free_if_idle = locked(__func__, [&] {
    const stand_in::detail::Stream& dying = stand_in::detail::find_stream(driver(stream));
    for (auto& [event, origin] : layer().origins) {
      origin.freed |=
          origin.stream == dying.id && stand_in::detail::state().timeline.reached(dying.clock);
    }
  });
  return call(__func__, free_if_idle, [&] { return cuStreamDestroy(driver(stream)); });
}

hipError_t hipStreamQuery(hipStream_t stream) {
  return call_on_stream(__func__, stream, [&] { return cuStreamQuery(driver(stream)); });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return call_on_stream(__func__, stream, [&] { return cuStreamSynchronize(driver(stream)); });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned int flags) {
  return call_on_stream(__func__, stream,
                        [&] { return cuStreamWaitEvent(driver(stream), driver(event), flags); });
}

// Older headers do not declare it.
extern "C" __attribute__((visibility("default"))) hipError_t
hipStreamGetId(hipStream_t stream, unsigned long long* streamId) {
  if (config().version < 701) {
    return call(__func__, locked(__func__, [] {
                  stand_in::detail::misuse(CUDA_ERROR_NOT_SUPPORTED, "argument",
                                           "this release has no such function");
                }));
  }
  return call_on_stream(__func__, stream, [&] { return cuStreamGetId(driver(stream), streamId); });
}

int hipGetStreamDeviceId(hipStream_t stream) {
  int device = -1;
  static_cast<void>(call_on_stream(__func__, stream, locked(__func__, [&] {
                                     device = stand_in::detail::find_stream(driver(stream)).device;
                                   })));
  return device;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return call_on_device(__func__,
                        [&] { return cuEventCreate(reinterpret_cast<CUevent*>(event), flags); });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return call(
      __func__, [&] { return cuEventDestroy(driver(event)); },
      locked(__func__, [&] { layer().origins.erase(event); }));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const auto note_origin = locked(__func__, [&] {
    layer().origins.erase(event);
    if (reinterpret_cast<std::uintptr_t>(stream) <= 2) return;
    layer().origins[event] = {stream, stand_in::detail::find_stream(driver(stream)).id};
  });
  return call_on_stream(__func__, stream, [&] {
    const CUresult result = cuEventRecord(driver(event), driver(stream));
    return result == CUDA_SUCCESS ? note_origin() : result;
  });
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void* ptr, uint64_t value,
                                 unsigned int flags) {
  const auto visible = locked(__func__, [&] {
    const auto* const mapping = stand_in::detail::state().memory.mapping_at(driver(ptr));
    stand_in::detail::require(mapping != nullptr && !layer().incoherent.contains(mapping->address),
                              "access", "the host could not watch this word");
  });
  return call_on_stream(__func__, stream, [&] {
    const CUresult result = visible();
    return result == CUDA_SUCCESS ? cuStreamWriteValue64(driver(stream), driver(ptr), value, flags)
                                  : result;
  });
}

hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t callback, void* userData,
                                unsigned int) {
  const auto run = [=](const auto&) {
    stand_in::detail::run_host_function([=] { callback(stream, hipSuccess, userData); });
  };
  return call_on_stream(__func__, stream, locked(__func__, [&] {
                          auto& on = stand_in::detail::use_stream(driver(stream));
                          stand_in::detail::forbid_if_capturing(on);
                          stand_in::detail::launch(on, {}, run);
                        }));
}

hipError_t hipEventQuery(hipEvent_t event) {
  return observe_event(__func__, event, false, [&] { return cuEventQuery(driver(event)); });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  return observe_event(__func__, event, true, [&] { return cuEventSynchronize(driver(event)); });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
  const hipError_t result =
      call(__func__, [&] { return cuThreadExchangeStreamCaptureMode(&exchanged); });
  *mode = static_cast<hipStreamCaptureMode>(exchanged);
  return result;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* pCaptureStatus) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const hipError_t result = call_on_stream(
      __func__, stream, [&] { return cuStreamIsCapturing(driver(stream), &status); });
  *pCaptureStatus = static_cast<hipStreamCaptureStatus>(status);
  return result;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return call_on_stream(__func__, stream, [&] {
    return cuStreamBeginCapture(driver(stream), static_cast<CUstreamCaptureMode>(mode));
  });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* pGraph) {
  return call_on_stream(__func__, stream, [&] {
    return cuStreamEndCapture(driver(stream), reinterpret_cast<CUgraph*>(pGraph));
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  return call(__func__, [&] { return cuGraphDestroy(reinterpret_cast<CUgraph>(graph)); });
}

hipError_t hipGraphInstantiate(hipGraphExec_t* pGraphExec, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  return call(__func__, [&] {
    return cuGraphInstantiateWithFlags(reinterpret_cast<CUgraphExec*>(pGraphExec),
                                       reinterpret_cast<CUgraph>(graph), 0);
  });
}

hipError_t hipGraphLaunch(hipGraphExec_t graphExec, hipStream_t stream) {
  return call_on_stream(__func__, stream, [&] {
    return cuGraphLaunch(reinterpret_cast<CUgraphExec>(graphExec), driver(stream));
  });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graphExec) {
  return call(__func__,
              [&] { return cuGraphExecDestroy(reinterpret_cast<CUgraphExec>(graphExec)); });
}
