#include "allocator/device_cache.h"

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <utility>

#include "accounting/text.h"
#include "backends/host_memory.h"

namespace tally {
namespace {

using State = Range::State;

/// Keeps a stream from being forgotten while the lock is let go of.
auto hold(Timeline& stream) {
  ++stream.users;
  return absl::Cleanup([&stream] { --stream.users; });
}

void tell_of_destroyed_stream() {
  static std::atomic_flag told;
  if (told.test_and_set()) return;
  tell_user(
      "a block was freed on a stream that had been destroyed, which the driver does not allow. Its "
      "memory is held until the whole device has finished its work, at the latest in the next "
      "explicit release. Free a stream's blocks before destroying it");
}

}  // namespace

DeviceCache::DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
                         ReleaseListener on_release)
    : mutex_(account.mutex),
      store_{.backend = backend,
             .device = device,
             .tally = account.tally,
             .census = account.census,
             .unit = device == kHost ? Bytes{64} : Bytes{512},
             .capacity = device == kPinnedHost ? host_memory().total
                                               : backend.describe(device.index).memory,
             .clock{backend, device == kPinnedHost ? std::nullopt : std::optional(device.index),
                    durable_streams},
             .journal{device, account}},
      on_release_(std::move(on_release)) {
  review_hits();
}

DeviceCache::~DeviceCache() {
  attempt([this] {
    Lock lock(mutex_);
    for (auto& [id, it] : store_.pools) it.references = 0;
    if (!forked_ && !store_.clock.capture_found()) upkeep_.flush(lock);
  });
}

void DeviceCache::tune(const Tuning& tuning) {
  Lock lock(mutex_);
  store_.trigger.configure(tuning.threshold, tuning.policy);
  store_.limit = tuning.limit;
  store_.cache_limit.configure(tuning.cache_limit);
  store_.moves = tuning.moves;
  store_.trim = tuning.trim;
  upkeep_.attend_soon();
  if (forked_ || store_.tally.reserved <= store_.limit) return;
  attempt([&] { upkeep_.shrink(lock, store_.limit); });
}

ModeChoice DeviceCache::mode() {
  const Lock lock(mutex_);
  return mode_;
}

std::optional<Paging> DeviceCache::paging() {
  const Lock lock(mutex_);
  return has_pages_ ? std::optional(paging_) : std::nullopt;
}

// The lanes of a device that has had pages hold free parts of them. So while it is switched to
// segments, ordinary requests go to a pool of their own, whose memory returns afterwards.
void DeviceCache::set_mode(ModeChoice mode, PoolId spare_id) {
  Lock lock(mutex_);
  if (mode.pages() && !has_pages_) {
    const Lock mapping = store_.lock_mapping(lock);
    paging_ = mode.paging;
    pager_.configure(paging_);
    misses_.use_pages();
    has_pages_ = true;
  }
  if (mode.pages() && ordinary_pool_ != PoolId::kNone) {
    pool(std::exchange(ordinary_pool_, PoolId::kNone)).references = 0;
    upkeep_.retire_pools(lock);
  } else if (!mode.pages() && has_pages_ && ordinary_pool_ == PoolId::kNone) {
    store_.pools[spare_id] = {.id = spare_id, .lends = true, .ordinary = true};
    ordinary_pool_ = spare_id;
  }
  mode_ = std::move(mode);
  review_hits();
}

void DeviceCache::add_observer(Observer& observer) {
  const Lock lock(mutex_);
  store_.journal.add_observer(observer);
  review_hits();
}

void DeviceCache::remove_observer(Observer& observer) noexcept {
  const Lock lock(mutex_);
  store_.journal.remove_observer(observer);
  review_hits();
}

void DeviceCache::review_hits() {
  Timeline& home = store_.clock.home();
  const bool plain = home.fenced && !store_.journal.observed() && ordinary_pool_ == PoolId::kNone;
  default_lanes_ = plain ? &home.lanes : nullptr;
}

