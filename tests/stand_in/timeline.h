// Unfinished work, the order among it, and the physical bytes it touches. The devices share one
// timeline. Each capture has its own, which never runs and becomes the graph.
// Invariant: work is numbered in launch order and finishes only after all that its clock names,
// so finishing by ascending number is always legal.
// Lock: the caller holds the stand-in's lock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "tests/stand_in/memory.h"

namespace stand_in::detail {

// A point in time: for each stream id, the last work of that stream that comes before it.
using Clock = std::map<std::uint64_t, std::uint64_t>;

// One kernel or copy.
struct Step {
  std::vector<Buffer> buffers;
  std::function<void(const std::vector<Buffer>&)> effect;
};

class Timeline {
 public:
  // Queues the steps as one piece of work after `clock`, reports its races, and advances `clock`.
  void add(std::uint64_t stream, Clock& clock, std::vector<Step> steps);
  // Also forgets finished work, so that clocks do not grow with every stream there ever was.
  void merge(Clock& into, const Clock& from) const;

  bool reached(const Clock& clock) const;
  void finish(const Clock& clock);
  void finish_oldest(std::uint64_t stream);
  void finish_all();

  // Whether work goes through this mapping. Work on an alias of it does not count.
  bool uses(const Mapping& mapping) const;
  // Whether work uses the buffer's memory at another address.
  bool uses_alias_of(const Buffer& buffer) const;
  // Whether the stream's work from that number on does, and one of the two writes.
  bool conflicts_through_alias(const Buffer& buffer, std::uint64_t stream,
                               std::uint64_t from) const;
  bool all_before(const Clock& clock) const;
  std::vector<Step> steps() const;

 private:
  struct Work {
    std::uint64_t stream;
    Clock after;
    std::vector<Step> steps;
  };
  struct Use {
    std::uint64_t work;
    std::uint64_t stream;
    std::uint64_t offset;
    std::uint64_t size;
    CUdeviceptr address;
    bool writes;
  };

  void run(std::uint64_t number);

  std::map<std::uint64_t, Work> pending_;
  std::unordered_map<std::uint64_t, std::vector<Use>> uses_;  // by allocation
};

}  // namespace stand_in::detail
