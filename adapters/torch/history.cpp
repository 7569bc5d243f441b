#include "adapters/torch/history.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tally::torch {
namespace {

using Kind = MemoryEvent::Kind;

// Plain pointers, because blocks are still freed after a thread's objects have been destroyed.
thread_local const Context* scope_stack = nullptr;
thread_local ThreadNotes* thread_notes = nullptr;

Context stack_in_scope() {
  return scope_stack != nullptr ? *scope_stack : nullptr;
}

std::optional<TraceEntry::Action> action_of(Kind kind) {
  switch (kind) {
    case Kind::kAllocate:
      return TraceEntry::ALLOC;
    case Kind::kFree:
      return TraceEntry::FREE_REQUESTED;
    case Kind::kReusable:
      return TraceEntry::FREE_COMPLETED;
    case Kind::kAllocateSegment:
      return TraceEntry::SEGMENT_ALLOC;
    case Kind::kFreeSegment:
      return TraceEntry::SEGMENT_FREE;
    case Kind::kMap:
      return TraceEntry::SEGMENT_MAP;
    case Kind::kUnmap:
      return TraceEntry::SEGMENT_UNMAP;
    default:
      return {};
  }
}

/// Stamps an entry as snapshots give time, and adds it to a ring.
template <typename Entry>
void add_to_ring(std::deque<Entry>& ring, Entry entry, std::size_t most) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  entry.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  while (!ring.empty() && ring.size() >= most) ring.pop_front();
  ring.push_back(std::move(entry));
}

}  // namespace

ThreadNotes& ThreadNotes::mine() {
  struct Owned : ThreadNotes {
    ~Owned() { thread_notes = nullptr; }
  };
  thread_local Owned notes;
  return *(thread_notes = &notes);
}

void History::Scope::gather(const History& history) {
  if (const native::CreateContextFn recorder = history.recorder_) stack_ = recorder();
  if (stack_ != nullptr) outer_ = std::exchange(scope_stack, &stack_);
}

void History::Scope::leave() const {
  scope_stack = outer_;
}

void History::configure(const Options& options, bool clear) {
  TORCH_CHECK(options.when == RecordContext::NEVER || options.recorder != nullptr,
              "stacks were asked for, with no means to gather them");
  enabled_ = options.enabled;
  recorder_ = options.recorder;
  when_ = options.enabled ? options.when : RecordContext::NEVER;
  for (Log& log : logs_) {
    const MutexLock lock(log.mutex);
    log.options = options;
    if (clear || !options.enabled) {
      log.entries.clear();
      if (&log == logs_.data()) annotations_.clear();
    }
    if (!options.enabled) log.segment_stacks.clear();
    log.review_use();
  }
  if (options.enabled) bridge->figures().add_observer(*this);
}

void History::add_tracker(const native::AllocatorTraceTracker& tracker) {
  for (Log& log : logs_) {
    const MutexLock lock(log.mutex);
    log.trackers.push_back(tracker);
    log.review_use();
  }
  bridge->figures().add_observer(*this);
}

void History::Log::enter(TraceEntry::Action action, const MemoryEvent& subject,
                         const Context& stack, [[maybe_unused]] const std::string* metadata) {
  const ThreadNotes* const notes = thread_notes;
  const bool compiling = notes != nullptr && !notes->compile_contexts.empty();
  TraceEntry entry(action, torch_index(subject.device), subject.address, subject.requested,
                   cuda_stream(Stream{subject.stream}), subject.pool, c10::getApproximateTime(),
                   options.when >= RecordContext::ALLOC ? stack : nullptr,
                   compiling ? notes->compile_contexts.back() : "N/A");
#if TALLY_TORCH >= 210
  if (metadata == nullptr && notes != nullptr) metadata = &notes->metadata;
  if (metadata != nullptr) entry.user_metadata_ = *metadata;
#endif
  for (const auto& tracker : trackers) print_failure([&] { tracker(entry); });
  if (options.enabled && std::count(options.skipped.begin(), options.skipped.end(), action) == 0) {
    add_to_ring(entries, std::move(entry), options.most_entries);
  }
}

// PyTorch's viewers know nothing of pauses. So a block is freed as it leaves the device, and is
// allocated again as it comes back.
void History::Log::enter_pause(const MemoryEvent& event) {
  const MutexLock lock(mutex);
  const auto own = block_stacks.find(event.address);
  const Context stack = own != block_stacks.end() ? own->second : nullptr;
  if (event.kind == Kind::kResumeBlock) return enter(TraceEntry::ALLOC, event, stack);
  enter(TraceEntry::FREE_REQUESTED, event, stack);
  enter(TraceEntry::FREE_COMPLETED, event, stack);
}

void History::observe(const MemoryEvent& event) noexcept {
  if (pinned_ ? event.device != kPinnedHost : event.device.type != kGpuType) return;
  Log& log = log_of(event.device);
  if (!log.in_use) return;
  if (event.kind >= Kind::kPauseBlock && event.kind <= Kind::kResumeBlock) {
    return print_failure([&] { log.enter_pause(event); });
  }
  const std::optional<TraceEntry::Action> action = action_of(event.kind);
  if (!action) return;
  print_failure([&] {
    const MutexLock lock(log.mutex);
    Context stack = stack_in_scope();
    if (event.kind == Kind::kAllocate || event.kind == Kind::kAllocateSegment) {
      auto& stacks = event.kind == Kind::kAllocate ? log.block_stacks : log.segment_stacks;
      if (stack != nullptr) stacks[event.address] = stack;
    } else if (event.kind == Kind::kFreeSegment) {
      log.segment_stacks.erase(event.address);
    } else if (event.kind == Kind::kFree || event.kind == Kind::kReusable) {
      if (const auto own = log.block_stacks.find(event.address); own != log.block_stacks.end()) {
        if (stack == nullptr || log.options.when < RecordContext::ALL) stack = own->second;
        if (event.kind == Kind::kReusable) log.block_stacks.erase(own);
      }
    }
    if (!event.paused) log.enter(*action, event, stack);
    log.review_use();
  });
}

void History::note(TraceEntry::Action action, const MemoryEvent& subject,
                   const std::string* metadata) {
  Log& log = log_of(subject.device);
  if (!log.in_use) return;
  const MutexLock lock(log.mutex);
  log.enter(action, subject, stack_in_scope(), metadata);
}

void History::annotate(Annotation annotation) {
  const MutexLock lock(logs_[0].mutex);
  add_to_ring(annotations_, std::move(annotation), logs_[0].options.most_entries);
}

std::vector<Annotation> History::annotations() {
  const MutexLock lock(logs_[0].mutex);
  return {annotations_.begin(), annotations_.end()};
}

Context History::stack_of(Device device, Address block) {
  Log& log = log_of(device);
  const MutexLock lock(log.mutex);
  const auto found = log.block_stacks.find(block);
  return found != log.block_stacks.end() ? found->second : nullptr;
}

// Viewers play the entries backward from the segments, so no event may come between the two.
History::Moment History::capture(Device device, bool with_entries) {
  Moment moment;
  Log& log = log_of(device);
  moment.segments = bridge->figures().layout(device, [&] {
    const MutexLock lock(log.mutex);
    if (with_entries) moment.entries.assign(log.entries.begin(), log.entries.end());
    moment.block_stacks = log.block_stacks;
    moment.segment_stacks = log.segment_stacks;
  });
  return moment;
}

}  // namespace tally::torch
