#include "allocator/device/device_cache.h"

#include <bit>

#include "allocator/device/hit_path.h"
#include "allocator/memory/segments.h"
#include "allocator/streams/block_event.h"
#include "base/text.h"

namespace tally {

DeviceCache::DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
                         std::atomic<std::uint64_t>& last_pool, CacheOwner owner)
    : memory_(backend, device, account, last_pool,
              [this](Bytes size, Nanos now)
                  TALLY_REQUIRES(device_lock) { releases.note_growth(size, now); }),
      streams_(memory_.driver, memory_.heap, durable_streams),
      owner_(std::move(owner)) {
  StreamState& first = streams_.table.default_stream();
  if (!first.is_host()) hit_lists_ = &first.free_lists();
}

DeviceCache::~DeviceCache() {
  attempt([this] {
    {
      const DeviceLock lock(memory_.driver.mutex);
      memory_.pools.abandon_all();
    }
    pauses.forget_freed();
    const DeviceLock lock(memory_.driver.mutex);
    if (!driver().forked() && !streams_.captures.any_found()) reclaimer_.flush();
  });
}

Address DeviceCache::allocate(const Request& request) {
  const DeviceLock lock(memory_.driver.mutex);
  return allocate_slowly(request, nullptr);
}

Address DeviceCache::allocate_slowly(const Request& request, const FreeList* searched) {
  driver().refuse_if_forked();
  if (const Bytes most = std::max(request.size, request.alignment); most > kLargestBlock)
    throw_out_of_memory(memory_, tenancy_, most);
  const Bytes size = round_up(request.size, driver().unit);
  const Bytes alignment = std::max(request.alignment, driver().unit);
  if (request.address % alignment != 0) {
    throw Error(Errc::kInvalidArgument, "the address ", hex(request.address), " is no multiple of ",
                alignment);
  }

  const bool names_stream = request.stream != kNoStream;
  StreamState& stream = streams_.table.resolve(names_stream ? request.stream : Stream::kDefault,
                                               Naming::kOwn, request.lifetime);
  const auto keep_stream = stream.hold();
  std::optional<Graph> graph;
  if (stream.captured_itself() && request.pool == PoolId::kNone) {
    graph = driver().gate().graph_of(driver().backend, stream.name());
  }
  // The pool learns of a capture now, because the lock may be let go below. Another thread can then
  // assume that the capture has ended, if it was not announced and its stream cannot be asked.
  if (request.pool != PoolId::kNone) note_pool_call(&memory_.pools.at(request.pool), 0);

  // Both of these can add to the free list.
  if (streams_.pending.return_to_own(stream)) searched = nullptr;
  if (reclaimer_.schedule.count_call()) {
    releases.run_maintenance(stream);
    searched = nullptr;
  }
  // Only now, as another thread's release could have taken the pool while the lock was let go.
  Request served = request;
  if (graph) served.pool = memory_.pools.for_graph(*graph, stream).id;
  if (graph) note_pool_call(&memory_.pools.at(served.pool), 0);

  StreamState& owner = streams_.table.owner_for(stream);
  const Range* const site = request.address != 0 ? memory_.heap.range_at(request.address) : nullptr;
  const Band band = site != nullptr ? site->extent->band : band_of(size);
  const Region region = site != nullptr   ? site->extent->region
                        : allows_regions_ ? request.region
                                          : nullptr;
  Miss miss =
      miss_for(memory_.pools.free_list_for(owner, band, served.pool, region), size, alignment);
  miss.may_overflow = device().is_gpu();
  miss.tag = request.tag;
  miss.site = request.site;

  live_.make_room();
  absl::Cleanup cancel_room = [this]() TALLY_REQUIRES(device_lock) { live_.cancel(); };
  Range* const fit = request.address == 0 && &miss.free_list != searched ? find_fit(miss) : nullptr;
  Range* const block = claim(miss, request, fit);
  if (&owner != &stream && names_stream) {
    absl::Cleanup give_back = [&]() TALLY_REQUIRES(device_lock) {
      memory_.heap.give(block, *block->free_list, block->epoch);
    };
    streams_.pending.record_use(*block, stream);
    std::move(give_back).Cancel();
  }
  std::move(cancel_room).Cancel();

  Pool* const pool = block->free_list->pool;
  note_pool_call(pool, 1);
  if (pool != nullptr && pool->options.unsplit && !block->extent->paged &&
      block->after != nullptr && block->after->state == RangeState::kFree) {
    memory_.heap.unlist(block->after);
    memory_.heap.join(block, block->after);
  }
  block->capture = stream.capture_number();
  const Address address =
      hand_out(block, *block->free_list, served, block->place == Place::kDevice);
  if (fit == nullptr) memory_.journal.refresh_mirror();
  return address;
}

