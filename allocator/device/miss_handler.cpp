#include "allocator/device/miss_handler.h"

#include <algorithm>
#include <utility>

#include "allocator/device/device_views.h"
#include "allocator/memory/idle_pages.h"
#include "allocator/memory/segments.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

/// Other threads may take what a flush has made free, so it is repeated, but not for ever.
constexpr int kMostFlushes = 8;

// How far a miss looks for other streams' memory, unless memory is short. With these, its time
// grows neither with the number of streams nor with the number of gaps.
constexpr std::size_t kEnoughLists = 64;
constexpr std::size_t kEnoughRangesOfAList = 1024;

// A segment that is in use on several streams is less often idle as a whole, and only then can a
// flush return it. So on a device that is filling up, one passes to another stream only whole.
template <typename Visit>
void for_each_free_of_others(const Search& search, Visit visit) {
  const bool cuts_segments = search.half_empty || search.effort == Effort::kAnything;
  for (const FreeList* const other : search.others) {
    if (other->band != search.free_list.band || other->region != search.free_list.region) continue;
    other->index.for_each_of_largest(search.at_most(kEnoughRangesOfAList), [&](Range* it) {
      const bool whole = it->is_whole_extent() && it->size == round_up(search.size, kSegmentUnit);
      if (it->extent->paged || cuts_segments || whole) visit(it);
    });
  }
}

}  // namespace

Range* MissHandler::serve(Miss miss, Bytes requested) {
  Obstacles obstacles;
  Range* block = nullptr;
  if (miss.size <= excess(memory_.ceiling(), memory_.tally().on_device())) {
    miss.zone = memory_.policy.note_miss(memory_.tally(), miss.size, memory_.driver.backend.now());
    streams_.fences.note_miss(miss.size);
    miss.half_empty = memory_.tally().reserved < memory_.ceiling() / 2;
    block = take(miss, Effort::kQuick, obstacles);
    if (block == nullptr) block = take(miss, Effort::kThorough, obstacles);
    if (block == nullptr) block = borrow_from_a_pool(miss);
    if (block == nullptr) block = take_after_waiting(miss, obstacles);
    if (block == nullptr && !obstacles.capturing) block = take_after_flushing(miss, obstacles);
    if (block == nullptr) block = take_segment_if_pages_are_refused(miss, obstacles);
    if (block == nullptr) block = take_from_neighbours(miss, obstacles);
  }
  if (block == nullptr && miss.may_overflow) block = overflow(miss, obstacles);
  if (block == nullptr) throw_out_of_memory(memory_, tenancy_, requested, &miss, obstacles);
  return block;
}

Range* MissHandler::take(const Miss& miss, Effort effort, Obstacles& obstacles) {
  Search search{miss, effort};
  // A flush frees an idle segment, which is better than pinning it.
  if (effort >= Effort::kSmallest) search.uncut = kUnlimited;
  obstacles.refusal.clear();
  try {
    {
      const MappingLock mapping(memory_.driver.mapping.lock_in_order());
      if (Range* const block = from_cache(search)) return block;
      if (auto window = find_window(search)) return pager_.serve(search, std::move(*window));
    }
    if (miss.free_list.region != nullptr) return nullptr;
    const Tally& tally = memory_.tally();
    if (memory_.tuning.trim &&
        tally.reserved + segment_size_for(memory_, search) > tally.peak_reserved) {
      reclaimer_.trim(*miss.free_list.stream);
    }

    return allocate_in_segment(memory_, search);
  } catch (const PagesRefused& error) {
    obstacles.refusal = error.what();
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
  }
  return nullptr;
}

Range* MissHandler::borrow_from_a_pool(const Miss& miss) {
  // A library's graph borrows from its stream. What is leaving that cannot go during the capture.
  if (const FreeList& own = miss.free_list;
      own.pool != nullptr && own.pool->graph && !own.stream->is_host()) {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    take_back_pages(
        memory_, {{own.stream->free_lists(own.region)[own.band], miss.graph_memory, kUnlimited}});
  }
  Range* const lent = memory_.pools.find_to_borrow(miss);
  return lent != nullptr ? memory_.heap.carve(lent, miss.size, miss.alignment) : nullptr;
}

Range* MissHandler::take_after_waiting(const Miss& miss, Obstacles& obstacles) {
  // PyTorch would flush beside a capture that nobody has announced, so we do it no more harm.
  StreamState& own = *miss.free_list.stream;
  if (!own.capturing()) memory_.driver.gate().assume_unwatched_ended(memory_.driver.place());
  obstacles.capturing = streams_.captures.any_found();
  if (obstacles.capturing) return take(miss, Effort::kSmallest, obstacles);
  streams_.fences.fence_and_wait(&own);
  return take(miss, Effort::kThorough, obstacles);
}

