#include "allocator/memory/pager.h"

#include <algorithm>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

using State = Range::State;

}  // namespace

Pager::Pager(Backend& backend, int device, DeviceMutex& mutex, Heap& heap, Journal& journal,
             Budget& budget, Pools& pools, StreamTable& streams, Fences& fences)
    : backend_(backend),
      device_(device),
      mutex_(mutex),
      heap_(heap),
      journal_(journal),
      budget_(budget),
      pools_(pools),
      streams_(streams),
      fences_(fences),
      table_(backend, device) {}

void Pager::set_paging(const Paging& paging) {
  granule_ = std::max(paging.granularity, 2 * kMiB);
  serves_pools_ = paging.advised;
}

Bytes Pager::usual_reservation(const Miss& miss) const {
  const bool small = miss.free_list.band == kSmallBand;
  // Twice the device's memory leaves room for the holes and old mappings that moves leave behind.
  if (miss.free_list.pool == nullptr) {
    // There are not enough addresses to give that to hundreds of regions.
    if (miss.free_list.region != nullptr && heap_.holes_by_region().size() > 32)
      return std::clamp(16 * miss.size, kGiB, 256 * kGiB);
    return small ? kGiB : std::min(2 * budget_.capacity(), 256 * kGiB);
  }
  // A pool may grow to any size, but there are not enough addresses to let thousands do so in
  // place.
  if (!small && heap_.extents().size() < 64) return std::min(budget_.capacity(), 256 * kGiB);
  return std::max(64 * kMiB,
                  std::min(16 * (miss.free_list.pool->reserved + miss.size), budget_.capacity()));
}

bool Pager::add_addresses(const Miss& miss) {
  const Bytes usual = usual_reservation(miss);
  // The driver's own granularity may be finer than ours, and then both ends are trimmed.
  const Bytes least = round_up(miss.size, granule_) + std::max(miss.alignment, granule_);
  Heap::Detached extent = heap_.make_extent({.band = miss.free_list.band,
                                             .paged = true,
                                             .holes = &holes_for(heap_, miss),
                                             .device = device_,
                                             .stream = miss.free_list.stream->handle(),
                                             .pool = miss.free_list.pool,
                                             .region = miss.free_list.region});
  {
    const DeviceUnlock calling(mutex_);
    Bytes& size = extent->size;
    const auto reserve = [&]()
                             TALLY_REQUIRES(mapping_lock) { extent->base = table_.reserve(size); };
    size = round_up(std::max(usual, 2 * least), granule_);
    while (!attempt(reserve)) {
      if (size == least) return false;
      size = std::max(least, round_up(size / 4, granule_));
    }
  }
  Pools::add_extent(extent->pool);
  heap_.make_hole(heap_.add_extent(std::move(extent), granule_));
  return true;
}

// Growing blocks (see GrowingBlocks) are helped in one of two ways. A large one gets unmapped
// addresses after it, and its successors there grow in place by a page at a time. For smaller ones
// the page that this strands would be too much. They get new pages instead, so that their freed
// predecessors keep theirs, merge with the next ones to be freed, and are then large enough.
Range* Pager::serve(const Miss& miss, Window best) {
  const FreeList& free_list = miss.free_list;
  const Bytes nearly = GrowingBlocks::nearly(miss.size);
  if (miss.memory_is_short || free_list.pool != nullptr || free_list.band == kSmallBand ||
      free_list.index.find(nearly) == nullptr) {
    return fill(miss, best);
  }
  if (miss.size < 32 * kMiB) {
    return fill(miss, best, !move_budget_.has_room_for_spares(miss.size, table_.held()));
  }
  if (best.missing >= miss.size / 2 && growing_.note_near_miss(miss.size)) {
    const Bytes headroom = std::max(miss.size, std::min(16 * miss.size, budget_.capacity() / 32));
    best = window_with_headroom(heap_, miss, headroom, granule_).value_or(std::move(best));
  }
  return fill(miss, best);
}

PageRules Pager::rules_for(const Miss& miss, const Window& window, bool may_move) const {
  PageRules rules{.granule = granule_, .ceiling = budget_.ceiling()};
  const bool spared =
      !miss.memory_is_short &&
      move_budget_.spares_moves(round_down(window.missing, granule_), table_.held());
  if (may_move && !spared && moves_ != Moves::kOff && miss.free_list.pool == nullptr) {
    // Beside strangers an old mapping could never be removed. And a green context's default stream
    // is not the one that a caller's null handle names for us.
    const bool in_order =
        moves_ == Moves::kOn && !streams_.has_strangers() && !backend_.has_green_contexts(device_);
    rules.movable = in_order ? kNoEpoch : fences_.known_safe();
    rules.movable_across_bands = streams_.size() == 1 ? kNoEpoch : miss.shareable;
  }
  return rules;
}

// The default stream may not be used while a blocking stream is being captured.
PagePlan Pager::plan_for(const Miss& miss, const Window& window, bool may_move) {
  PagePlan plan = plan_pages(table_, miss, window, rules_for(miss, window, may_move));
  StreamState& stream = *miss.free_list.stream;
  if (plan.latest_moved <= fences_.known_safe() || stream.kind() != StreamKind::kDefault ||
      (streams_.refresh(stream) && !stream.capturing())) {
    return plan;
  }
  return plan_pages(table_, miss, window, rules_for(miss, window, false));
}

