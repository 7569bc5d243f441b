// PyTorch's memory history: its ring of trace entries, the stacks of live blocks, and its trackers.
// Locks: one for each device's log, taken inside the allocator's. Stacks are gathered before
// either, as that takes the GIL.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <unordered_map>
#include <vector>

#include "adapters/torch/cuda_common.h"
#include "base/mutex.h"

namespace tally::torch {

using native::RecordContext;
using native::TraceEntry;
using Annotation = decltype(native::SnapshotInfo::external_annotations)::value_type;

/// What a thread has asked to have stamped on its entries.
struct ThreadNotes {
  std::vector<std::string> compile_contexts;
  std::string metadata;

  static ThreadNotes& mine();
};

/// An Observer of the journal and not a reader of its ring, because PyTorch calls its trackers and
/// takes a stack at the moment of each event.
class History final : public Observer {
 public:
  struct Options {
    bool enabled = false;
    native::CreateContextFn recorder = nullptr;
    std::size_t most_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::vector<TraceEntry::Action> skipped;
  };

  /// A device's memory and history at one instant.
  struct Moment {
    std::vector<SegmentView> segments;
    std::vector<TraceEntry> entries;
    std::unordered_map<Address, Context> block_stacks;
    std::unordered_map<Address, Context> segment_stacks;
  };

  /// Gathers the caller's stack if it is wanted, for all that the thread causes in this scope.
  class Scope {
   public:
    Scope(const History& history, RecordContext level) {
      if (history.when_.load(std::memory_order_relaxed) >= level) gather(history);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (stack_ != nullptr) leave();
    }

   private:
    void gather(const History& history);
    void leave() const;

    Context stack_;
    const Context* outer_ = nullptr;
  };

  /// Follows pinned memory, or else the GPUs.
  explicit History(bool pinned) : pinned_(pinned) {}

  void configure(const Options& options, bool clear);
  bool enabled() const { return enabled_; }
  void add_tracker(const native::AllocatorTraceTracker& tracker);

  /// Enters something that the allocator does not report.
  void note(TraceEntry::Action action, const MemoryEvent& subject,
            const std::string* metadata = nullptr);
  void annotate(Annotation annotation);
  std::vector<Annotation> annotations();
  Context stack_of(Device device, Address block);
  Moment capture(Device device, bool with_entries);

  void observe(const MemoryEvent& event) noexcept override;

 private:
  struct Log {
    std::atomic<bool> in_use = false;
    Mutex mutex;
    Options options TALLY_GUARDED_BY(mutex);
    std::deque<TraceEntry> entries TALLY_GUARDED_BY(mutex);
    std::unordered_map<Address, Context> block_stacks TALLY_GUARDED_BY(mutex);
    std::unordered_map<Address, Context> segment_stacks TALLY_GUARDED_BY(mutex);
    std::vector<native::AllocatorTraceTracker> trackers TALLY_GUARDED_BY(mutex);

    void enter(TraceEntry::Action action, const MemoryEvent& subject, const Context& stack,
               const std::string* metadata = nullptr) TALLY_REQUIRES(mutex);
    void enter_pause(const MemoryEvent& event) TALLY_EXCLUDES(mutex);
    void review_use() TALLY_REQUIRES(mutex) {
      in_use = options.enabled || !trackers.empty() || !block_stacks.empty();
    }
  };

  Log& log_of(Device device) {
    return logs_.at(pinned_ ? 0 : static_cast<std::size_t>(device.index));
  }

  const bool pinned_;
  std::atomic<bool> enabled_ = false;
  std::atomic<native::CreateContextFn> recorder_ = nullptr;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::array<Log, 64> logs_;
  std::deque<Annotation> annotations_;  // of all devices, under the first log's lock
};

}  // namespace tally::torch
