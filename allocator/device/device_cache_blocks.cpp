// How a DeviceCache allocates and frees the blocks that hit_path.h cannot.
#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <bit>
#include <utility>

#include "allocator/device/hit_path.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

void tell_of_free_on_destroyed_stream() {
  static std::atomic_flag told;
  if (told.test_and_set()) return;
  tell_user(
      "a block was freed on a stream that had been destroyed, which the driver does not allow. Its "
      "memory is held until the whole device has finished its work, at the latest in the next "
      "explicit release. Free a stream's blocks before destroying it");
}

}  // namespace

Address DeviceCache::allocate(const Request& request) {
  const DeviceLock lock(mutex_);
  return allocate_slowly(request, nullptr);
}

Address DeviceCache::allocate_slowly(const Request& request, const FreeList* searched) {
  refuse_if_forked();
  if (request.size > kLargestBlock || request.alignment > kLargestBlock) {
    misses_.out_of_memory(std::max(request.size, request.alignment));
  }
  const Bytes size = round_up(request.size, unit_);
  const Bytes alignment = std::max(request.alignment, unit_);
  if (request.address % alignment != 0) {
    throw Error(Errc::kInvalidArgument,
                concat("the address ", hex(request.address), " is no multiple of ", alignment));
  }
  const bool names_stream = request.stream != kNoStream;
  StreamState& stream =
      resolve(names_stream ? request.stream : Stream::kDefault, Naming::kOwn, request.lifetime);
  const StreamRef keep_stream(stream);
  std::optional<Graph> graph;
  if (stream.captured_itself() && request.pool == PoolId::kNone) {
    graph = backend_.gate()->graph_of(backend_, stream.name());
  }
  // The pool learns of a capture now, because the lock may be let go below. Another thread can then
  // assume that the capture has ended, if it was not announced and its stream cannot be asked.
  if (request.pool != PoolId::kNone) {
    note_pool_call(&pools_.at(request.pool), 0);
  }
  // Both of these can add to the free list.
  if (pending_.return_to_own(stream)) searched = nullptr;
  if (schedule_.count_call()) {
    run_maintenance(stream);
    searched = nullptr;
  }

  // Only now, as another thread's release could have taken the pool while the lock was let go.
  const PoolId pool_id = graph ? pools_.for_graph(*graph, stream).id : request.pool;
  if (graph) note_pool_call(&pools_.at(pool_id), 0);

  // The host writes to pinned memory outside any stream. So a pinned block belongs to the host, and
  // the stream that the request names is only one that uses it.
  const bool pinned = device_ == kPinnedHost;
  const Range* const site = request.address != 0 ? heap_.range_at(request.address) : nullptr;
  const Region region = site != nullptr ? site->extent->region : pinned ? nullptr : request.region;
  const Miss miss{
      pools_.free_list_for(pinned ? streams_.default_stream() : stream,
                           site != nullptr ? site->extent->band : band_of(size), pool_id, region),
      graph_memory_,
      size,
      alignment,
      device_.is_gpu(),
      request.tag,
      request.site};
  live_.make_room();
  absl::Cleanup cancel_room = [this]() TALLY_REQUIRES(device_lock) { live_.cancel(); };
  Range* const fit = request.address == 0 && &miss.free_list != searched ? find_fit(miss) : nullptr;
  Range* const block =
      fit != nullptr ? heap_.carve(fit, size, alignment) : claim_after_miss(miss, request);
  if (pinned && names_stream) {
    absl::Cleanup give_back = [&]() TALLY_REQUIRES(device_lock) {
      heap_.give(block, *block->free_list, block->epoch);
    };
    pending_.add_use(*block, stream);
    std::move(give_back).Cancel();
  }
  std::move(cancel_room).Cancel();

  Pool* const pool = block->free_list->pool;
  note_pool_call(pool, 1);
  if (pool != nullptr && pool->unsplit && !block->extent->paged && block->after != nullptr &&
      block->after->state == Range::State::kFree) {
    heap_.unlist(block->after);
    heap_.join(block, block->after);
  }
  block->capture = stream.capture_number();
  block->captured = pinned && pool != nullptr && pool->graph.has_value();
  Request served = request;
  served.pool = pool_id;
  const Address address =
      hand_out(block, *block->free_list, served, block->place == Place::kDevice);
  if (fit == nullptr) journal_.refresh_mirror();
  return address;
}

void DeviceCache::note_pool_call(Pool* pool, int change_in_blocks) {
  if (pool == nullptr) return;
  const Gate& gate = *backend_.gate();
  pool->note_call(gate.graphs_so_far(streams_.place()), gate.has_signs(streams_.place()));
  pool->live_blocks += change_in_blocks;
}

Range* DeviceCache::find_fit(const Miss& miss) const {
  const FreeList& free_list = miss.free_list;
  if (free_list.pool != nullptr) return free_list.search(miss.size, miss.alignment);
  Range* const range = free_list.index.find(miss.size);
  if (range == nullptr || range->fits(miss.size, miss.alignment)) return range;
  return free_list.index.find(miss.size + miss.alignment - unit_);
}

