// The few CUDA runtime functions that an allocator needs, served by a replay's machine. The command
// defines them under their own names, so CUB is linked to them, and a plugin that was linked to a
// shared libcudart gets them in its place. With no Runtime they pass on to that libcudart.
// Lock: none. A Runtime serves the thread that made it.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "command/replay/replay_machine.h"

namespace tally {

class Runtime {
 public:
  Runtime(ReplayMachine& on, Bytes limit);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  Address allocate(Bytes size);
  void free(Address address);
  bool holds(Address address) const;
  Bytes room() const;
  Bytes capacity() const;

  /// Counts the calls that the simulated device did not see.
  void amend(Meter& meter) const;
  /// How often memory was refused.
  std::uint64_t refusals() const { return refusals_; }

  ReplayMachine& machine;
  Backend& backend;
  int device = 0;
  int last_error = 0;

 private:
  /// `sim` takes 2 MiB for the smallest segment, where a driver packs small ones together.
  struct Segment {
    int device = 0;
    Bytes size = 0;
    Bytes used = 0;  // from its start
    int blocks = 0;
  };

  Address allocate_segment(Bytes size);
  Address pack(Bytes size);

  const Bytes limit_;
  std::map<Address, Segment> segments_;
  std::map<Address, Bytes> slots_;  // of small blocks, live or not
  // By device and size: the slots that are free, and the segments with room at their end.
  std::set<std::tuple<int, Bytes, Address>> vacant_;
  std::set<std::tuple<int, Bytes, Address>> tails_;
  std::map<int, Bytes> held_;
  Nanos call_cost_{};
  std::uint64_t packed_allocations_ = 0;
  std::uint64_t packed_frees_ = 0;
  std::uint64_t refusals_ = 0;
};

}  // namespace tally
