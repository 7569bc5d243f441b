// What all readers do alike: numbers blocks, streams and devices, keeps time from falling, and
// holds a trace to its limits. Failures are reported at the reader's place.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "traces/readers/input.h"
#include "traces/readers/trace.h"

namespace tally {

class TraceBuilder {
 public:
  static constexpr std::size_t kMostEvents = std::size_t{1} << 28;
  static constexpr std::size_t kMostDevices = 64;
  /// Sums over all devices stay below 2^63.
  static constexpr Bytes kMostLive = Bytes{1} << 56;

  explicit TraceBuilder(const FilePlace& place) : place_(place) {}

  /// Sets the time of the events to come. A time that falls counts as no time: threads may be
  /// logged slightly out of order.
  void set_time(std::uint64_t microseconds);
  /// 0 is the default stream.
  std::uint32_t stream(std::uint64_t handle);
  std::uint8_t device(std::string_view name);

  /// Adds an allocation, and gives it with its block's number.
  TraceEvent allocate(TraceEvent event);
  void free(const TraceEvent& allocation);
  void record_stream(const TraceEvent& allocation, std::uint32_t stream);
  /// Adds the creation of a pool, and gives its number.
  std::uint32_t create_pool(std::uint8_t device);
  /// For the other operations.
  void add(TraceEvent event);
  FailedRequest& add_failure(TraceEvent request, std::optional<Bytes> device_free);

  Trace& trace() { return trace_; }
  Trace finish();

 private:
  void check_size(Bytes size, std::uint8_t device) const;

  const FilePlace& place_;
  Trace trace_;
  std::optional<std::uint64_t> first_time_;
  Nanos time_{};
  std::uint32_t pools_ = 0;
  std::unordered_map<std::uint64_t, std::uint32_t> streams_{{0, 0}};
  std::vector<Bytes> live_ = std::vector<Bytes>(kMostDevices);
};

}  // namespace tally
