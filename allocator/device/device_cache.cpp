#include "allocator/device/device_cache.h"

#include <utility>

#include "base/attempt.h"
#include "base/host_memory.h"
#include "base/text.h"

namespace tally {

DeviceCache::DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
                         CacheOwner owner)
    : mutex_(account.mutex),
      backend_(backend),
      device_(device),
      capacity_(device == kPinnedHost ? host_memory().total
                                      : backend.describe(device.index).memory),
      journal_(device, account),
      streams_(backend, device == kPinnedHost ? std::nullopt : std::optional(device.index),
               durable_streams),
      owner_(std::move(owner)),
      budget_(backend, journal_, capacity_,
              [this](Bytes size, Nanos now)
                  TALLY_REQUIRES(device_lock) { releases_.note_growth(size, now); }) {}

DeviceCache::~DeviceCache() {
  attempt([this] {
    {
      const DeviceLock lock(mutex_);
      pools_.drop_all_references();
    }
    if (may_have_paused()) prune_paused();
    const DeviceLock lock(mutex_);
    if (!forked_ && !captures_.under_way(Gate::Look::kEverywhere)) reclaimer_.flush();
  });
}

ModeChoice DeviceCache::mode() {
  const DeviceLock lock(mutex_);
  return mode_;
}

void DeviceCache::learn_paging(const Paging& paging) {
  if (has_pages_) return;
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  paging_ = paging;
  pager_.set_paging(paging_);
  has_pages_ = true;
}

void DeviceCache::allow_regions(const Paging& paging) {
  const DeviceLock lock(mutex_);
  learn_paging(paging);
  allows_regions_ = true;
}

void DeviceCache::set_mode(ModeChoice mode) {
  const DeviceLock lock(mutex_);
  if (mode.streams != nullptr) streams_.set_directory(mode.streams);
  if (mode.pages()) {
    learn_paging(mode.paging);
    pager_.enable();
  }
  Pool* ended = nullptr;
  if (mode.pages() && pools_.has_ordinary_pool()) {
    ended = &pools_.end_ordinary_pool();
  } else if (!mode.pages() && pager_.enabled() && !pools_.has_ordinary_pool()) {
    pools_.begin_ordinary_pool();
  }
  mode_ = std::move(mode);
  const bool hits = device_ != kPinnedHost && !pools_.has_ordinary_pool();
  hit_lists_ = hits ? &streams_.default_stream().free_lists() : nullptr;
  if (ended != nullptr) reclaimer_.retire(*ended);
}

std::optional<Paging> DeviceCache::paging() {
  const DeviceLock lock(mutex_);
  return has_pages_ ? std::optional(paging_) : std::nullopt;
}

void DeviceCache::tune(const Tuning& tuning) {
  const DeviceLock lock(mutex_);
  releases_.configure(tuning.threshold, tuning.policy, tuning.cache_limit);
  if (tuning.limit != budget_.limit()) journal_.note_limit(std::min(tuning.limit, capacity_));
  budget_.set_limit(tuning.limit);
  pager_.set_moves(tuning.moves);
  misses_.set_trim(tuning.trim);
  pending_.set_reuse_in_graphs(tuning.reuse_in_graphs);
  timer_.on = tuning.timer;
  if (forked_) return;
  overflow_.configure(tuning.overflow, tuning.quiet);
  releases_.shrink_to(tuning.limit, tuning.limit_cause);
}

StreamState& DeviceCache::resolve(Stream handle, Naming naming, Lifetime lifetime) {
  return streams_.resolve(ordinal_of(backend_, device_), handle, naming, lifetime);
}

void DeviceCache::meet_stream(Stream handle) {
  const DeviceLock lock(mutex_);
  streams_.meet(handle);
}

void DeviceCache::create_pool(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name) {
  const DeviceLock lock(mutex_);
  pools_.create(id, std::move(source), name);
}

