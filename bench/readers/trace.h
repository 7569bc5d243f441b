// A recorded job in memory.
// Invariant: a block is allocated once, and is freed or used only while it is live. Times never
// fall.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "accounting/bytes.h"
#include "accounting/device.h"
#include "accounting/nanos.h"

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

struct Trace {
  std::string name;
  std::vector<TraceEvent> events;
  std::vector<std::string> devices;
  std::uint32_t blocks = 0;
};

/// Bad input. The message has the file, the line where there is one, and the cause.
class TraceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Reads a CSV trace of any format version, gzipped or not. "-" is standard input.
Trace read_trace(const std::string& path);

}  // namespace tally
