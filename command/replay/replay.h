// Runs a trace through an allocator, and reports what the device saw.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "allocator/settings.h"
#include "backends/meter.h"
#include "command/replay/history.h"
#include "command/replay/layout.h"
#include "command/replay/replay_allocator.h"
#include "command/replay/timing.h"
#include "traces/readers/trace.h"

namespace tally {

/// In place of std::bad_alloc's own message.
inline constexpr std::string_view kOutOfHostMemory =
    "this machine's memory has run out. A trace is held in memory whole: raise the limit (ulimit "
    "-v, or the container's), or record a shorter part of the job";

struct ReplayOptions {
  std::string backend = "sim";
  /// A replay's streams outlive it, as PyTorch's do.
  Settings settings{.durable_streams = true};
  AllocatorFactory factory;         ///< tallyalloc with `settings`, unless given.
  Bytes device_memory = 80 * kGiB;  ///< On `sim`.
  Timing timing;                    ///< On `sim`.
  Bytes limit = kUnlimited;
  /// Plays the second half of the steps this many more times, before what follows the last step.
  std::uint32_t loops = 0;
  bool verify = false;  ///< Not on `sim`.

  // Not with loops.
  bool watch = false;  ///< Fills in `history`.
  /// Stops after this many events, or at the first that fails, and fills in `layout`.
  std::optional<std::size_t> survey_after;

  std::function<void(double share_done)> progress;
};

/// The part of a result that is plain numbers.
struct ReplayFigures : Counts {
  std::uint64_t played = 0;
  std::uint64_t allocations = 0;
  std::uint64_t frees = 0;
  Bytes peak_live = 0;
  Bytes final_live = 0;
  std::uint64_t verified_blocks = 0;
  /// The device's own counts. On `sim`, the driver time includes the unmaps that are still owed.
  Meter device;
  /// Driver time over trace time in the second half of the steps, if there are steps.
  std::optional<double> late_driver_share;
  /// The share of the trace's time in which any block had overflowed to host pages.
  double host_time_share = 0;

  /// If so, it has no efficiency to report.
  bool is_empty() const { return peak_live == 0; }
  double efficiency() const {
    const Bytes held = device.peak_held + device.peak_on_host;
    return held == 0 ? 1 : static_cast<double>(peak_live) / static_cast<double>(held);
  }
};

struct ReplayResult : ReplayFigures {
  std::string trace;
  std::string backend;
  /// The error at which the replay stopped.
  std::optional<std::string> out_of_memory;
  History history;
  Layout layout;
};

/// Throws Error for bad options or a failed driver, and Corruption if verification fails.
ReplayResult replay(const Trace& trace, const ReplayOptions& options = {});

}  // namespace tally