Miss DeviceCache::miss_for(FreeList& free_list, Bytes size, Bytes alignment) const {
  const bool segments_only = !memory_.mode.pages() && free_list.region == nullptr;
  return {free_list,     streams_.graphs,
          size,          alignment,
          segments_only, least_uncut(memory_, free_list, size + alignment - driver().unit)};
}

Range* DeviceCache::find_fit(const Miss& miss) const {
  if (miss.free_list.pool != nullptr) return miss.find_own();
  Range* range = miss.free_list.index.find(miss.size);
  if (range != nullptr && !range->fits(miss.size, miss.alignment)) {
    range = miss.free_list.index.find(miss.size + miss.alignment - driver().unit);
  }
  return range != nullptr && miss.shuns(*range) ? miss.find_own() : range;
}

Range* DeviceCache::claim(Miss miss, const Request& request, Range* fit) {
  if (fit != nullptr) return memory_.heap.carve(fit, miss.size, miss.alignment);
  const auto keep_pool = memory_.pools.hold(miss.free_list.pool);
  ++miss.free_list.misses;
  const absl::Cleanup end = [&miss] { --miss.free_list.misses; };
  if (request.address != 0) return misses_.serve_at(miss, request.address, request.size);
  if (request.on_miss != nullptr) memory_.driver.transact(request.on_miss);
  if (device().is_gpu()) memory_.driver.transact([this] { attempt(owner_.on_miss); });
  releases.prepare_for_miss();
  // Any of those may have changed the mode.
  miss.segments_only = !memory_.mode.pages() && miss.free_list.region == nullptr;
  return misses_.serve(miss, request.size);
}

void DeviceCache::note_pool_call(Pool* pool, int change_in_blocks) const {
  if (pool == nullptr) return;
  const Gate& gate = driver().gate();
  pool->note_call(gate.graphs_so_far(driver().place()), gate.has_signs(driver().place()));
  pool->live_blocks += change_in_blocks;
}

void DeviceCache::reserve(Bytes size, Stream handle) {
  const DeviceLock lock(memory_.driver.mutex);
  driver().refuse_if_forked();
  if (size > kLargestBlock) throw_out_of_memory(memory_, tenancy_, size);
  StreamState& caller = streams_.table.resolve(handle, Naming::kOwn);
  const auto keep_caller = caller.hold();
  if (caller.captured_itself()) {
    throw Error(Errc::kCapturing,
                "the stream is being captured into a graph; reserve before the capture begins");
  }
  const Bytes rounded = round_up(size, driver().unit);
  FreeList& free_list = streams_.table.owner_for(caller).free_lists()[band_of(rounded)];
  const Miss miss = miss_for(free_list, rounded, driver().unit);
  Range* const range = claim(miss, {size}, find_fit(miss));
  memory_.heap.give(range, *range->free_list, range->epoch);
  releases.keep_reserve(rounded);
}

void DeviceCache::deallocate_slowly(Range*& entry, Stream handle) {
  Range* const block = entry;
  streams_.pending.make_room();
  const bool needs_asking = !block->free_list->stream->fenced() || !is_plain_free(*block, handle);
  const Freer freer = streams_.table.find_freer(*block, handle, needs_asking);
  const auto keep_freer = freer.stream->hold();

  Pool* const pool = block->free_list->pool;
  note_pool_call(pool, -1);
  if (block->place == Place::kOverflowed) reclaimer_.schedule.note_new_leaving();
  end_life(entry, block->place == Place::kDevice);
  Journal& journal = memory_.journal;
  if (journal.wants_events(block->size)) journal.publish(block_event(Journal::Kind::kFree, *block));
  streams_.pending.free(block, freer);
  if (pool != nullptr && pool->released && !driver().forked()) reclaimer_.start_return(*pool);
  if (!maintenance_due_after_free()) return;
  releases.run_maintenance(freer.own_may_be_destroyed ? streams_.table.default_stream()
                                                      : *freer.stream);
}