Range* Pager::fill(const Miss& miss, const Window& window, bool may_move) {
  move_budget_.note_miss(backend_.now(), journal_.tally().on_device() + miss.size);
  const PagePlan plan = plan_for(miss, window, may_move);
  if (plan.created > budget_.room()) return nullptr;

  const std::vector<Claim> claims = claim(miss, window, plan);
  if (!plan.fills.empty()) {
    const Nanos start = backend_.now();
    const Nanos stopwatch = backend_.stopwatch();
    try {
      const Budget::InFlight in_flight(budget_, plan.created);
      const bool may_overlap = plan.latest_moved > fences_.known_safe();
      const Stream stream = miss.free_list.stream->handle();
      const DeviceUnlock mapping(mutex_);
      if (may_overlap) backend_.end_overlap(device_, stream);
      map_pages(plan);
    } catch (...) {
      roll_back(claims);
      throw;
    }
    count_held(start);
    if (plan.moved > 0) pay_for_moves(miss, plan, backend_.stopwatch() - stopwatch);
    fences_.note_driver_work(plan.created);
  }
  return commit(miss, window.start, plan, claims);
}

void Pager::pay_for_moves(const Miss& miss, const PagePlan& plan, Nanos took) {
  std::size_t pages = 0;
  for (const PagePlan::Fill& fill : plan.fills) pages += fill.pages.size();
  const Nanos cost = (took / pages + table_.unmap_time()) * plan.moved_pages;
  if (!miss.memory_is_short) return move_budget_.note_moves(cost, plan.moved, table_.held());
  if (!move_budget_.note_forced_moves(cost, table_.held()) ||
      std::exchange(told_of_slow_moves_, true)) {
    return;
  }
  attempt([&] {
    tell_user(
        concat("memory is so short on ", to_string(Device{backend_.type(), device_}),
               " that the job fits only because pages keep being moved, which slows it down. A "
               "little more free memory, or a higher limit, would end that"));
  });
}

std::vector<Pager::Claim> Pager::claim(const Miss& miss, const Window& window,
                                       const PagePlan& plan) {
  std::vector<Claim> claims;
  for (Range* const range : window.ranges) {
    if (range->state == State::kHole) continue;
    // A page that two streams shared could be moved by neither, so it changes hands whole.
    const bool split_front = range->extent->paged && window.start > range->address;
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
  for (const Claim& it : claims) {
    if (!it.donor) continue;
    budget_.remove_span(*it.range->extent, it.from, it.to - it.from);
    it.range->free_list = nullptr;
    heap_.list(it.range, State::kStale);
  }
  if (plan.moved > 0) journal_.count_move(plan.moved_pages, plan.moved);
  Range* whole = nullptr;
  for (const Claim& it : claims) {
    if (it.hole) budget_.add_span(*it.range->extent, it.from, it.to - it.from);
    if (!it.donor) whole = heap_.give(it.range, miss.free_list, epoch);
  }
  return heap_.cut(whole, start, start + miss.size);
}

void Pager::roll_back(const std::vector<Claim>& claims) {
  for (const Claim& it : claims) {
    if (!it.hole) heap_.give(it.range, *it.range->free_list, it.range->epoch);
  }
  for (const Claim& it : claims) {
    if (it.hole) discard(it.range);
  }
}

void Pager::discard(Range* range) {
  if (Range* const left = unmap_claimed(range)) heap_.list(left, State::kStale);
  release_unmapped();
}

// The mappings in the range start at its first address, and may stop short of its end.
Range* Pager::unmap_claimed(Range* range) {
  Address until = 0;
  const Nanos start = backend_.now();
  {
    const DeviceUnlock unmapping(mutex_);
    until = table_.unmap_all(range->address, range->end());
  }
  journal_.count_driver_time(backend_.now() - start);
  if (until == range->address) {
    heap_.make_hole(range);
    return nullptr;
  }
  if (until < range->end()) {
    attempt([&]() TALLY_REQUIRES(device_lock) { heap_.make_hole(heap_.split(range, until)); });
  }
  range->free_list = nullptr;
  return range;
}

void Pager::release_unmapped() {
  const Nanos start = backend_.now();
  if (table_.has_unmapped()) {
    const DeviceUnlock releasing(mutex_);
    table_.release_unmapped();
  }
  count_held(start);
}

void Pager::count_held(Nanos start) {
  const Bytes held = table_.held();
  if (held > counted_) budget_.count_growth(held - counted_, start);
  if (held < counted_) budget_.count_return(counted_ - held, start);
  if (held == counted_) journal_.count_driver_time(backend_.now() - start);
  counted_ = held;
}

Address Pager::page_end(const Range& range, Address address) const {
  if (!range.extent->paged) return range.extent->base + range.extent->size;
  const Address start = table_.start_of(address - 1);
  return start + table_.page_at(start).size;
}

}  // namespace tally
