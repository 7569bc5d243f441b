#include "allocator/memory/pager.h"

#include <algorithm>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

void map(const PagePlan::Fill& fill, PageTable& table) TALLY_EXCLUDES(device_lock) {
  Address at = fill.address;
  for (const PagePlan::Page& page : fill.pages) {
    page.donor != nullptr ? table.map_again(at, page.from) : table.map_new(at, page.size);
    at += page.size;
  }
  table.grant(fill.address, fill.size);
}

}  // namespace

Bytes Pager::usual_reservation(const Miss& miss) const {
  const bool small = miss.free_list.band == kSmallBand;
  // Twice the device's memory leaves room for the holes and old mappings that moves leave behind.
  if (miss.free_list.pool == nullptr) {
    // There are not enough addresses to give that to hundreds of regions.
    if (miss.free_list.region != nullptr && memory_.heap.holes.size() > 32)
      return std::clamp(16 * miss.size, kGiB, 256 * kGiB);
    return small ? kGiB : std::min(2 * memory_.driver.capacity, 256 * kGiB);
  }
  // A pool may grow to any size, but there are not enough addresses to let thousands do so in
  // place.
  if (!small && memory_.heap.extents.size() < 64)
    return std::min(memory_.driver.capacity, 256 * kGiB);
  return std::max(64 * kMiB, std::min(16 * (miss.free_list.pool->reserved + miss.size),
                                      memory_.driver.capacity));
}

bool Pager::add_addresses(const Miss& miss) {
  const Bytes granule = memory_.granule;
  // The driver's own granularity may be finer than ours, and then both ends are lost.
  const Bytes least = round_up(miss.size, granule) + std::max(miss.alignment, granule);
  Extent extent{.size = round_up(std::max(usual_reservation(miss), 2 * least), granule),
                .band = miss.free_list.band,
                .holes = &holes_for(memory_.heap, miss),
                .stream = miss.free_list.stream->handle(),
                .pool = miss.free_list.pool,
                .region = miss.free_list.region};
  for (;; extent.size = std::max(least, round_up(extent.size / 4, granule))) {
    try {
      memory_.add_addresses(extent);
      return true;
    } catch (const Error& error) {
      note_tolerated_error(error);
      if (extent.size == least) return false;
    }
  }
}

Range* Pager::serve(const Search& search, Window best) {
  const FreeList& free_list = search.free_list;
  PagingPolicy& policy = memory_.policy;
  if (search.memory_is_short() || free_list.pool != nullptr || free_list.band == kSmallBand ||
      free_list.index.find(policy.nearly(search.size)) == nullptr) {
    return fill(search, best);
  }
  const PagingPolicy::Help help = policy.note_near_miss(
      search.size, best.missing, memory_.table.held(), memory_.driver.capacity);
  if (help.headroom > 0) {
    best = window_with_headroom(memory_.heap, search, help.headroom, memory_.granule)
               .value_or(std::move(best));
  }
  return fill(search, best, !help.new_pages || is_near_headroom(best.missing));
}

bool Pager::is_near_headroom(Bytes more) const {
  return memory_.headroom.lacking(memory_.tally().reserved + more, memory_.driver.backend.now()) >
         0;
}

Bytes Pager::page_size_for(const Search& search) const {
  if (search.free_list.band == kSmallBand) return memory_.granule;
  const bool shared = std::ranges::any_of(search.others, [&](const FreeList* other) {
    return other->stream != search.free_list.stream;
  });
  const Bytes size =
      memory_.policy.page_size(memory_.table.held() + search.size, memory_.ceiling(), shared);
  return std::max(memory_.granule, round_down(size, memory_.granule));
}

PagePlan Pager::plan_for(const Search& search, const Window& window, bool may_move) {
  const PageTable& table = memory_.table;
  const Moves moves = memory_.tuning.moves;
  PageRules rules{memory_.granule, page_size_for(search), memory_.policy.ends_small(search.size)};
  const bool thrifty = is_near_headroom(window.missing);
  if (!search.memory_is_short() && search.free_list.pool == nullptr && !thrifty) {
    rules.least_yield = memory_.policy.constants.least_yield;
    rules.least_page =
        round_down(memory_.policy.least_page(search.size, table.held()), rules.granule);
  }
  if (!may_move || moves == Moves::kOff || search.free_list.pool != nullptr) {
    return plan_pages(table, search, window, rules);
  }
  // Beside strangers an old mapping could never be removed. And a green context's default stream is
  // not the one that a caller's null handle names for us.
  const bool in_order = moves == Moves::kOn && !streams_.table.has_strangers() &&
                        !memory_.driver.backend.has_green_contexts(memory_.driver.device.index);
  rules.movable = in_order ? kNoEpoch : streams_.fences.known_safe();
  rules.movable_across_bands = streams_.table.size() == 1 ? kNoEpoch : search.shareable;
  PagePlan plan = plan_pages(table, search, window, rules);

  // A page that moves may be far larger than what would be created in its place.
  const Bytes instead = excess(round_down(window.missing, rules.granule), plan.created);
  plan.for_headroom = thrifty;
  const bool spared = plan.moved > 0 && !search.memory_is_short() && !thrifty &&
                      memory_.policy.spare_moves(instead, table.held() + plan.created);
  if (!spared && may_move_now(plan, *search.free_list.stream)) return plan;
  rules.movable.reset();
  return plan_pages(table, search, window, rules);
}