Range* DeviceCache::claim_after_miss(const Miss& miss, const Request& request) {
  const Pools::Hold hold(pools_, miss.free_list.pool);
  ++miss.free_list.misses;
  const absl::Cleanup end = [&miss] { --miss.free_list.misses; };
  if (request.address != 0) return misses_.serve_at(miss, request.address, request.size);
  if (device_.is_gpu() || request.on_miss != nullptr) {
    const DeviceUnlock calling(mutex_);
    if (request.on_miss != nullptr) request.on_miss();
    if (device_.is_gpu()) attempt(owner_.on_miss);
  }
  return misses_.serve(miss, request.size);
}

void DeviceCache::reserve(Bytes size, Stream handle) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  if (size > kLargestBlock) misses_.out_of_memory(size);
  StreamState& caller = resolve(handle, Naming::kOwn);
  const StreamRef keep_caller(caller);
  if (caller.captured_itself()) {
    throw Error(Errc::kCapturing,
                "the stream is being captured into a graph; reserve before the capture begins");
  }
  StreamState& owner = device_ == kPinnedHost ? streams_.default_stream() : caller;
  const Bytes rounded = round_up(size, unit_);
  const Miss miss{pools_.free_list_for(owner, band_of(rounded), PoolId::kNone), graph_memory_,
                  rounded, unit_};
  Range* const fit = find_fit(miss);
  Range* const range =
      fit != nullptr ? heap_.carve(fit, rounded, unit_) : claim_after_miss(miss, {size});
  heap_.give(range, *range->free_list, range->epoch);
  releases_.keep_reserve(rounded, budget_.limit());
}

void DeviceCache::deallocate_slowly(Range*& entry, Stream handle) {
  Range* const block = entry;
  pending_.make_room();
  StreamState& own = *block->free_list->stream;
  StreamState* caller = &own;
  if (device_ == kPinnedHost && block->uses != nullptr) caller = block->uses->stream;
  bool own_may_be_destroyed =
      handle == kNoStream && own.kind() == StreamKind::kCreated && !own.durable();
  if (!own_may_be_destroyed && !is_plain_free(*block, handle)) {
    // If the driver cannot say which GPU is current, the block's own streams are all that is known.
    int device = 0;
    if (handle < kNoStream && attempt([&] { device = ordinal_of(backend_, device_); })) {
      caller = &streams_.resolve(device, handle, Naming::kOther);
    } else {
      streams_.refresh(*caller, device_ != kPinnedHost);
    }
    if (caller->destroyed()) tell_of_free_on_destroyed_stream();
    // A caller that names the block's own handle may not know that it is now another stream's.
    own_may_be_destroyed = own.destroyed() && caller->handle() == own.handle();
  }
  const StreamRef keep_caller(*caller);
  Pool* const pool = block->free_list->pool;
  note_pool_call(pool, -1);
  if (block->place == Place::kOverflowed) schedule_.note_new_draining();
  end_life(entry, block->place == Place::kDevice);
  if (journal_.wants_events(block->size))
    journal_.publish(block_event(Journal::Kind::kFree, *block));
  pending_.free(block, *caller, own_may_be_destroyed);
  if (pool != nullptr && pool->references == 0 && !forked_) reclaimer_.retire(*pool);
  if (maintenance_due_after_free()) {
    run_maintenance(own_may_be_destroyed ? streams_.default_stream() : *caller);
  }
}

bool DeviceCache::record_stream(Address address, std::uint64_t stream_devices, Stream handle,
                                Lifetime lifetime) {
  const DeviceLock lock(mutex_);
  Range* const block = live_.find(address);
  if (block == nullptr) return false;
  for (; stream_devices != 0; stream_devices &= stream_devices - 1) {
    StreamState& stream =
        streams_.resolve(std::countr_zero(stream_devices), handle, Naming::kOther, lifetime);
    if (&stream != block->free_list->stream) pending_.add_use(*block, stream);
    block->captured |=
        device_ == kPinnedHost && block->free_list->pool != nullptr && stream.capturing();
  }
  if (journal_.wants_events(block->size)) {
    MemoryEvent event = block_event(Journal::Kind::kRecordStream, *block);
    event.stream = static_cast<std::uintptr_t>(handle);
    journal_.publish(event);
  }
  return true;
}

[[gnu::flatten]] void DeviceCache::publish_allocation(const Range& block,
                                                      const Request& request) noexcept {
  MemoryEvent event = block_event(Journal::Kind::kAllocate, block);
  const Stream named = request.stream != kNoStream ? request.stream : Stream::kDefault;
  event.named = {static_cast<std::uintptr_t>(named), request.pool, block.free_list->region};
  journal_.publish(event);
}

[[gnu::flatten]] void DeviceCache::publish_plain_free(const Range& block) noexcept {
  journal_.publish(block_event(Journal::Kind::kFree, block));
  if (journal_.has_observers()) journal_.publish(block_event(Journal::Kind::kReusable, block));
}

}  // namespace tally
