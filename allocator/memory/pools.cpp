#include "allocator/memory/pools.h"

#include <utility>

#include "base/text.h"

namespace tally {

void Pools::create(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name) {
  int& namesakes = pools_by_name_[name];
  journal_.add_pool(id, name);
  referenced_[id] = {.id = id, .name = name, .source = std::move(source)};
  ++namesakes;
}

Pool& Pools::at(PoolId id) {
  const auto found = referenced_.find(id);
  if (found == referenced_.end()) {
    throw Error(Errc::kInvalidArgument,
                concat(to_string(device_), " has no pool ", static_cast<std::uint64_t>(id)));
  }
  return found->second;
}

Pool& Pools::add_references(PoolId id, int change) {
  Pool& pool = at(id);
  pool.references += change;
  if (pool.references == 0) {
    journal_.note_pool_released(id);
    release(pool);
  }
  return pool;
}

void Pools::release(Pool& pool) {
  pool.references = 0;
  (pool.extents > 0 ? released_ : finished_).insert(referenced_.extract(pool.id));
}

void Pools::drop_all_references() {
  while (!referenced_.empty()) release(referenced_.begin()->second);
}

void Pools::add_extent(Pool* pool) {
  if (pool != nullptr) ++pool->extents;
}

void Pools::remove_extent(Pool* pool) {
  if (pool != nullptr && --pool->extents == 0 && pool->references == 0) {
    finished_.insert(released_.extract(pool->id));
  }
}

void Pools::drop_finished() {
  if (finished_.empty()) return;
  std::map<PoolId, Pool> finished = std::exchange(finished_, {});
  for (const auto& [id, pool] : finished) {
    for (const auto& [key, free_lists] : pool.free_lists) key.first->release();
    if (pool.ordinary || --pools_by_name_.at(pool.name) > 0) continue;
    pools_by_name_.erase(pool.name);
    journal_.remove_pool_name(pool.name);
  }
  const DeviceUnlock destroying(mutex_);
  finished.clear();
}

void Pools::begin_ordinary_pool(PoolId unused_id) {
  referenced_[unused_id] = {.id = unused_id, .lends = true, .ordinary = true};
  ordinary_ = unused_id;
}

Pool& Pools::end_ordinary_pool() {
  Pool& pool = at(std::exchange(ordinary_, PoolId::kNone));
  release(pool);
  return pool;
}

FreeList& Pools::free_list_for(StreamState& stream, Band band, PoolId id, Region region) {
  if (id == PoolId::kNone && region == nullptr) id = ordinary_;
  if (id == PoolId::kNone) return stream.free_lists(region)[band];
  Pool& pool = at(id);
  if (!pool.allows_pages()) region = nullptr;
  const auto [entry, added] =
      pool.free_lists.try_emplace({&stream, region}, &stream, &pool, region);
  if (added) stream.retain();
  return entry->second[band];
}

Range* Pools::find_to_borrow(const Miss& miss) {
  if (miss.free_list.pool != nullptr) return nullptr;
  for (auto& [id, pool] : referenced_) {
    const auto own = pool.free_lists.find({miss.free_list.stream, miss.free_list.region});
    if (!pool.lends || own == pool.free_lists.end()) continue;
    const FreeIndex& index = own->second[miss.free_list.band].index;
    if (Range* const range = index.search(miss.size, miss.alignment)) return range;
  }
  return nullptr;
}

}  // namespace tally
