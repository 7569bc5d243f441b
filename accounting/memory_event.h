// Something that has happened to a device's memory. The Journal is the only source of these.
#pragma once

#include <cstdint>
#include <utility>

#include "accounting/tag.h"
#include "base/bytes.h"
#include "base/device.h"

namespace tally {

/// What a framework calls a private pool. Zeros for memory outside the pools, or in a nameless one.
using PoolName = std::pair<std::uint64_t, std::uint64_t>;

/// The allocator's own number for a private pool.
enum class PoolId : std::uint64_t { kNone = 0 };

struct MemoryEvent {
  enum class Kind : std::uint8_t {
    // What the job did, and what it cost. These go to the event ring and to the observers.
    kAllocate,
    kFree,
    kRecordStream,  ///< A block is used on the stream given.
    kMove,          ///< Idle pages of this size have been mapped at new addresses.
    kGrow,          ///< The driver has given memory.
    kReturn,        ///< The driver has taken memory back.
    kRelease,       ///< A release begins, and gives up this much of the cache.
    kOutOfMemory,   ///< A request of this size has failed.
    kStep,          ///< The job has ended an iteration. The size is its number.
    kPause,         ///< Live blocks of this size have been paused.

    kResume,
    kBringBack,  ///< Live blocks of this size have moved from host pages to the device.

    // Details, which go to the observers only.
    kReusable,         ///< A freed block can be reused. Follows each kFree, at once or later.
    kAllocateSegment,  ///< After the driver's call.
    kFreeSegment,      ///< Before the driver's call.
    kMap,              ///< Addresses have got pages, new or moved.
    kUnmap,            ///< Addresses have lost their pages, to a move or to the driver.
    kPauseBlock,       ///< A live or pending block is paused. Its kUnmap follows.
    kDropBlock,        ///< The same, without its contents.
    kResumeBlock,      ///< Follows its kMap. Also for a pause that is undone.
    kReleaseRequest,   ///< The program has asked for a release.
    kPoolCreate,
    kPoolRelease,  ///< A pool has lost its last reference.
    kLimit,  ///< The job can have this much of the device. One comes before each kOutOfMemory.
  };

  /// The stream and the pool as the program named them. A block can end up elsewhere: a pinned one
  /// belongs to no stream, and an ordinary request can borrow from a pool.
  struct Named {
    std::uintptr_t stream = 0;
    PoolId pool = PoolId::kNone;
    Region region = nullptr;
  };

  Kind kind = Kind::kAllocate;
  bool paused = false;  ///< The block is.
  Device device;
  std::uint64_t address = 0;
  Bytes size = 0;
  Bytes requested = 0;  ///< For anything but a block, the same as `size`.
  std::uintptr_t stream = 0;
  PoolName pool;
  Tag tag = nullptr;  ///< A block's, or a failed request's.
  Site site = nullptr;
  Bytes allocated = 0;  ///< On the device, after the event.
  Bytes reserved = 0;
  Named named;  ///< Only for kAllocate, and the events of pools.
};

/// For those who must act at the moment of each event, as PyTorch's trace trackers do, or must not
/// miss any, as a trace file. Anything else should use an EventReader, which costs a hit less.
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
