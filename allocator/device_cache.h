// The allocator of one device. Thread-safe.
// Locks: the mutex of the device's Account is "the device's lock" of all the parts, and the only
// one that a hit takes. Store::mapping_mutex comes before it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "accounting/ledger.h"
#include "allocator/exports.h"
#include "allocator/hit.h"
#include "allocator/imports.h"
#include "allocator/live_table.h"
#include "allocator/miss_handler.h"
#include "allocator/mode.h"
#include "allocator/release.h"
#include "allocator/upkeep.h"

namespace tally {

/// The settings that can change while a device is in use, worked out for that device.
struct Tuning {
  Bytes threshold = 0;
  ReleasePolicy policy = ReleasePolicy::kStrict;
  Bytes limit = kUnlimited;
  Bytes cache_limit = kUnlimited;
  Moves moves = Moves::kOn;
  bool trim = false;
};

class DeviceCache {
 public:
  /// `on_release` is called after each release, with no lock held.
  DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
              ReleaseListener on_release);
  DeviceCache(const DeviceCache&) = delete;
  DeviceCache& operator=(const DeviceCache&) = delete;
  /// Returns all idle memory. Blocks that are still live stay mapped, as work may be using them.
  ~DeviceCache();

  Device device() const { return store_.device; }
  Backend& backend() const { return store_.backend; }
  Bytes capacity() const { return store_.capacity; }
  ModeChoice mode();
  /// For the requests to come; live blocks stay as they are. `spare_id` is an unused pool id.
  void set_mode(ModeChoice mode, PoolId spare_id);
  /// What the trial of pages found, if the device has ever been set to use them.
  std::optional<Paging> paging();
  bool forked() const { return forked_; }
  bool has_pages() const { return has_pages_; }
  void tune(const Tuning& tuning);

  void add_observer(Observer& observer);
  void remove_observer(Observer& observer) noexcept;

  /// The size is not 0, and the alignment is 0 or a power of two. See hit.h for the free.
  Address allocate(const Request& request);
  void reserve(Bytes size, Stream handle);

  /// Whether `address` is anywhere in this device's memory.
  bool covers(Address address);
  /// Finds the live block that holds `address`.
  std::optional<Placement> locate(Address address);
  std::vector<SegmentView> layout(std::optional<PoolId> pool,
                                  const std::function<void()>& meanwhile);
  std::vector<Holder> holders();
  /// The largest request that idle memory alone could serve.
  Bytes largest_idle();

  /// `stream_device` gives meaning to special handles. False if no live block starts at `address`.
  bool record_stream(Address address, int stream_device, Stream handle, Lifetime lifetime);

  /// `capture_elsewhere` puts it off, as a capture on this device does.
  void release(bool capture_elsewhere);
  void return_pools();
  void open_to(int accessor);

  void create_pool(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name);
  void set_pool_option(PoolId id, PoolOption option, bool on);
  /// Gives the references that are left.
  int reference_pool(PoolId id, int change);

  void begin_capture(Stream stream);
  void end_capture(Stream stream);
  void expect_capture(std::optional<Stream> stream, Lifetime lifetime);
  void end_expected_captures();
  bool capturing();

  Exports& exports();
  Imports& imports();
  /// Takes one user from an import, and closes it if that was the last.
  void drop_import(const std::string& key);

  /// False if no live block starts at `address`, or there is no registration to end.
  bool begin_registration(Address address);
  bool end_registration(Address address);

  /// Throws std::logic_error if the structures and the ledger disagree. No miss may be under way.
  void validate();

  /// Called in a forked child, before it has a second thread.
  void after_fork();

 private:
  friend struct Hit;

  void review_hits();
  Range* live_block(Address address);
  Lane& lane_for(Timeline& stream, Band band, PoolId id);
  Pool& pool(PoolId id);
  void attend(Lock& lock, Timeline& caller);
  void tell_of_release(Lock& lock, Bytes returned_before);
  void refuse_if_forked() const;
  Range* claim(Lock& lock, const Miss& miss, const Request& request);
  Address hand_out(Range* block, Lane& lane, Bytes requested, Tag tag);
  /// Whether the block can go straight back to its lane, with no word to the driver.
  bool is_plain_free(const Range& block, Stream stream) const;
  void take_back(Range*& entry);
  // These two take over the lock from a Hit, and give true for it to pass on.
  bool deallocate_and_unlock(Range*& entry, Stream handle);
  bool attend_and_unlock(Timeline& caller);
  void register_span(Address from, Address to, int change);

  Mutex& mutex_;
  Lanes* default_lanes_ = nullptr;  // null while every call has to go the long way
  Store store_;
  LiveTable live_;
  Pager pager_{store_};
  Segments segments_{store_};
  PendingBlocks pending_{store_};
  Upkeep upkeep_{store_, pager_, segments_, pending_};
  ModeChoice mode_;
  Paging paging_;
  std::atomic<bool> has_pages_ = false;
  PoolId ordinary_pool_ = PoolId::kNone;  // see Pool::ordinary
  MissHandler misses_{store_, pager_, segments_, upkeep_};
  Exports exports_{store_.backend, store_.device, pager_.table(), store_.mapping_mutex};
  Imports imports_{store_.backend, store_.device};
  const ReleaseListener on_release_;
  std::multimap<Address, Address> registrations_;  // a block's start, to its end
  Bytes reported_up_to_ = 0;  // Journal::returned_in_all() at the latest report of a release
  bool forked_ = false;
};

inline Address DeviceCache::hand_out(Range* block, Lane& lane, Bytes requested, Tag tag) {
  block->state = Range::State::kLive;
  block->requested = requested;
  block->tag = tag;
  ++lane.stream->users;
  raise_to(lane.peak_live, lane.live += block->size);
  live_.insert(block);
  store_.journal.count_allocation(*block, lane.band);
  store_.trigger.note_allocation(store_.tally);
  return block->address;
}

inline bool DeviceCache::is_plain_free(const Range& block, Stream stream) const {
  const Timeline& own = *block.lane->stream;
  return own.fenced && (stream >= kNoStream || stream == own.handle) && block.uses == nullptr &&
         block.lane->pool == nullptr && !store_.clock.may_be_capturing();
}

inline void DeviceCache::take_back(Range*& entry) {
  const Range& block = *entry;
  live_.erase(entry);
  block.lane->live -= block.size;
  store_.journal.count_free(block, block.lane->band);
}

}  // namespace tally