Range* MissHandler::take_after_flushing(const Miss& miss, Obstacles& obstacles) {
  memory_.journal.count_retry();
  for (int flushes = 0; flushes < kMostFlushes; ++flushes) {
    const std::uint64_t frees_before = memory_.tally().frees;
    const bool others_were_allocating = memory_.driver.in_flight() > 0;
    reclaimer_.flush();
    Range* block = flushes == 0 ? take(miss, Effort::kThorough, obstacles) : nullptr;
    if (block == nullptr) block = take(miss, Effort::kAnything, obstacles);
    const bool nothing_changed = !others_were_allocating && memory_.tally().frees == frees_before;
    if (block != nullptr || nothing_changed) return block;
  }
  return nullptr;
}

Range* MissHandler::take_segment_if_pages_are_refused(const Miss& miss,
                                                      const Obstacles& obstacles) {
  if (obstacles.refusal.empty() || miss.free_list.region != nullptr) return nullptr;
  Range* block = nullptr;
  runs_out([&]() TALLY_DEVICE_LOCK_ONLY {
    block = allocate_in_segment(memory_, {miss, Effort::kSmallest});
  });
  if (block == nullptr) return nullptr;
  tell_once(told_of_segments_, to_string(memory_.driver.device), " gets no more pages (",
            obstacles.refusal,
            "), so plain segments serve such requests, each after the cache has been emptied. "
            "mode=segments avoids that delay");
  return block;
}

Range* MissHandler::take_from_neighbours(const Miss& miss, Obstacles& obstacles) {
  Range* block = nullptr;
  tenancy_.ask_neighbours(miss.size, [&]() TALLY_DEVICE_LOCK_ONLY {
    block = take(miss, obstacles.capturing ? Effort::kSmallest : Effort::kAnything, obstacles);
    return block != nullptr;
  });
  return block;
}

Range* MissHandler::overflow(const Miss& miss, Obstacles& obstacles) {
  DeviceDriver& driver = memory_.driver;
  std::string cause = miss.free_list.pool != nullptr
                          ? "the blocks of graphs and pools never overflow"
                      : miss.segments_only ? "it needs pages, and this device uses segments"
                                           : "";
  if (memory_.tuning.overflow == 0) {
    if (cause.empty() && driver.device.type == DeviceType::kCuda && !driver.info.integrated &&
        miss.size <= driver.transact([&] { return driver.backend.available_on_host(); })) {
      obstacles.on_overflow =
          "With the setting overflow=SIZE, such a block would go to host memory instead.";
    }
    return nullptr;
  }

  if (cause.empty()) cause = host_pages_.find_fault();
  Range* block = nullptr;
  if (cause.empty()) {
    const auto allocate = [&]() TALLY_DEVICE_LOCK_ONLY { block = host_pages_.allocate(miss); };
    cause = runs_out(allocate).value_or("");
    // The host pages of freed blocks count until the streams are done with them.
    const bool any_freed =
        memory_.heap.has_stale_host_pages() || !memory_.heap.all(RangeState::kPending).empty();
    if (block == nullptr && any_freed && !streams_.captures.any_found()) {
      reclaimer_.finish_returns();
      cause = runs_out(allocate).value_or("");
    }
  }
  if (block == nullptr) {
    obstacles.on_overflow = concat("The overflow setting did not help: ", cause, ".");
  } else if (!memory_.tuning.quiet && !std::exchange(told_of_overflow_, true)) {
    attempt([&]() TALLY_REQUIRES(device_lock) {
      tell_of_overflow(driver.device, memory_.tally().reserved, miss.size,
                       holders_of(memory_.heap));
    });
  }
  return block;
}

// Polling the streams can add ranges to the request's free list, so it is searched again.
Range* MissHandler::from_cache(Search& search) {
  Fences& fences = streams_.fences;
  Heap& heap = memory_.heap;
  if (search.memory_is_short() || fences.take_turn_to_poll()) {
    const Epoch latest = latest_free_of_use_to(search);
    reclaimer_.catch_up(latest, search.memory_is_short() ? kUnlimited
                                : latest > 0             ? search.size
                                                         : 0);
    search.shareable = fences.safe(search.free_list.stream);
  } else {
    streams_.review_graphs(heap);
    search.shareable = fences.known_safe();
  }
  if (search.free_list.pool == nullptr && !search.segments_only)
    idle_regions_.hand_over_to(search, heap, streams_.table);
  choose_others(search);
  adopt_working_set(search);

  Range* range = search.find_own(search.at_most(kEnoughRangesOfAList));
  if (range == nullptr && !heap.all(RangeState::kLeaving).empty()) {
    take_back_segment(heap, search);
    take_back_pages(memory_, search);
    choose_others(search);
    range = search.find_own(search.at_most(kEnoughRangesOfAList));
  }
  return range != nullptr ? heap.carve(range, search.size, search.alignment) : nullptr;
}

