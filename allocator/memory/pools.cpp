#include "allocator/memory/pools.h"

#include <algorithm>
#include <utility>

namespace tally {

namespace {

/// The first half of the name of each pool from for_graph(), whose id is the second half.
/// PyTorch's names are small numbers.
constexpr std::uint64_t kLibraryPools = UINT64_MAX - 1;

}  // namespace

Pool& Pools::create(std::shared_ptr<SegmentSource> source, PoolName name) {
  const PoolId id{++last_id_};
  if (name.first == kLibraryPools) name.second = static_cast<std::uint64_t>(id);
  int& namesakes = pools_by_name_[name];
  journal_.add_pool(id, name);
  Pool& pool = in_use[id] = {.id = id, .name = name, .source = std::move(source)};
  ++namesakes;
  return pool;
}

Pool& Pools::at(PoolId id) {
  const auto found = in_use.find(id);
  if (found == in_use.end()) {
    throw Error(Errc::kInvalidArgument, to_string(driver_.device), " has no pool ",
                static_cast<std::uint64_t>(id));
  }
  return found->second;
}

void Pools::release(Pool& pool) {
  journal_.note_pool_released(pool.id);
  end_use(pool);
}

void Pools::end_use(Pool& pool) {
  pool.released = true;
  (pool.extents > 0 ? released : finished_).insert(in_use.extract(pool.id));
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
    found = graph_pools_.insert(graph_pools_.end(), &create(nullptr, {kLibraryPools, 0}));
  }
  Pool& pool = **found;
  pool.options.outlasts_launches = !graph.immortal;
  pool.graph = std::move(own);
  pool.graph_stream = &stream;
  return pool;
}

void Pools::release_graph_pools(bool immortal_too) {
  std::erase_if(graph_pools_, [&](Pool* it) {
    if (it->graph->alive() && !(immortal_too && it->graph->immortal)) return false;
    release(*it);
    return true;
  });
}

void Pools::abandon_all() {
  graph_pools_.clear();
  while (!in_use.empty()) end_use(in_use.begin()->second);
}

void Pools::remove_extent(Pool* pool) {
  if (pool != nullptr && --pool->extents == 0 && pool->released) {
    finished_.insert(released.extract(pool->id));
  }
}

void Pools::drop_finished() {
  if (finished_.empty()) return;
  std::map<PoolId, Pool> finished = std::exchange(finished_, {});
  for (const auto& [id, pool] : finished) {
    for (const auto& [key, free_lists] : pool.free_lists) key.first->release();
    if (--pools_by_name_.at(pool.name) > 0) continue;
    pools_by_name_.erase(pool.name);
    journal_.remove_pool_name(pool.name);
  }
  driver_.transact([&] { finished.clear(); });
}

FreeList& Pools::free_list_for(StreamState& stream, Band band, PoolId id, Region region) {
  if (id == PoolId::kNone) return stream.free_lists(region)[band];
  Pool& pool = at(id);
  if (!pool.allows_pages()) region = nullptr;
  const auto [entry, added] =
      pool.free_lists.try_emplace({&stream, region}, &stream, &pool, region);
  if (added) stream.retain();
  return entry->second[band];
}

Range* Pools::find_to_borrow(const Miss& miss) {
  const FreeList& own = miss.free_list;
  const auto search = [&](const FreeLists& it) { return miss.find_in(it[own.band]); };
  // Only a pool can keep the host from writing to a block that a graph uses.
  if (own.pool != nullptr) {
    return own.pool->graph && !own.stream->is_host() ? search(own.stream->free_lists(own.region))
                                                     : nullptr;
  }
  for (auto& [id, pool] : in_use) {
    const auto lists = pool.free_lists.find({own.stream, own.region});
    if (!pool.options.lends || lists == pool.free_lists.end()) continue;
    if (Range* const range = search(lists->second)) return range;
  }
  return nullptr;
}

}  // namespace tally