Address DeviceCache::allocate(const Request& request) {
  Lock lock(mutex_);
  refuse_if_forked();
  if (request.size > kLargestBlock || request.alignment > kLargestBlock) {
    misses_.out_of_memory(lock, std::max(request.size, request.alignment), false);
  }
  const Bytes size = round_up(request.size, store_.unit);
  const Bytes alignment = std::max(request.alignment, store_.unit);
  if (request.address % alignment != 0) {
    throw Error(Errc::kInvalidArgument,
                concat("the address ", hex(request.address), " is no multiple of ", alignment));
  }
  const bool names_stream = request.stream != kNoStream;
  Timeline& stream = store_.clock.present(
      store_.ordinal(), names_stream ? request.stream : Stream::kDefault, true, request.lifetime);
  const auto held = hold(stream);
  if (stream.capturing && stream.kind != StreamKind::kDefault && request.pool == PoolId::kNone) {
    throw Error(Errc::kCapturing,
                "the stream is being captured into a graph, so its memory must come from a private "
                "pool; allocate before the capture begins, or name a pool");
  }
  if (stream.blocks_in_debt > 0 && stream.debt == kNoEpoch) pending_.return_to_own(stream);
  if (upkeep_.due()) attend(lock, stream);

  // The host writes to pinned memory outside any stream, so there even the block's own stream is
  // one that has to pass the free first.
  const bool pinned = store_.device == kPinnedHost;
  const Range* const site = request.address != 0 ? store_.heap.range_at(request.address) : nullptr;
  Lane& lane = lane_for(pinned ? store_.clock.home() : stream,
                        site != nullptr ? site->region->band : band_of(size), request.pool);
  live_.make_room();
  absl::Cleanup unused = [this] { live_.cancel(); };
  Range* const block = claim(lock, {lane, size, alignment}, request);
  if (pinned && names_stream) {
    absl::Cleanup back = [&] { store_.heap.give(block, *block->lane, block->epoch); };
    pending_.add_use(*block, stream);
    std::move(back).Cancel();
  }
  std::move(unused).Cancel();
  const Pool* const owner = block->lane->pool;
  if (owner != nullptr && owner->unsplit && block->after != nullptr &&
      block->after->state == State::kFree) {
    store_.heap.unlist(block->after);
    store_.heap.join(block, block->after);
  }
  block->capture = stream.capturing ? stream.captures : 0;
  hand_out(block, *block->lane, request.size, request.tag);
  store_.journal.note(Journal::Kind::kAllocate, *block);
  return block->address;
}

void DeviceCache::reserve(Bytes size, Stream handle) {
  Lock lock(mutex_);
  refuse_if_forked();
  if (size > kLargestBlock) misses_.out_of_memory(lock, size, false);
  Timeline& caller = store_.clock.present(store_.ordinal(), handle, true);
  const auto held = hold(caller);
  if (caller.capturing && caller.kind != StreamKind::kDefault) {
    throw Error(Errc::kCapturing,
                "the stream is being captured into a graph; reserve before the capture begins");
  }
  Timeline& owner = store_.device == kPinnedHost ? store_.clock.home() : caller;
  const Bytes rounded = round_up(size, store_.unit);
  const Miss miss{lane_for(owner, band_of(rounded), PoolId::kNone), rounded, store_.unit};
  Range* const range = claim(lock, miss, {size});
  store_.heap.give(range, *range->lane, range->epoch);
  upkeep_.keep_reserve(rounded);
}

Range* DeviceCache::claim(Lock& lock, const Miss& miss, const Request& request) {
  if (request.address == 0) {
    Range* range = miss.lane.pool != nullptr ? miss.lane.search(miss.size, miss.alignment)
                                             : miss.lane.index.find(miss.size);
    if (range != nullptr && !range->fits(miss.size, miss.alignment)) {
      range = miss.lane.index.find(miss.size + miss.alignment - store_.unit);
    }
    if (range != nullptr) return store_.heap.carve(range, miss.size, miss.alignment);
  }
  int unpooled = 0;
  int& regions = miss.lane.pool != nullptr ? miss.lane.pool->regions : unpooled;
  ++regions;
  const absl::Cleanup bought = [&regions] { --regions; };
  if (request.address != 0) return misses_.serve_at(lock, miss, request.address, request.size);
  if (request.on_miss != nullptr) {
    const Unlocked telling(lock);
    request.on_miss();
  }
  return misses_.serve(lock, miss, request.size);
}