// The epoch of the latest free whose memory the request could have after a fence, or 0.
Epoch MissHandler::latest_free_of_use_to(const Miss& miss) {
  if (miss.free_list.pool != nullptr || streams_.table.has_strangers()) return 0;
  const auto has_ranges = [](const FreeList& it) { return !it.index.empty(); };
  Epoch latest = 0;
  for (const StreamState& it : streams_.table) {
    const bool needs_fence =
        &it != miss.free_list.stream || memory_.tuning.moves == Moves::kCompleted;
    if (needs_fence && (it.any_free_list(has_ranges) || it.may_have_orphans())) {
      latest = std::max(latest, it.last_free());
    }
  }
  return latest;
}

void MissHandler::choose_others(Search& search) {
  if (search.free_list.pool != nullptr) return;
  search.others = memory_.heap.stocked.next(search.at_most(kEnoughLists));
  std::erase(search.others, &search.free_list);
}

// If a stream took other streams' memory one request at a time, that memory would end up in patches
// that only moves could join again. So it takes as much as it has needed before, all at once. It
// takes no more, or streams that are busy together would empty each other's free lists in turn, and
// the heap would grow each time.
void MissHandler::adopt_working_set(const Search& search) {
  FreeList& free_list = search.free_list;
  Bytes wanted = excess(free_list.peak_live, free_list.live);
  if (wanted == 0 || search.others.empty()) return;
  free_list.index.for_each_of_largest(
      kEnoughRangesOfAList, [&](const Range* range) { wanted = excess(wanted, range->size); });
  if (wanted == 0) return;

  std::vector<Range*> ranges;
  for_each_free_of_others(search, [&](Range* range) {
    if (search.may_take(*range)) ranges.push_back(range);
  });
  std::ranges::sort(ranges, {}, &Range::address);
  for (Range* const range : ranges) {
    if (wanted > 0) wanted = excess(wanted, memory_.hand_over(range, wanted, free_list));
  }
}

// Without pages, a window can still be made of other streams' parts of a segment.
std::optional<Window> MissHandler::find_window(const Search& search) {
  const Pool* const pool = search.free_list.pool;
  if (pool != nullptr && search.free_list.region == nullptr &&
      (search.segments_only || !memory_.paging.advised || !pool->allows_pages())) {
    return {};
  }
  const auto find = [&]() TALLY_REQUIRES(device_lock) {
    WindowSearch windows(memory_.heap, search);
    for_each_free_of_others(search, [&](Range* it) { windows.search_around(it); });
    return std::move(windows).best();
  };
  std::optional<Window> window = find();
  return !window && !search.segments_only && pager_.add_addresses(search) ? find() : window;
}

Range* MissHandler::serve_at(const Miss& miss, Address address, Bytes requested) {
  for (bool waited = false;; waited = true) {
    {
      const MappingLock mapping(memory_.driver.mapping.lock_in_order());
      reclaimer_.catch_up(0, 0);
      Search search{miss, Effort::kThorough, streams_.fences.safe(miss.free_list.stream)};
      choose_others(search);
      if (const std::optional<Window> window = window_at(memory_.heap, search, address)) {
        if (Range* const block = pager_.fill(search, *window)) return block;
        break;
      }
    }
    if (waited || streams_.captures.any_found()) {
      throw Error(Errc::kInvalidArgument, "cannot allocate ", requested, " bytes at ", hex(address),
                  ": they are in use, or not in the memory of this stream and pool");
    }
    streams_.fences.fence_and_wait();
  }
  throw_out_of_memory(memory_, tenancy_, requested, &miss);
}

void throw_out_of_memory(Memory& memory, Tenancy& tenancy, Bytes requested, const Miss* miss,
                         const Obstacles& obstacles) {
  DeviceDriver& driver = memory.driver;
  const DeviceShares shares = tenancy.shares();
  const std::optional<Bytes> free = shares.total > 0 ? shares.free : tenancy.look();
  const Tally& tally = memory.tally();
  const Bytes room = std::min(memory.ceiling(), tally.reserved + free.value_or(driver.capacity));
  MemoryEvent failure{
      .kind = Journal::Kind::kOutOfMemory, .size = requested, .requested = requested};
  if (miss != nullptr) {
    failure.stream = static_cast<std::uintptr_t>(miss->free_list.stream->handle());
    failure.tag = miss->tag;
    failure.site = miss->site;
  }
  memory.journal.count_out_of_memory(failure, room);
  throw OutOfMemory({.device = driver.device,
                     .request = requested,
                     .live = tally.on_device(),
                     .cached = tally.cached(),
                     .pending = tally.pending,
                     .limit = memory.tuning.limit,
                     .device_total = driver.capacity,
                     .device_free = free,
                     .holders = holders_of(memory.heap),
                     .room = room,
                     .paused = tally.paused,
                     .overflowed = tally.overflowed,
                     .obstacles = obstacles,
                     .shares = shares});
}

}  // namespace tally
