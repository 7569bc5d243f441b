// Copies of what a device's heap looks like at one instant.
#pragma once

#include <cstdint>
#include <vector>

#include "accounting/memory_event.h"
#include "accounting/staircase.h"
#include "accounting/tally.h"
#include "backends/backend.h"

namespace tally {

struct BlockView {
  enum class State : std::uint8_t { kLive, kPending, kFree };

  State state = State::kFree;
  Address address = 0;
  Bytes size = 0;
  Bytes requested = 0;  ///< 0 if free.
  Stream stream = Stream::kDefault;
  bool recorded = false;  ///< Once freed, it has to wait for work on another stream.
  Tag tag = nullptr;
  Site site = nullptr;
  Place place = Place::kDevice;
};

/// The live blocks that have one tag and one shown() line. Those of the tags inside it are not
/// among them.
struct Holder {
  Tag tag = nullptr;
  Site site = nullptr;
  Bytes requested = 0;
  std::uint64_t blocks = 0;
};

/// A holder whose memory has changed from step to step (accounting/growth.h), or is climbing.
struct Growing {
  Device device;
  Holder holder;
  Bytes per_step = 0;  ///< 0 if the steps show no growth, or only that its blocks come and go.
  std::optional<Climb> climb;
  bool is_outside = false;  ///< It is all the memory of the GPU that is not the allocator's.

  bool grows() const { return per_step > 0 || climb; }
};

/// A segment, or a longest run of addresses that have pages in one place.
struct SegmentView {
  Address address = 0;
  Bytes size = 0;
  Stream stream = Stream::kDefault;  ///< The one that it was made for. Others may use it too.
  bool small = false;
  bool paged = false;
  std::uint64_t serial = 0;  ///< Higher for a newer one.
  PoolId pool = PoolId::kNone;
  PoolName pool_name;
  std::vector<BlockView> blocks;  ///< They tile it.
  Place place = Place::kDevice;
};

/// A live block and its surroundings.
struct Placement {
  Device device;
  BlockView block;
  bool paged = false;
  bool pooled = false;
  PoolName pool_name;
  Address base = 0;  ///< Of the block's segment, or of its address reservation.
  Bytes span = 0;
  Bytes allocated = 0;  ///< On the whole device.
  Bytes reserved = 0;
  Region region = nullptr;
};

}  // namespace tally