void DeviceCache::set_pool_option(PoolId id, PoolOption option, bool on) {
  const DeviceLock lock(mutex_);
  Pool& pool = pools_.at(id);
  switch (option) {
    case PoolOption::kLends:
      pool.lends = on;
      break;
    case PoolOption::kUnsplit:
      pool.unsplit = on;
      break;
    case PoolOption::kShrinks:
      pool.shrinks = on;
      break;
    case PoolOption::kSegments:
      pool.segments = on;
      break;
    case PoolOption::kOutlastsLaunches:
      pool.outlasts_launches = on;
      break;
  }
}

void DeviceCache::add_pool_references(PoolId id, int change) {
  const DeviceLock lock(mutex_);
  Pool& pool = pools_.add_references(id, change);
  if (pool.references == 0 && !forked_) reclaimer_.retire(pool);
}

void DeviceCache::announce(StreamState& stream, GraphLife life, std::optional<PoolName> name) {
  reclaimer_.review_graphs();
  streams_.close_epoch();
  graph_memory_.note_announcement(streams_.epoch());
  captures_.announce(stream, std::move(life), name);
}

void DeviceCache::begin_capture(Stream stream, GraphLife life) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  announce(resolve(stream, Naming::kOwn), std::move(life), {});
}

void DeviceCache::end_capture(Stream stream) {
  const DeviceLock lock(mutex_);
  StreamState& captured = resolve(stream, Naming::kOther);
  captures_.withdraw(captured);
  attempt([this]() TALLY_REQUIRES(device_lock) { reclaimer_.review_graphs(); });
  run_maintenance(captured, true);
}

void DeviceCache::expect_capture(std::optional<Stream> stream, Lifetime lifetime, PoolName name,
                                 GraphLife life) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  announce(stream ? resolve(*stream, Naming::kOwn, lifetime) : streams_.default_stream(),
           std::move(life), name);
}

void DeviceCache::end_expected_capture(PoolName name) {
  const DeviceLock lock(mutex_);
  captures_.withdraw(name);
  attempt([this]() TALLY_REQUIRES(device_lock) { reclaimer_.review_graphs(); });
  schedule_.run_at_next_call();
}

bool DeviceCache::capturing() {
  const DeviceLock lock(mutex_);
  return !forked_ && captures_.under_way(Gate::Look::kEverywhere);
}

void DeviceCache::count_streams_of(int peer) {
  const DeviceLock lock(mutex_);
  streams_.add_peer(peer);
}

void DeviceCache::open_to(int accessor) {
  imports_.open_to(accessor);
  const MappingLock mapping(mapping_mutex_.lock());
  pager_.table().add_accessor(accessor);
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
  attempt([&] { imports_.close_unused(); });
}

void DeviceCache::note_step(std::uint64_t number) {
  const DeviceLock lock(mutex_);
  journal_.note_step(number);
}

void DeviceCache::add_observer(Observer& observer) {
  const DeviceLock lock(mutex_);
  journal_.add_observer(observer);
}

void DeviceCache::remove_observer(Observer& observer) noexcept {
  const DeviceLock lock(mutex_);
  journal_.remove_observer(observer);
}

void DeviceCache::after_fork() {
  const DeviceLock lock(mutex_);
  budget_.after_fork();
  segments_.after_fork();
  forked_ = device_ != kHost;
  timer_.awake = turn_taken_ = false;
  // The parent will write to its idle pages again, and the child would then keep a copy of each.
  if (!forked_)
    attempt([this]() TALLY_REQUIRES(device_lock) {
      reclaimer_.return_all({}, Wait::kNever, Cause::kUnasked);
    });
  schedule_.run_at_next_call();
}

void DeviceCache::refuse_if_forked() const {
  if (!forked_) return;
  throw Error(
      Errc::kForked,
      concat(to_string(device_),
             " cannot be used after a fork from the process that opened it; start the child "
             "with spawn, or fork before the first allocation"));
}

}  // namespace tally
