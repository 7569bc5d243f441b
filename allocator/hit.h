// The short ways into a DeviceCache that nearly all calls take. They are declared apart from it so
// that the Allocator's callers reach them in one step.
#pragma once

#include <cstdint>

#include "allocator/request.h"

namespace tally {

class DeviceCache;
struct Lanes;

/// In place of a stream: the one that the block was allocated on.
inline constexpr Stream kOwnStream{UINTPTR_MAX};
static_assert(kOwnStream > kNoStream, "one comparison tells these two from real handles");

struct Hit {
  /// For a plain request. 0 if it takes more than a look in the default stream's lane.
  static Address try_allocate(DeviceCache& cache, Bytes size, Tag tag) noexcept;
  /// The same for the created stream that was named last, if the driver says that it is as it was.
  static Address try_allocate_on_recent_stream(DeviceCache& cache, const Request& request) noexcept;

  /// False if no live block starts at `address`.
  static bool deallocate(DeviceCache& cache, Address address, Stream stream);

 private:
  template <typename Confirm>
  static Address take(DeviceCache& cache, Lanes& lanes, Bytes size, Tag tag, Confirm confirm);
};

}  // namespace tally
