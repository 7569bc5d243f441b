// Streams, events, and the order they put on work.
#include <algorithm>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

constexpr int kGreatestPriority = -5;

// Wraps anything queued on a stream, a record or a wait too, in the implicit ordering between the
// legacy stream and the blocking streams of its context.
template <class Action>
void enqueue(Stream& stream, const Action& action) {
  const Timeline& timeline = state().timeline;
  Device& device = device_at(stream.device);
  if (stream.kind == StreamKind::kLegacy) timeline.merge(stream.clock, device.blocking_work);
  if (stream.kind == StreamKind::kBlocking) timeline.merge(stream.clock, device.legacy.clock);
  action();
  if (stream.kind == StreamKind::kBlocking) timeline.merge(device.blocking_work, stream.clock);
  timeline.merge(device.all_work, stream.clock);
}

const Clock& observe(CUstream handle) {
  const Stream& stream = use_stream(handle);
  forbid_if_capturing(stream);
  forbid_by_capture_mode();
  return stream.clock;
}

const Clock& observe(CUevent handle) {
  const Event& event = live(state().events, handle);
  if (event.status == Event::kCaptured) {
    if (const auto capture = event.capture.lock()) capture->invalid = true;
    misuse(CUDA_ERROR_CAPTURED_EVENT, "capture", "the event was last recorded in a capture");
  }
  forbid_by_capture_mode();
  return event.clock;
}

CUresult readiness(const Clock& clock) {
  return state().timeline.reached(clock) || is_broken(Broken::kQueries) ? CUDA_SUCCESS
                                                                        : CUDA_ERROR_NOT_READY;
}

// Empty while the event is pending.
std::optional<std::chrono::steady_clock::time_point> finish_time(CUevent handle) {
  const bool finished = state().timeline.reached(observe(handle));
  const Event& event = live(state().events, handle);
  require(event.status == Event::kRecorded && (event.flags & CU_EVENT_DISABLE_TIMING) == 0, "event",
          "the event is unrecorded or keeps no time", CUDA_ERROR_INVALID_HANDLE);
  return finished ? std::optional{event.recorded_at} : std::nullopt;
}

// For an event from another process; any other counts as done. Gives up the lock.
Status ask_owner(CUevent handle, Question question) {
  const auto found = state().events.find(handle);
  if (found == state().events.end() || !found->second.remote) return Status::kDone;
  const Remote remote = *found->second.remote;
  return ask(remote, question).status;
}

