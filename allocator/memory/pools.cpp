#include "allocator/memory/pools.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace tally {

namespace {

/// The first half of the name of each pool from for_graph(). PyTorch's names are small numbers.
constexpr std::uint64_t kLibraryPools = UINT64_MAX - 1;

}  // namespace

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

Pool& Pools::for_graph(const Graph& graph, const StreamState& stream) {
  auto found = std::ranges::find_if(
      graph_pools_, [&](const Pool* it) { return it->graph->capture == graph.capture; });
  if (found != graph_pools_.end()) return **found;
  found = std::ranges::find_if(graph_pools_, [&](const Pool* it) {
    return it->graph_stream == &stream && !it->graph->alive();
  });
  Graph own = graph;
  if (found == graph_pools_.end()) {
    graph_pools_.reserve(graph_pools_.size() + 1);
    const PoolId id = unused_id();
    create(id, nullptr, {kLibraryPools, static_cast<std::uint64_t>(id)});
    found = graph_pools_.insert(graph_pools_.end(), &at(id));
  }
  Pool& pool = **found;
  pool.outlasts_launches = !graph.immortal;
  pool.graph = std::move(own);
  pool.graph_stream = &stream;
  return pool;
}

void Pools::release_graph_pools(bool immortal_too) {
  std::erase_if(graph_pools_, [&](const Pool* it) {
    if (it->graph->alive() && !(immortal_too && it->graph->immortal)) return false;
    add_references(it->id, -1);
    return true;
  });
}

void Pools::drop_all_references() {
  graph_pools_.clear();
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

void Pools::begin_ordinary_pool() {
  const PoolId id = unused_id();
  referenced_[id] = {.id = id, .lends = true, .ordinary = true};
  ordinary_ = id;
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
  if (const Pool* const pool = miss.free_list.pool) {
    if (!pool->graph || device_ == kPinnedHost) return nullptr;
    const FreeList& own = miss.free_list;
    return free_list_for(*own.stream, own.band, PoolId::kNone, own.region)
        .search(miss.size, miss.alignment);
  }
  for (auto& [id, pool] : referenced_) {
    const auto own = pool.free_lists.find({miss.free_list.stream, miss.free_list.region});
    if (!pool.lends || own == pool.free_lists.end()) continue;
    const FreeIndex& index = own->second[miss.free_list.band].index;
    if (Range* const range = index.search(miss.size, miss.alignment)) return range;
  }
  return nullptr;
}

}  // namespace tally
