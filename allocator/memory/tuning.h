// The settings that one device's cache follows. They can change while it is in use.
#pragma once

#include <string>

#include "accounting/release_trigger.h"
#include "allocator/memory/paging_policy.h"
#include "allocator/streams/stream_directory.h"
#include "backends/backend.h"

namespace tally {

/// The `moves` setting: which idle pages may be mapped at a new address to serve a request.
enum class Moves : std::uint8_t {
  kOn,
  kCompleted,  ///< Only pages whose queued work has finished.
  kOff,
};

/// What tallyalloc's own threads may do, while the job makes no calls.
enum class TimerUse : std::uint8_t {
  kOff,
  /// They touch no stream, as a capture could begin at that moment. So they return only the memory
  /// that a fence in one of the job's calls has covered.
  kPassive,
  kOn,
};

/// See docs/settings.md. Shares of the device's memory have been turned into bytes.
struct Tuning {
  Bytes threshold = 0;
  ReleasePolicy policy = ReleasePolicy::kStrict;
  Bytes limit = kUnlimited;
  /// PyTorch's memory fraction limits what is taken from then on, and never waits for the device.
  bool limit_is_fraction = false;
  Bytes cache_limit = kUnlimited;
  Moves moves = Moves::kOn;
  bool trim = false;
  TimerUse timer = TimerUse::kOff;
  bool reuse_in_graphs = false;  ///< See GraphOrder.
  Bytes overflow = 0;
  bool quiet = false;  ///< No word of the first overflow.
  Bytes max_split_size = kUnlimited;
  PagingConstants paging;
  Bytes headroom = 0;
  bool finds_leaks = false;
};

/// Whether a device's requests are served from pages or from segments, and why.
struct ModeChoice {
  Paging paging;  ///< A granularity of 0 means segments.
  std::string reason;
  StreamDirectory* streams = nullptr;  ///< Those of the framework, if there is one.

  bool pages() const { return paging.granularity > 0; }
  std::string text() const { return (pages() ? "pages: " : "segments: ") + reason; }
};

}  // namespace tally
