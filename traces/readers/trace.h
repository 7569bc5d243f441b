// A recorded job in memory.
// Invariant: a block is allocated once, and is freed or used only while it is live. Times never
// fall.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/device.h"
#include "base/nanos.h"
#include "traces/format.h"
#include "traces/readers/recording.h"
#include "traces/readers/stacks.h"

namespace tally {

struct TraceEvent {
  enum class Op : std::uint8_t {
    kAlloc,
    kFree,
    kStep,
    kRecordStream,
    kRelease,
    kPoolCreate,
    kPoolRelease,
    kBringBack,
  };

  // Blocks, streams, devices and pools are numbered in order of appearance.
  Nanos time{};
  Bytes size = 0;
  std::uint32_t block = 0;
  std::uint32_t stream = 0;  ///< 0 is the default stream.
  std::uint32_t pool = 0;    ///< 0 is none.
  std::uint8_t device = 0;
  Op op = Op::kAlloc;

  bool operator==(const TraceEvent&) const = default;
};

/// A request for which the job got an out-of-memory error. It is not among the events.
struct FailedRequest {
  std::size_t before = 0;  ///< The event that came next.
  TraceEvent request;
  std::optional<Bytes> device_free;
  std::size_t changes = 0;    ///< How many of the recording's came before it.
  std::optional<Bytes> room;  ///< How much of the device the job could have, if the trace says.
  std::uint32_t stack = 0;
};

/// What the recorder knew beyond the events: growth, keepers, the device's other users, its rank.
struct TraceNote : Note {
  std::uint32_t stack = 0;
  std::uint8_t device = 0;
};

/// The allocator that a job ran under, as far as its trace tells.
enum class RanUnder : std::uint8_t { kPyTorch, kOurPages, kOurSegments };

struct Trace {
  std::string name;
  std::vector<TraceEvent> events;
  std::vector<std::string> devices;
  std::uint32_t blocks = 0;
  /// The most requested bytes that were live on any one device.
  Bytes device_peak = 0;
  /// False if the file has only an order of events, which the times then count.
  bool timed = true;
  std::vector<FailedRequest> failures;
  /// The events before this one allocate what was live when the recording began.
  std::size_t start = 0;
  Stacks stacks;
  std::vector<std::uint32_t> block_stacks;  ///< By block. It may end before the last block.
  std::vector<TraceNote> notes;
  /// By device: the most that the job held, if the file has such totals and no `recording`.
  std::map<std::uint8_t, Bytes> peak_reserved;
  RanUnder ran_under = RanUnder::kPyTorch;
  /// What the job's allocator did, if the file is a snapshot.
  std::optional<Recording> recording;
  /// Doubts that do not keep the file from being read.
  std::vector<std::string> warnings;

  std::uint32_t stack_of(std::uint32_t block) const {
    return block < block_stacks.size() ? block_stacks[block] : 0;
  }
  void set_stack(std::uint32_t block, std::uint32_t stack) {
    if (stack != 0 && block >= block_stacks.size()) block_stacks.resize(block + 1);
    if (stack != 0) block_stacks[block] = stack;
  }

  /// The one that counts, since a job goes on after those that it catches. Null if there is none.
  const FailedRequest* last_failure() const {
    return failures.empty() ? nullptr : &failures.back();
  }
};

inline const char* allocator_name(const Trace& trace) {
  return trace.ran_under == RanUnder::kPyTorch ? "PyTorch" : "tallyalloc";
}

/// Bad input. The message has the file, the line where there is one, and the cause.
class TraceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Reads any of the formats in docs/traces.md, told apart by content. "-" is standard input.
Trace read_trace(const std::string& path);

}  // namespace tally
