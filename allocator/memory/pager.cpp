#include "allocator/memory/pager.h"

#include <algorithm>

#include "base/attempt.h"

namespace tally {
namespace {

using State = Range::State;

}  // namespace

Pager::Pager(Backend& backend, int device, DeviceMutex& mutex, Heap& heap, Journal& journal,
             Budget& budget, StreamTable& streams, Fences& fences)
    : backend_(backend),
      device_(device),
      mutex_(mutex),
      heap_(heap),
      journal_(journal),
      budget_(budget),
      streams_(streams),
      fences_(fences),
      table_(backend, device) {}

void Pager::enable(const Paging& paging) {
  enabled_ = true;
  granule_ = std::max(paging.granularity, 2 * kMiB);
  move_cost_ = paging.move_cost;
}

bool Pager::add_addresses(const Miss& miss) {
  // Twice the device's memory leaves room for the holes and old mappings that moves leave behind.
  const Band band = miss.free_list.band;
  const Bytes usual = band != kSmallBand ? std::min(2 * budget_.capacity(), 256 * kGiB) : kGiB;
  // The driver's own granularity may be finer than ours, and then both ends are trimmed.
  const Bytes least = round_up(miss.size, granule_) + std::max(miss.alignment, granule_);
  Heap::Detached region = heap_.make_region(
      {.band = band, .paged = true, .device = device_, .stream = miss.free_list.stream->handle()});
  {
    const DeviceUnlock calling(mutex_);
    Bytes& size = region->size;
    const auto reserve = [&]()
                             TALLY_REQUIRES(mapping_lock) { region->base = table_.reserve(size); };
    size = round_up(std::max(usual, 2 * least), granule_);
    while (!attempt(reserve)) {
      if (size == least) return false;
      size = std::max(least, round_up(size / 4, granule_));
    }
  }
  heap_.make_hole(heap_.add_region(std::move(region), granule_));
  return true;
}

PageRules Pager::rules_for(const Miss& miss) const {
  PageRules rules{.granule = granule_};
  if (!miss.memory_is_short && miss.free_list.band != kSmallBand) rules.slack = slack_.allowance();
  if (moves_ != Moves::kOff)
    rules.movable = moves_ == Moves::kCompleted ? fences_.safe() : kNoEpoch;
  return rules;
}

Range* Pager::fill(const Miss& miss, const Window& window) {
  const PagePlan plan = plan_pages(streams_, table_, miss, window, rules_for(miss));
  if (plan.created > budget_.room()) return nullptr;

  const std::vector<Claim> claims = claim(miss, window, plan);
  if (!plan.fills.empty()) {
    const Nanos start = backend_.now();
    try {
      const Budget::InFlight in_flight(budget_, plan.created);
      const DeviceUnlock mapping(mutex_);
      map_pages(plan);
    } catch (...) {
      roll_back(claims);
      throw;
    }
    count_held(start);
    slack_.note_miss(backend_.now(), move_cost_ * plan.moved_pages, plan.created, table_.held());
  }
  return commit(miss, window.start, plan, claims);
}

std::vector<Pager::Claim> Pager::claim(const Miss& miss, const Window& window,
                                       const PagePlan& plan) {
  std::vector<Claim> claims;
  for (Range* const range : window.ranges) {
    if (range->state == State::kHole) continue;
    // A page that two streams shared could be moved by neither, so it changes hands whole.
    const bool split_front = range->region->paged && window.start > range->address;
    const Address from = split_front ? table_.start_of(window.start) : range->address;
    const Address to = page_end(*range, std::min(range->end(), window.start + miss.size));
    claims.push_back({range, std::max(range->address, from), std::min(range->end(), to)});
  }
  for (const PagePlan::Fill& fill : plan.fills) {
    claims.push_back({fill.hole, fill.address, fill.address + fill.size, false, true});
    for (const PagePlan::Page& page : fill.pages) {
      if (page.donor == nullptr) continue;
      Claim& last = claims.back();
      if (last.donor && last.range == page.donor && last.to == page.from) {
        last.to += page.size;
      } else {
        claims.push_back({page.donor, page.from, page.from + page.size, true});
      }
    }
  }
  std::ranges::sort(claims, std::greater(), &Claim::from);
  heap_.reserve_cuts(claims.size());
  for (Claim& it : claims) it.range = heap_.cut(it.range, it.from, it.to);
  return claims;
}

void Pager::map_pages(const PagePlan& plan) {
  for (const PagePlan::Fill& fill : plan.fills) {
    Address at = fill.address;
    for (const PagePlan::Page& page : fill.pages) {
      if (page.donor != nullptr) {
        table_.map_again(at, page.from);
      } else {
        table_.map_new(at, page.size);
      }
      at += page.size;
    }
    table_.grant(fill.address, fill.size);
  }
}

Range* Pager::commit(const Miss& miss, Address start, const PagePlan& plan,
                     const std::vector<Claim>& claims) {
  Epoch epoch = 0;
  for (const Claim& it : claims) epoch = std::max(epoch, it.range->epoch);
  Bytes moved = 0;
  for (const Claim& it : claims) {
    if (!it.donor) continue;
    moved += it.to - it.from;
    budget_.remove_span(*it.range->region, it.from, it.to - it.from);
    it.range->free_list = nullptr;
    heap_.list(it.range, State::kStale);
  }
  if (moved > 0) journal_.count_move(plan.moved_pages, moved);
  Range* whole = nullptr;
  for (const Claim& it : claims) {
    if (it.hole) budget_.add_span(*it.range->region, it.from, it.to - it.from);
    if (!it.donor) whole = heap_.give(it.range, miss.free_list, epoch);
  }
  return heap_.cut(whole, start, start + miss.size);
}

void Pager::roll_back(const std::vector<Claim>& claims) {
  RangeList mapped;
  for (const Claim& it : claims) {
    if (it.hole) {
      mapped.push(it.range);
    } else {
      heap_.give(it.range, *it.range->free_list, it.range->epoch);
    }
  }
  unmap_claimed(mapped);
}

// The mappings in each range start at its first address, and may stop short of its end.
void Pager::unmap_claimed(const RangeList& ranges) {
  const Nanos start = backend_.now();
  for (Range* const range : ranges) {
    Address until = 0;
    {
      const DeviceUnlock unmapping(mutex_);
      until = table_.unmap_all(range->address, range->end());
    }
    if (until == range->address) {
      heap_.make_hole(range);
      continue;
    }
    if (until < range->end())
      attempt([&]() TALLY_REQUIRES(device_lock) { heap_.make_hole(heap_.split(range, until)); });
    range->free_list = nullptr;
    heap_.list(range, State::kStale);
  }
  {
    const DeviceUnlock releasing(mutex_);
    table_.release_unmapped();
  }
  count_held(start);
}

void Pager::count_held(Nanos start) {
  const Bytes held = table_.held();
  if (held > counted_) budget_.count_growth(held - counted_, start);
  if (held < counted_) budget_.count_return(counted_ - held, start);
  counted_ = held;
}

Bytes Pager::drain(Bytes wanted, bool at_least) {
  if (wanted < (at_least ? 1 : granule_)) return 0;
  // A page may be idle although several streams each hold a part of it, so this goes by runs.
  struct Run {
    Range* last = nullptr;
    Address from = 0;
  };
  const auto is_free = [](const Range* range) { return range && range->state == State::kFree; };
  std::vector<Run> runs;
  streams_.for_each_free(0, [&](Range* last) {
    if (!last->region->paged || is_free(last->after)) return;
    const Range* first = last;
    while (is_free(first->before)) first = first->before;
    if (last->end() - first->address >= granule_) runs.push_back({last, first->address});
  });
  // What stays should be in few long runs, so the short ones go first, each from its end.
  std::ranges::sort(runs, {},
                    [](const Run& run) { return std::pair(run.last->end() - run.from, run.from); });
  Bytes drained = 0;
  for (const Run& run : runs) {
    Range* cursor = run.last;
    const Address to = cursor->end();
    for (Address end = to; end > run.from;) {
      const Address at = table_.start_of(end - 1);
      const PageTable::Page& page = table_.page_at(at);
      end = at;
      if (at < run.from || at + page.size > to) continue;
      if (at_least ? drained >= wanted : page.size > wanted - drained) break;
      drained += page.size;
      cursor = drain_page(cursor, at, at + page.size);
    }
  }
  if (drained > 0) slack_ = {};
  return drained;
}

Range* Pager::drain_page(Range* cursor, Address from, Address to) {
  heap_.reserve_cuts(2);
  while (cursor->address >= to) cursor = cursor->before;
  Range* page = heap_.cut(cursor, std::max(cursor->address, from), to);
  while (page->address > from) {
    Range* const front =
        heap_.cut(page->before, std::max(page->before->address, from), page->address);
    heap_.join(front, page);
    page = front;
  }
  if (Range* const after = page->after; after != nullptr && after->state == State::kDraining &&
                                        after->free_list == page->free_list &&
                                        after->epoch == page->epoch) {
    heap_.unlist(after);
    heap_.join(page, after);
  }
  heap_.list(page, State::kDraining);
  return page;
}

Bytes Pager::idle_bytes() const {
  Bytes idle = 0;
  streams_.for_each_free(granule_, [&](const Range* range) TALLY_REQUIRES(mapping_lock) {
    table_.for_each(range->address, range->end(), [&](Address at, const PageTable::Page& page) {
      if (at + page.size <= range->end()) idle += page.size;
      return true;
    });
  });
  return idle;
}

void Pager::take_back(const Miss& miss) {
  std::vector<Range*> ranges;
  for (Range* const range : heap_.draining()) {
    if (range->region->paged && miss.may_take(*range)) ranges.push_back(range);
  }
  std::ranges::sort(ranges, {}, [&](const Range* range) {
    return std::pair(range->region->band != miss.free_list.band, kUnlimited - range->size);
  });
  Bytes wanted = miss.size;
  for (Range* const range : ranges) {
    if (wanted == 0) break;
    const Address end = page_end(*range, range->address + std::min(wanted, range->size));
    Range* const taken = heap_.cut(range, range->address, end);
    wanted = excess(wanted, taken->size);
    heap_.give(taken, miss.free_list.stream->free_lists()[taken->region->band], taken->epoch);
  }
}

void Pager::unmap_safe() {
  const Epoch safe = fences_.safe();
  RangeList ranges;
  for (const RangeList& list : {heap_.stale(), heap_.draining()}) {
    for (Range* const range : list) {
      if (!range->region->paged || range->epoch > safe) continue;
      if (range->state == State::kDraining) {
        budget_.remove_span(*range->region, range->address, range->size);
      }
      heap_.unlist(range);
      ranges.push(range);
    }
  }
  if (!ranges.empty() || table_.has_unmapped()) unmap_claimed(ranges);
}

void Pager::drop_empty_regions() {
  std::vector<Range*> empty;
  for (auto& [base, region] : heap_.regions()) {
    if (region.first->state == State::kHole && region.first->after == nullptr) {
      empty.push_back(region.first);
    }
  }
  for (Range* const range : empty) {
    // The driver may hand the addresses out again at once, so the region goes first.
    heap_.unlist(range);
    Heap::Detached region = heap_.remove_region(range);
    const bool dropped = attempt([&]() TALLY_REQUIRES(device_lock, mapping_lock) {
      const DeviceUnlock calling(mutex_);
      table_.unreserve(region->base, region->size);
    });
    if (!dropped) heap_.make_hole(heap_.add_region(std::move(region), granule_));
  }
}

Address Pager::page_end(const Range& range, Address address) const {
  if (!range.region->paged) return range.region->base + range.region->size;
  const Address start = table_.start_of(address - 1);
  return start + table_.page_at(start).size;
}

}  // namespace tally
