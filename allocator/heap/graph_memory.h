// The memory that graphs may use although it is not theirs.
//
// PyTorch leaves a freed block mapped, and with its stream, until the cache is emptied. Programs
// rely on that: a graph goes on using a workspace that was freed after its capture. So whatever was
// in use during a capture is *kept* while that graph lives. Its own stream may reuse it in place,
// but it does not move, change streams or go back to the driver, until a release that is asked for
// or a shortage takes it. Every pool's memory counts as in use.
//
// Nothing is noted during a capture, when all memory counts as kept. One walk of the heap *settles*
// it afterwards, so an allocation or a free has nothing to do.
//
// Lock: the device lock.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <optional>
#include <vector>

#include "allocator/heap/range.h"
#include "backends/gate.h"

namespace tally {

class Heap;

class GraphMemory {
 public:
  using NoteUse = absl::FunctionRef<void(Range&)>;

  /// Without a device nothing is ever kept.
  GraphMemory(Gate& gate, std::optional<int> device) : gate_(gate), device_(device) {}

  bool keeps(Span span) const;

  /// In order of address.
  std::vector<Span> kept_parts(Span span) const;

  /// This cache is about to announce a capture. What was freed before `epoch` is no part of it.
  void note_announcement(Epoch epoch) {
    if (announced_++ == 0) began_ = epoch;
  }

  /// Settles the captures that have ended, and lets go of what no living graph may use. A graph's
  /// last replay may outlast it, so `note_use` gets each range that is let go.
  void review(Heap& heap, absl::FunctionRef<bool()> capturing, NoteUse note_use);
  /// These addresses are on their way back to the driver.
  void give_up(Span span);

 private:
  struct Kept {
    Address to = 0;
    std::uint64_t first_graph = 0;  // this one and any later one may use it
  };

  void settle(const Heap& heap, std::uint64_t graphs);
  void add(Span span);
  void forget_dead(Heap& heap, NoteUse note_use);
  std::uint64_t graphs_so_far() const { return device_ ? gate_.graphs_so_far(*device_).load() : 0; }

  Gate& gate_;
  const std::optional<int> device_;
  std::uint64_t settled_ = graphs_so_far();
  // Of the graphs since then: how many this cache has announced, and when the first began.
  std::uint64_t announced_ = 0;
  Epoch began_ = 0;
  std::map<Address, Kept> spans_;
  std::uint64_t latest_first_graph_ = 0;  // of any span
};

}  // namespace tally