void wait_on_captured(Stream& stream, const Event& event) {
  const auto source = event.capture.lock();
  Capture* const own = active_capture(stream);
  if (source == nullptr) {
    if (own != nullptr) own->invalid = true;
    misuse(CUDA_ERROR_CAPTURED_EVENT, "capture", "the event's capture has ended");
  }
  refuse_if(source->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (stream.kind == StreamKind::kLegacy) {
    break_capture(*source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join");
  }
  if (own == nullptr) {
    join_capture(stream, source);
  } else if (own != source.get()) {
    own->invalid = true;
    break_capture(*source, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the wait would merge two captures");
  }
  source->timeline.merge(stream.captured, event.clock);
  for (CUgraphNode node : event.tail) {
    if (std::ranges::count(stream.tail, node) == 0) stream.tail.push_back(node);
  }
}

}  // namespace

void create_stream(CUstream& handle, const Context& context, unsigned int flags, int priority) {
  require(flags <= CU_STREAM_NON_BLOCKING, "argument", "unknown flags");
  std::vector<CUstream>& spare = state().spare_stream_handles;
  if (spare.empty()) spare.push_back(fresh_handle<CUstream>());
  handle = spare.back();
  spare.pop_back();
  const bool blocking = flags == 0 && context.green == nullptr;
  state().streams[handle] = {.id = fresh_id(),
                             .device = context.device,
                             .kind = blocking ? StreamKind::kBlocking : StreamKind::kNonBlocking,
                             .priority = std::clamp(priority, kGreatestPriority, 0),
                             .green = context.green};
}

Stream& find_stream(CUstream handle) {
  // The entry points without a _ptsz suffix read null as the legacy stream.
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    const Context context = current_context();
    return context.green != nullptr ? state().greens.at(context.green).legacy
                                    : device_at(context.device).legacy;
  }
  if (handle != CU_STREAM_PER_THREAD) {
    Stream& created = live(state().streams, handle);
    refuse_if(created.green != nullptr && state().greens.at(created.green).destroyed,
              CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return created;
  }
  const int device = current_device();
  Stream& stream = this_thread().streams[device];
  if (stream.id == 0) stream = {fresh_id(), device, StreamKind::kBlocking, {}, {}, {}};
  return stream;
}

Stream& use_stream(CUstream handle) {
  Stream& stream = find_stream(handle);
  if (stream.kind == StreamKind::kLegacy) ++state().legacy_uses;
  forbid_implicit_capture(stream);
  return stream;
}

void submit(Stream& stream, std::vector<Step> steps, bool is_kernel) {
  if (Capture* capture = active_capture(stream)) {
    capture->timeline.add(stream.id, stream.captured, std::move(steps));
    auto* const node = fresh_handle<CUgraphNode>();
    capture->nodes[node] = std::exchange(stream.tail, {node});
  } else {
    enqueue(stream, [&] { state().timeline.add(stream.id, stream.clock, std::move(steps)); });
    if (!is_kernel) stream.overlap_from = fresh_id();
  }
}

void wait_for(const Clock& clock) {
  // A copy, since the original moves on, or goes away, while the lock is given up.
  const Clock target = clock;  // NOLINT(performance-unnecessary-copy-initialization)
  if (!state().timeline.reached(target)) ++state().blocking_calls;
  block_until([&] { return !state().config.waits_block || state().timeline.reached(target); });
  state().timeline.finish(target);
}

}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuStreamCreate(CUstream* stream, unsigned int flags) {
  return enter(__func__, Needs::kGpu,
               [&] { create_stream(deref(stream), current_context(), flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned int flags, int priority) {
  return enter(__func__, Needs::kGpu,
               [&] { create_stream(deref(stream), current_context(), flags, priority); });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return enter(__func__, Needs::kGpu, [&] { deref(priority) = find_stream(stream).priority; });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = kGreatestPriority;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    forbid_if_capturing(live(state().streams, stream));
    state().streams.erase(stream);
    state().spare_stream_handles.push_back(stream);
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] { return readiness(observe(stream)); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] { wait_for(observe(stream)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(flags == 0, "argument", "flags must be 0");
    const Event& awaited = live(state().events, event);
    Stream& waiter = use_stream(stream);
    if (awaited.status == Event::kCaptured) return wait_on_captured(waiter, awaited);
    Capture* const capture = active_capture(waiter);
    if (capture == nullptr) {
      enqueue(waiter, [&] { state().timeline.merge(waiter.clock, awaited.clock); });
      // No clock can name another process's work, so that work has to finish now.
      ask_owner(event, Question::kFinishEvent);
    } else if (awaited.status == Event::kRecorded || awaited.remote) {
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                    "the event was recorded outside the capture");
    }
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return enter(__func__, Needs::kGpu, [&] {
    const Stream& found = find_stream(stream);
    forbid_implicit_capture(found);
    forbid_if_capturing(found);
    deref(id) = found.id;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* ctx) {
  return enter(__func__, Needs::kGpu, [&] {
    const Stream& found = find_stream(stream);
    deref(ctx) = handle_of({found.device, found.green});
  });
}

CUresult cuEventCreate(CUevent* event, unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    const int device = current_device();
    constexpr unsigned int kKnown =
        CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
    require((flags & ~kKnown) == 0, "argument", "unknown flags");
    require((flags & CU_EVENT_INTERPROCESS) == 0 || (flags & CU_EVENT_DISABLE_TIMING) != 0,
            "argument", "an event for other processes cannot keep time");
    deref(event) = fresh_handle<CUevent>();
    state().events[*event] = {.device = device, .flags = flags, .green = current_context().green};
  });
}

CUresult cuEventDestroy(CUevent event) {
  return enter(__func__, Needs::kGpu, [&] { destroy(state().events, event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    Event& marker = live(state().events, event);
    Stream& on = use_stream(stream);
    require(marker.device == on.device && marker.green == on.green, "event",
            "the event and the stream are in two contexts", CUDA_ERROR_INVALID_HANDLE);
    const bool captured = active_capture(on) != nullptr;
    marker.status = captured ? Event::kCaptured : Event::kRecorded;
    marker.capture = on.capture;
    marker.recorded_at = std::chrono::steady_clock::now();
    if (captured) {
      marker.clock = on.captured;
      marker.tail = on.tail;
      return;
    }
    enqueue(on, [&] { marker.clock = on.clock; });
    // The event's owner has no way to ask for this work, so it has to finish now.
    if (marker.remote) state().timeline.finish(marker.clock);
    ask_owner(event, Question::kReplaceEvent);
  });
}

CUresult cuEventQuery(CUevent event) {
  return enter(__func__, Needs::kGpu, [&] {
    const CUresult here = readiness(observe(event));
    return ask_owner(event, Question::kQueryEvent) == Status::kPending ? CUDA_ERROR_NOT_READY
                                                                       : here;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return enter(__func__, Needs::kGpu, [&] {
    wait_for(observe(event));
    ask_owner(event, Question::kFinishEvent);
  });
}

// Work takes no time, so this is the host's time between the two records.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return enter(__func__, Needs::kGpu, [&] {
    float& result = deref(milliseconds);
    const auto to = finish_time(end);
    const auto from = finish_time(start);
    refuse_if(!from || !to, CUDA_ERROR_NOT_READY);
    result = std::chrono::duration<float, std::milli>(*to - *from).count();
  });
}
