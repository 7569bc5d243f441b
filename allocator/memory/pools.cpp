#include "allocator/memory/pools.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace tally {

void Pools::create(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name) {
  journal_.add_pool(id, name);
  pools_[id] = {.id = id, .name = name, .source = std::move(source)};
}

Pool& Pools::at(PoolId id) {
  const auto found = pools_.find(id);
  if (found == pools_.end() || found->second.references == 0) {
    throw Error(Errc::kInvalidArgument,
                concat(to_string(device_), " has no pool ", static_cast<std::uint64_t>(id)));
  }
  return found->second;
}

int Pools::add_references(PoolId id, int change) {
  const int left = at(id).references += change;
  if (left == 0) journal_.note_pool_released(id);
  return left;
}

void Pools::drop_all_references() {
  for (auto& [id, pool] : pools_) pool.references = 0;
}

bool Pools::any_unreferenced() const {
  return std::ranges::any_of(pools_, [](const auto& it) { return it.second.references == 0; });
}

void Pools::drop_finished() {
  std::map<PoolId, Pool> finished;
  for (auto next = pools_.begin(); next != pools_.end();) {
    const auto entry = next++;
    const Pool& pool = entry->second;
    if (pool.references > 0 || pool.regions > 0) continue;
    for (const auto& [stream, free_lists] : pool.free_lists) stream->release();
    finished.insert(pools_.extract(entry));
    if (std::ranges::none_of(pools_, [&](const auto& it) { return it.second.name == pool.name; })) {
      journal_.remove_pool_name(pool.name);
    }
  }
  if (finished.empty()) return;
  const DeviceUnlock destroying(mutex_);
  finished.clear();
}

void Pools::begin_ordinary_pool(PoolId unused_id) {
  pools_[unused_id] = {.id = unused_id, .lends = true, .ordinary = true};
  ordinary_ = unused_id;
}

void Pools::end_ordinary_pool() {
  at(std::exchange(ordinary_, PoolId::kNone)).references = 0;
}

FreeList& Pools::free_list_for(StreamState& stream, Band band, PoolId id) {
  if (id == PoolId::kNone) id = ordinary_;
  if (id == PoolId::kNone) return stream.free_lists()[band];
  Pool& pool = at(id);
  const auto [entry, added] = pool.free_lists.try_emplace(&stream, &stream, &pool);
  if (added) stream.retain();
  return entry->second[band];
}

Range* Pools::find_to_borrow(const Miss& miss) {
  if (miss.free_list.pool != nullptr) return nullptr;
  for (auto& [id, pool] : pools_) {
    const auto own = pool.free_lists.find(miss.free_list.stream);
    if (!pool.lends || own == pool.free_lists.end()) continue;
    const FreeIndex& index = own->second[miss.free_list.band].index;
    if (Range* const range = index.search(miss.size, miss.alignment)) return range;
  }
  return nullptr;
}

}  // namespace tally
