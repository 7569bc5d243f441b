// The error for a request that does not fit. The allocator stays usable after it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "accounting/device_shares.h"
#include "allocator/heap/views.h"
#include "base/bytes.h"
#include "base/device.h"
#include "base/error.h"

namespace tally {

/// What has stood in the way of a request, besides a lack of memory.
struct Obstacles {
  bool capturing = false;   ///< The cache could not be flushed.
  std::string refusal;      ///< The driver's reason, if it refused pages alone.
  std::string on_overflow;  ///< A sentence on why the block did not get host pages, if it matters.
};

struct Shortage {
  Device device;
  Bytes request = 0;
  Bytes live = 0;     ///< On the device.
  Bytes cached = 0;   ///< Held but of no use to the request, such as the rest of partly used pages.
  Bytes pending = 0;  ///< Freed, and waiting for another stream or a capture.
  Bytes limit = kUnlimited;
  Bytes device_total = 0;
  std::optional<Bytes> device_free;  ///< Absent if the driver would not say.
  std::vector<Holder> holders;       ///< The largest first.
  Bytes room = 0;                    ///< How much of the device the job could have had.
  Bytes paused = 0;
  Bytes overflowed = 0;
  Obstacles obstacles;
  DeviceShares shares;  ///< Of a GPU.
};

/// Its tag and its line, fit for a terminal.
std::string describe_holder(const Holder& it);
/// For the first request that overflows in place of failing.
void tell_of_overflow(Device device, Bytes reserved, Bytes size, std::span<const Holder> holders);

class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const Shortage& shortage);
  const Shortage& shortage() const { return shortage_; }

 private:
  Shortage shortage_;
};

}  // namespace tally