Lane& DeviceCache::lane_for(Timeline& stream, Band band, PoolId id) {
  if (id == PoolId::kNone) id = ordinary_pool_;
  if (id == PoolId::kNone) return stream.lanes[band];
  Pool& owner = pool(id);
  const auto [entry, added] = owner.lanes.try_emplace(&stream, &stream, &owner);
  if (added) ++stream.users;
  return entry->second[band];
}

bool DeviceCache::deallocate_and_unlock(Range*& entry, Stream handle) {
  Lock lock(mutex_, std::adopt_lock);
  StreamClock& clock = store_.clock;
  Range* const block = entry;
  pending_.make_room();
  Timeline& own = *block->lane->stream;
  Timeline* caller = &own;
  if (store_.device == kPinnedHost && block->uses != nullptr) caller = block->uses->stream;
  bool own_may_be_gone = handle == kNoStream && own.kind == StreamKind::kCreated && !own.durable;
  if (!own_may_be_gone && !is_plain_free(*block, handle)) {
    // If the driver cannot say which GPU is current, the block's own streams are all that is known.
    int device = 0;
    if (handle < kNoStream && attempt([&] { device = store_.ordinal(); })) {
      caller = &clock.present(device, handle, false);
    } else {
      clock.refresh(*caller);
    }
    if (caller->dead) tell_of_destroyed_stream();
    // A caller that names the block's own handle may not know that it is now another stream's.
    own_may_be_gone = own.dead && caller->handle == own.handle;
  }
  const auto held = hold(*caller);
  const Pool* const owner = block->lane->pool;
  take_back(entry);
  store_.journal.note(Journal::Kind::kFree, *block);
  pending_.retire(block, *caller, own_may_be_gone);
  if (owner != nullptr && owner->references == 0) upkeep_.retire_pools(lock);
  if (upkeep_.due_after_free()) attend(lock, own_may_be_gone ? clock.home() : *caller);
  return true;
}

bool DeviceCache::attend_and_unlock(Timeline& caller) {
  Lock lock(mutex_, std::adopt_lock);
  attend(lock, caller);
  return true;
}

void DeviceCache::attend(Lock& lock, Timeline& caller) {
  if (forked_) {
    upkeep_.attend_soon();
    return;
  }
  const auto held = hold(caller);
  const Bytes returned = store_.journal.returned_in_all();
  if (upkeep_.attend(lock, caller)) tell_of_release(lock, returned);
}

void DeviceCache::tell_of_release(Lock& lock, Bytes returned_before) {
  // Two threads' releases can overlap, and no byte is to be reported twice.
  const Bytes from = std::max(returned_before, reported_up_to_);
  reported_up_to_ = store_.journal.returned_in_all();
  const Release release{store_.device, reported_up_to_ - from, store_.tally.reserved};
  const Unlocked telling(lock);
  attempt([&] { on_release_(release); });
}

bool DeviceCache::record_stream(Address address, int stream_device, Stream handle,
                                Lifetime lifetime) {
  const Lock lock(mutex_);
  Range* const block = live_.find(address);
  if (block == nullptr) return false;
  Timeline& stream = store_.clock.present(stream_device, handle, false, lifetime);
  if (&stream != block->lane->stream) pending_.add_use(*block, stream);
  store_.journal.note(Journal::Kind::kRecordStream, *block, handle);
  block->captured |=
      store_.device == kPinnedHost && block->lane->pool != nullptr && stream.capturing;
  return true;
}

void DeviceCache::release(bool capture_elsewhere) {
  Lock lock(mutex_);
  const Bytes returned = store_.journal.returned_in_all();
  if (forked_ || !upkeep_.release(lock, capture_elsewhere)) return;
  tell_of_release(lock, returned);
  lock.unlock();
  imports_.close_unused();
}

void DeviceCache::return_pools() {
  Lock lock(mutex_);
  if (!forked_) upkeep_.return_pools(lock);
}

