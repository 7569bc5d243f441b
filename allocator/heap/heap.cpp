#include "allocator/heap/heap.h"

#include <iterator>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

constexpr int kRangesPerLandmark = 16;
constexpr std::size_t kMostLandmarks = std::size_t{1} << 18;

}  // namespace

Heap::Detached Heap::make_extent(Extent extent) {
  nodes_.reserve(1);
  std::map<Address, Extent> one{{0, std::move(extent)}};
  one.begin()->second.first = nodes_.take();
  return {one.extract(one.begin()), nodes_};
}

Range* Heap::add_extent(Detached extent, Bytes unit) noexcept {
  extent.entry_.key() = extent->base;
  Extent& added = extents.insert(std::move(extent.entry_)).position->second;
  added.serial = extents_ever_++;
  const Address from = round_up(added.base, unit);
  *added.first = {
      .address = from, .size = round_down(added.base + added.size, unit) - from, .extent = &added};
  return added.first;
}

void Heap::remove_host_user(Extent& extent) noexcept {
  if (--extent.host_users > 0) return;
  Range* const pages = is_hole(extent.first) ? extent.first->after : extent.first;
  unlist(pages);
  while (pages->after != nullptr && !is_hole(pages->after)) {
    unlist(pages->after);
    join(pages, pages->after);
  }
  pages->free_list = nullptr;
  list(pages, RangeState::kStale);
}

Range* Heap::range_at(Address address) {
  const auto after = extents.upper_bound(address);
  if (after == extents.begin()) return nullptr;
  const Extent& extent = std::prev(after)->second;
  if (address - extent.base >= extent.size) return nullptr;
  Range* range = extent.first;
  if (landmarks_.size() > kMostLandmarks) landmarks_.clear();
  for (auto next = landmarks_.upper_bound(address); next != landmarks_.begin();) {
    const auto [at, landmark] = *std::prev(next);
    if (at < extent.base) break;
    if (landmark->extent == &extent && landmark->address == at) {
      range = landmark;
      break;
    }
    landmarks_.erase(std::prev(next));
  }
  for (int walked = 1; range != nullptr && range->end() <= address; ++walked) {
    if (walked % kRangesPerLandmark == 0) attempt([&] { landmarks_[range->address] = range; });
    range = range->after;
  }
  return range != nullptr && range->address <= address ? range : nullptr;
}

std::map<RangeState, Bytes> Heap::validate() const {
  std::map<RangeState, Bytes> bytes;
  std::set<const FreeList*> free_lists;
  std::set<const RangeList*> lists;
  for (const RangeList& list : lists_) lists.insert(&list);
  Bytes gap_bytes = 0;
  for (const auto& [base, extent] : extents) {
    if (extent.paged) lists.insert(extent.holes);
    require_invariant(extent.first->before == nullptr, "an extent starts with its first range");
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      bytes[range->state] += range->size;
      require_invariant(range->size > 0 && range->extent == &extent && range->address >= base &&
                            range->end() <= base + extent.size,
                        "a range lies inside its extent");
      if (range->state == RangeState::kFree) {
        require_invariant(range->free_list->band == extent.band &&
                              range->free_list->pool == extent.pool &&
                              range->free_list->region == extent.region && !extent.on_host,
                          "a free range is in a free list of its extent's band, pool and region");
        require_invariant(range->free_list->stocked == (extent.pool == nullptr),
                          "other streams can find a free list that has ranges");
        free_lists.insert(range->free_list);
      }
      if (range->state == RangeState::kFree && is_gap(*range)) gap_bytes += range->size;
      const Range* const after = range->after;
      if (after == nullptr) continue;
      require_invariant(after->before == range && after->address == range->end(),
                        "ranges tile their extent");
      require_invariant(
          after->state != range->state || after->free_list != range->free_list ||
              (range->state != RangeState::kFree && range->state != RangeState::kHole),
          "like neighbours are merged");
    }
  }

  std::map<RangeState, Bytes> listed{{RangeState::kLive, bytes[RangeState::kLive]},
                                     {RangeState::kClaimed, bytes[RangeState::kClaimed]}};
  const auto count = [&listed](const Range* range) { listed[range->state] += range->size; };
  for (const FreeList* free_list : free_lists) {
    require_invariant(free_list->index.valid(), "an index agrees with its ranges");
    free_list->index.for_each(0, count);
  }
  for (const RangeList* list : lists) {
    for (const Range* range : *list) count(range);
  }
  require_invariant(listed == bytes, "each range is in the list for its state");
  require_invariant(gap_bytes == journal.statistics().gap_bytes.all.current(),
                    "the statistics count the gaps");
  return bytes;
}

void require_invariant(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(concat("broken invariant: ", invariant));
}

}  // namespace tally