bool DeviceCache::record_stream(Address address, Stream handle, std::optional<int> stream_device,
                                Lifetime lifetime) {
  const DeviceLock lock(memory_.driver.mutex);
  Range* const block = live_block_around(address);
  if (block == nullptr) return false;
  Backend& backend = driver().backend;
  if (stream_device) require_device(backend, {backend.type(), *stream_device});
  const std::optional<int> likely = stream_device ? stream_device : driver().index;
  std::uint64_t devices = likely ? std::uint64_t{1} << *likely : 0;
  if (!stream_device && (!likely || backend.stream_kind(handle) != StreamKind::kCreated)) {
    devices |= peers_ | std::uint64_t{1} << backend.current_device();
  }
  for (; devices != 0; devices &= devices - 1) {
    const int device = std::countr_zero(devices);
    streams_.pending.record_use(*block,
                                streams_.table.resolve(handle, Naming::kOther, lifetime, device));
  }
  if (memory_.journal.wants_events(block->size)) {
    MemoryEvent event = block_event(Journal::Kind::kRecordStream, *block);
    event.stream = static_cast<std::uintptr_t>(handle);
    memory_.journal.publish(event);
  }
  return true;
}

Range* DeviceCache::live_block_around(Address address) {
  Range* block = live_.entry(address);
  if (block == nullptr) block = memory_.heap.range_at(address);
  return block != nullptr && block->state == RangeState::kLive ? block : nullptr;
}

std::optional<Placement> DeviceCache::locate(Address address) {
  const DeviceLock lock(memory_.driver.mutex);
  const Range* const block = live_block_around(address);
  return block != nullptr ? std::optional(placement_of(device(), memory_.tally(), *block))
                          : std::nullopt;
}

[[gnu::flatten]] void DeviceCache::publish_allocation(const Range& block,
                                                      const Request& request) noexcept {
  MemoryEvent event = block_event(Journal::Kind::kAllocate, block);
  const Stream named = request.stream != kNoStream ? request.stream : Stream::kDefault;
  event.named = {static_cast<std::uintptr_t>(named), request.pool, block.free_list->region};
  memory_.journal.publish(event);
}

[[gnu::flatten]] void DeviceCache::publish_plain_free(const Range& block) noexcept {
  Journal& journal = memory_.journal;
  journal.publish(block_event(Journal::Kind::kFree, block));
  if (journal.has_observers()) journal.publish(block_event(Journal::Kind::kReusable, block));
}

void DeviceCache::learn_paging(const Paging& paging) {
  if (memory_.has_pages) return;
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  memory_.paging = paging;
  memory_.granule = std::max(paging.granularity, memory_.granule);
  memory_.has_pages = true;
}

void DeviceCache::set_mode(ModeChoice mode) {
  const DeviceLock lock(memory_.driver.mutex);
  if (mode.streams != nullptr) streams_.table.set_directory(mode.streams);
  if (mode.pages()) learn_paging(mode.paging);
  // A hit takes any free range, and the free lists of a device that has had pages hold some of
  // those.
  if (mode.pages() != memory_.mode.pages()) {
    hit_lists_ = mode.pages() ? &streams_.table.default_stream().free_lists() : nullptr;
  }
  memory_.mode = std::move(mode);
}

void DeviceCache::allow_regions(const Paging& paging) {
  const DeviceLock lock(memory_.driver.mutex);
  learn_paging(paging);
  allows_regions_ = true;
}

void DeviceCache::tune(const Tuning& tuning) {
  const DeviceLock lock(memory_.driver.mutex);
  const Tuning before = std::exchange(memory_.tuning, tuning);
  if (tuning.limit != before.limit) memory_.journal.note_limit(memory_.ceiling());
  memory_.policy.constants = tuning.paging;
  leaks_.set_on(tuning.finds_leaks, memory_.heap);
  streams_.pending.reuse_in_graphs = tuning.reuse_in_graphs;
  // The trial's kernel needs device memory, and there is none left when a block overflows.
  if (before.overflow == 0 && tuning.overflow > 0 && memory_.mode.pages() && device().is_gpu() &&
      !driver().forked()) {
    attempt([this]() TALLY_REQUIRES(device_lock) { pauses.host_pages.find_fault(); });
  }
  releases.follow_tuning();
}

void DeviceCache::add_peer(int peer, bool its_streams) {
  const std::uint64_t bit = std::uint64_t{1} << peer;
  if ((peers_ & bit) == 0) {
    imports.open_to(peer);
    const MappingLock mapping(memory_.driver.mapping.lock());
    memory_.table.add_accessor(peer);
    peers_ |= bit;
  }
  if (!its_streams || (peers_with_streams_ & bit) != 0) return;
  const DeviceLock lock(memory_.driver.mutex);
  streams_.table.add_peer(peer);
  peers_with_streams_ |= bit;
}

void DeviceCache::after_fork() {
  const DeviceLock lock(memory_.driver.mutex);
  memory_.driver.after_fork();
  releases.after_fork();
}

}  // namespace tally
