// Runs one trace through several allocators.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "command/analysis/least_cap.h"
#include "command/peers/allocator_spec.h"
#include "command/replay/replay.h"

namespace tally {

struct Outcome {
  std::string allocator;
  bool model = false;
  ReplayResult result;
  std::optional<LeastCap> least_cap;
};

struct Comparison {
  std::string trace;
  Bytes peak_live = 0;
  std::vector<Outcome> outcomes;  ///< In the order of the specs.
  /// What the job's allocator really did, if the trace is a snapshot.
  std::optional<Outcome> recorded;
  Bytes device_memory = 0;
  std::string timing_note;
  std::size_t failed_requests = 0;
  bool starts_mid_run = false;
  std::string recorded_by;  ///< The name of the allocator that the job ran under.
  /// Why the optional spec has no outcome.
  std::optional<std::string> dropped;
};

struct CompareOptions {
  /// Of a simulated device. By default 80 GiB, doubled until the trace's live bytes leave room.
  std::optional<Bytes> device_memory;
  bool least_cap = false;  ///< Where a limit can be applied: on `sim`.
  /// At the job's last failed request; or else at each allocator's peak, or where it ran out.
  bool layout = false;
  std::size_t scan_events = 100'000'000;  ///< See find_least_cap().
  std::function<void(double share_done)> progress;
  Timing timing;
};

Comparison compare(const Trace& trace, std::span<const AllocatorSpec> specs,
                   const CompareOptions& options);

}  // namespace tally