// The default stream may not be used while a blocking stream is being captured.
bool Pager::may_move_now(const PagePlan& plan, StreamState& stream) {
  return plan.latest_moved <= streams_.fences.known_safe() ||
         stream.kind() != StreamKind::kDefault ||
         (streams_.table.refresh(stream) && !stream.capturing());
}

Range* Pager::fill(const Search& search, const Window& window, bool may_move) {
  Backend& backend = memory_.driver.backend;

  const PagePlan plan = plan_for(search, window, may_move);
  if (plan.created > memory_.room()) return nullptr;

  const std::vector<Claim> claims = claim(search, window, plan);
  if (plan.fills.empty()) return commit(search, window.start, claims);
  const Nanos stopwatch = backend.stopwatch();
  const bool may_overlap = plan.latest_moved > streams_.fences.known_safe();
  const Stream stream = search.free_list.stream->handle();
  const auto call = [&]() TALLY_REQUIRES(mapping_lock) {
    if (may_overlap) backend.end_overlap(memory_.driver.device.index, stream);
    for (const PagePlan::Fill& fill : plan.fills) map(fill, memory_.table);
  };
  memory_.map_pages(plan.created, call, [&]() TALLY_BOTH_LOCKS { undo(claims); });
  pay_for(search, plan, backend.stopwatch() - stopwatch);

  return commit(search, window.start, claims);
}

void Pager::pay_for(const Search& search, const PagePlan& plan, Nanos took) {
  PagingPolicy& policy = memory_.policy;
  std::size_t pages = 0;
  for (const PagePlan::Fill& fill : plan.fills) pages += fill.pages.size();
  const Nanos each = took / pages;
  if (search.free_list.band != kSmallBand)
    policy.note_creation(each * (pages - plan.moved_pages), memory_.table.held());
  if (plan.moved == 0) return;
  memory_.journal.count_move(plan.moved_pages, plan.moved);
  const Nanos each_move = each + memory_.table.unmap_time();
  policy.note_moves(each_move, plan.moved_pages, search.memory_is_short());
  if (plan.for_headroom)
    memory_.headroom.charge(each_move * plan.moved_pages, memory_.driver.backend.now());
  if (!policy.is_slowed_by_forced_moves()) return;
  tell_once(told_of_slow_moves_, "memory is so short on ", to_string(memory_.driver.device),
            " that the job fits only because pages keep being moved, which slows it down. A little "
            "more free memory, or a higher limit, would end that");
}

std::vector<Pager::Claim> Pager::claim(const Miss& miss, const Window& window,
                                       const PagePlan& plan) {
  std::vector<Claim> claims;
  for (Range* const range : window.ranges) {
    if (is_hole(range)) continue;
    // A page that two streams shared could be moved by neither, so it changes hands whole.
    const bool split_front = range->extent->paged && window.start > range->address;
    const Address from = split_front ? memory_.table.span_at(window.start).from : range->address;
    const Address to = memory_.page_end(*range, std::min(range->end(), window.start + miss.size));
    claims.push_back({range, range->part_in({from, to})});
  }
  for (const PagePlan::Fill& fill : plan.fills) {
    claims.push_back({fill.hole, {fill.address, fill.address + fill.size}, Claim::Kind::kHole});
    for (const PagePlan::Page& page : fill.pages) {
      if (page.donor == nullptr) continue;
      const Address end = page.from + page.size;
      if (claims.back().range != page.donor || claims.back().span.from != end) {
        claims.push_back({page.donor, {end, end}, Claim::Kind::kDonor});
      }
      claims.back().span.from = page.from;
    }
  }

  std::ranges::sort(claims, std::greater(), [](const Claim& it) { return it.span.from; });
  memory_.heap.reserve_cuts(claims.size());
  for (Claim& it : claims) it.range = memory_.heap.cut(it.range, it.span.from, it.span.to);
  return claims;
}

Range* Pager::commit(const Miss& miss, Address start, const std::vector<Claim>& claims) {
  Epoch epoch = 0;
  for (const Claim& it : claims) {
    epoch = std::max(epoch, it.range->epoch);
    if (it.kind != Claim::Kind::kDonor) continue;
    memory_.remove_span(*it.range->extent, it.span);
    it.range->free_list = nullptr;
    memory_.heap.list(it.range, RangeState::kStale);
  }
  Range* whole = nullptr;
  for (const Claim& it : claims) {
    if (it.kind == Claim::Kind::kHole) memory_.add_span(*it.range->extent, it.span);
    if (it.kind != Claim::Kind::kDonor) whole = memory_.heap.give(it.range, miss.free_list, epoch);
  }
  return memory_.heap.cut(whole, start, start + miss.size);
}

void Pager::undo(const std::vector<Claim>& claims) {
  for (const auto& [range, span, kind] : claims) {
    if (kind != Claim::Kind::kHole) memory_.heap.give(range, *range->free_list, range->epoch);
  }
  for (const auto& [range, span, kind] : claims) {
    if (kind == Claim::Kind::kHole) memory_.discard(range);
  }
}

}  // namespace tally
