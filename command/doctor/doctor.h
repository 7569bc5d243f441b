// `tallyalloc doctor`: checks in under a minute that the allocator is sound on one of this
// machine's GPUs. See docs/doctor.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "allocator/settings.h"
#include "base/device.h"

namespace tally::doctor {

/// These are the command's exit statuses.
enum class Verdict : std::uint8_t { kSound = 0, kFailed = 1, kNoGpu = 2 };

struct Options {
  std::optional<DeviceType> type;  ///< By default CUDA if there is a device for it, and else HIP.
  int index = 0;
  Settings settings;  ///< Only `mode` and `moves` count.
  bool json = false;
  bool colour = false;
};

struct Result {
  Verdict verdict = Verdict::kSound;
  std::string report;
};

/// The calling process has one thread, and has started no GPU's driver.
Result examine(const Options& options);

}  // namespace tally::doctor
