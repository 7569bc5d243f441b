// What happens to a device's memory, for those who keep a history of it.
#pragma once

#include <cstdint>
#include <utility>

#include "accounting/bytes.h"
#include "accounting/device.h"
#include "accounting/tag.h"

namespace tally {

/// What a framework calls a private pool. Zeros for memory outside the pools, or in a nameless one.
using PoolName = std::pair<std::uint64_t, std::uint64_t>;

struct MemoryEvent {
  enum class Kind : std::uint8_t {
    kAllocate,
    kFree,
    kReusable,    ///< A freed block waits for nothing any more. Follows each kFree, or comes later.
    kBuySegment,  ///< After the driver's call.
    kFreeSegment,   ///< Before the driver's call.
    kMap,           ///< Addresses have got pages, new or moved.
    kUnmap,         ///< Addresses have lost theirs, to a move or to the driver.
    kRecordStream,  ///< A block is used on the stream given.
    kMove,          ///< Idle pages of this size have got new addresses.
    kGrow,          ///< The device has given memory.
    kReturn,        ///< The device has taken memory back.
    kRelease,       ///< A release begins, and gives up this much of the cache.
    kOutOfMemory,   ///< A request of this size has failed.
  };

  Kind kind = Kind::kAllocate;
  Device device;
  std::uint64_t address = 0;
  Bytes size = 0;
  Bytes requested = 0;  ///< For anything but a block, the same as `size`.
  std::uintptr_t stream = 0;
  PoolName pool;
  Tag tag = nullptr;    ///< A block's.
  Bytes allocated = 0;  ///< On the device, after the event.
  Bytes reserved = 0;
};

class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  /// Called on the thread that caused the event, under its device's lock: it must not call the
  /// allocator, or wait for a thread that may.
  virtual void observe(const MemoryEvent& event) noexcept = 0;
};

}  // namespace tally