void DeviceCache::open_to(int accessor) {
  imports_.open_to(accessor);
  const Lock mapping(store_.mapping_mutex);
  pager_.table().add_accessor(accessor);
}

Pool& DeviceCache::pool(PoolId id) {
  const auto found = store_.pools.find(id);
  if (found == store_.pools.end() || found->second.references == 0) {
    throw Error(Errc::kInvalidArgument,
                concat(to_string(store_.device), " has no pool ", static_cast<std::uint64_t>(id)));
  }
  return found->second;
}

void DeviceCache::create_pool(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name) {
  const Lock lock(mutex_);
  store_.journal.pool_created(name);
  store_.pools[id] = {.id = id, .name = name, .source = std::move(source)};
}

void DeviceCache::set_pool_option(PoolId id, PoolOption option, bool on) {
  const Lock lock(mutex_);
  (option == PoolOption::kLends ? pool(id).lends : pool(id).unsplit) = on;
}

int DeviceCache::reference_pool(PoolId id, int change) {
  Lock lock(mutex_);
  const int left = pool(id).references += change;
  if (left == 0) upkeep_.retire_pools(lock);
  return left;
}

void DeviceCache::begin_capture(Stream stream) {
  const Lock lock(mutex_);
  refuse_if_forked();
  store_.clock.announce_capture(store_.clock.present(store_.ordinal(), stream, true));
}

void DeviceCache::end_capture(Stream stream) {
  Lock lock(mutex_);
  Timeline& captured = store_.clock.present(store_.ordinal(), stream, false);
  if (captured.announced_captures == 0) {
    throw Error(Errc::kInvalidArgument, "no capture was announced on this stream");
  }
  store_.clock.withdraw_capture(captured);
  attend(lock, captured);
}

void DeviceCache::expect_capture(std::optional<Stream> stream, Lifetime lifetime) {
  const Lock lock(mutex_);
  refuse_if_forked();
  StreamClock& clock = store_.clock;
  clock.expect_capture(stream ? clock.present(store_.ordinal(), *stream, true, lifetime)
                              : clock.home());
}

void DeviceCache::end_expected_captures() {
  const Lock lock(mutex_);
  store_.clock.end_expectations();
  upkeep_.attend_soon();
}

bool DeviceCache::capturing() {
  const Lock lock(mutex_);
  return !forked_ && store_.clock.capture_found();
}

Exports& DeviceCache::exports() {
  refuse_if_forked();
  return exports_;
}

Imports& DeviceCache::imports() {
  refuse_if_forked();
  return imports_;
}

void DeviceCache::drop_import(const std::string& key) {
  if (forked_) return;
  imports_.remove_user(key);
  // What a failure leaves open is closed at the next release.
  attempt([&] {
    if (!capturing()) imports_.close_unused();
  });
}

bool DeviceCache::begin_registration(Address address) {
  const Lock mapping(store_.mapping_mutex);
  const Lock lock(mutex_);
  const Range* const block = live_.find(address);
  if (block == nullptr) return false;
  registrations_.emplace(address, block->end());
  register_span(address, block->end(), 1);
  return true;
}

bool DeviceCache::end_registration(Address address) {
  const Lock mapping(store_.mapping_mutex);
  const Lock lock(mutex_);
  const auto oldest = registrations_.lower_bound(address);
  if (oldest == registrations_.end() || oldest->first != address) return false;
  register_span(address, oldest->second, -1);
  registrations_.erase(oldest);
  return true;
}

void DeviceCache::register_span(Address from, Address to, int change) {
  Region& region = *store_.heap.range_at(from)->region;
  if (region.paged) {
    pager_.register_pages(from, to, change);
  } else {
    region.registrations += change;
  }
}

void DeviceCache::after_fork() {
  store_.promised = 0;
  segments_.forget_other_threads();
  forked_ = store_.device != kHost;
  upkeep_.attend_soon();
}

void DeviceCache::refuse_if_forked() const {
  if (!forked_) return;
  throw Error(
      Errc::kForked,
      concat(to_string(store_.device),
             " cannot be used after a fork from the process that opened it; start the child "
             "with spawn, or fork before the first allocation"));
}

}  // namespace tally
