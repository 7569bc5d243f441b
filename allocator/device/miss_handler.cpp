#include "allocator/device/miss_handler.h"

#include <algorithm>
#include <utility>

#include "allocator/device/layout.h"
#include "allocator/device/out_of_memory.h"
#include "allocator/heap/window.h"
#include "base/attempt.h"
#include "base/host_memory.h"
#include "base/text.h"

namespace tally {
namespace {

/// Other threads may take what a flush has made free, so it is repeated, but not for ever.
constexpr int kMostFlushes = 8;

// How far a miss looks for other streams' memory, unless memory is short. With these, its time
// grows neither with the number of streams nor with the number of gaps.
constexpr std::size_t kEnoughLists = 64;
constexpr std::size_t kEnoughRangesOfAList = 1024;

bool is_segment_of_its_size(const Range& range, const Miss& miss) {
  return range.before == nullptr && range.after == nullptr &&
         range.size == round_up(miss.size, kSegmentUnit);
}

template <typename Visit>
void for_each_free_of_others(const Miss& miss, Visit visit) {
  for (const FreeList* const other : miss.others) {
    if (other->band != miss.free_list.band || other->region != miss.free_list.region) continue;
    other->index.for_each_of_largest(miss.at_most(kEnoughRangesOfAList), [&](Range* range) {
      if (range->extent->paged || miss.shares_segments || is_segment_of_its_size(*range, miss)) {
        visit(range);
      }
    });
  }
}

}  // namespace

MissHandler::MissHandler(Backend& backend, Device device, DeviceMutex& mutex,
                         MappingMutex& mapping_mutex, Heap& heap, Journal& journal,
                         StreamTable& streams, Captures& captures, Fences& fences, Budget& budget,
                         Pools& pools, Pager& pager, Segments& segments, Reclaimer& reclaimer,
                         Overflow& overflow)
    : backend_(backend),
      device_(device),
      mutex_(mutex),
      mapping_mutex_(mapping_mutex),
      heap_(heap),
      journal_(journal),
      streams_(streams),
      captures_(captures),
      fences_(fences),
      budget_(budget),
      pools_(pools),
      pager_(pager),
      segments_(segments),
      reclaimer_(reclaimer),
      overflow_(overflow),
      idle_regions_(heap, streams) {}

Range* MissHandler::serve(Miss miss, Bytes requested) {
  if (miss.size > excess(budget_.ceiling(), journal_.tally().on_device())) {
    return fall_back(miss, requested, false);
  }
  miss.zone = accumulation_.note_miss(journal_.tally(), miss.size);
  miss.accumulating = accumulation_.under_way();
  miss.shares_segments = journal_.tally().reserved < budget_.ceiling() / 2;
  if (Range* const block = try_to_serve(miss)) return block;
  miss.memory_is_short = true;
  if (Range* const block = try_to_serve(miss)) return block;
  if (Range* const lent = pools_.find_to_borrow(miss)) {
    return heap_.carve(lent, miss.size, miss.alignment);
  }

  // PyTorch would flush beside a capture that nobody has announced, and a flush does it no more
  // harm.
  if (!miss.free_list.stream->capturing())
    backend_.gate()->assume_unwatched_ended(streams_.place());
  if (captures_.under_way(Gate::Look::kEverywhere)) {
    miss.no_flush_left = true;
    if (Range* const block = try_to_serve(miss)) return block;
    return fall_back(miss, requested, true);
  }
  fences_.fence_and_wait(miss.free_list.stream);
  if (Range* const block = try_to_serve(miss)) return block;

  journal_.count_retry();
  for (int flushes = 0; flushes < kMostFlushes; ++flushes) {
    const std::uint64_t frees_before = journal_.tally().frees;
    const bool others_were_allocating = budget_.any_in_flight();
    reclaimer_.flush();
    if (Range* const block = try_to_serve(miss)) return block;
    if (!std::exchange(miss.no_flush_left, true)) {
      miss.shares_segments = true;
      if (Range* const block = try_to_serve(miss)) return block;
    }
    if (!others_were_allocating && journal_.tally().frees == frees_before) break;
  }
  return fall_back(miss, requested, false);
}

Range* MissHandler::try_to_serve(Miss& miss) {
  miss.refusal.clear();
  try {
    {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      if (Range* const block = from_cache(miss)) return block;
      if (std::optional<Window> window = find_window(miss)) {
        return pager_.serve(miss, std::move(*window));
      }
    }
    return miss.free_list.region == nullptr ? from_segment(miss) : nullptr;
  } catch (const PagesRefused& error) {
    miss.refusal = error.what();
    return nullptr;
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
    return nullptr;
  }
}

// Polling the streams can add ranges to the request's free list, so it is searched again.
Range* MissHandler::from_cache(Miss& miss) {
  if (miss.memory_is_short || fences_.take_turn()) {
    const Epoch latest = latest_free_of_use_to(miss);
    reclaimer_.catch_up(latest, miss.memory_is_short ? kUnlimited : latest > 0 ? miss.size : 0);
    miss.shareable = fences_.safe(miss.free_list.stream);
  } else {
    reclaimer_.review_graphs();
    miss.shareable = fences_.known_safe();
  }
  if (miss.free_list.pool == nullptr && (miss.free_list.region != nullptr || pager_.enabled())) {
    idle_regions_.hand_over_to(miss);
  }
  choose_others(miss);
  adopt_working_set(miss);

  const std::size_t most = miss.at_most(kEnoughRangesOfAList);
  Range* range = miss.free_list.search(miss.size, miss.alignment, most);
  if (range == nullptr && !heap_.draining().empty()) {
    segments_.take_back(miss);
    pager_.take_back(miss);
    choose_others(miss);
    range = miss.free_list.search(miss.size, miss.alignment, most);
  }
  return range != nullptr ? heap_.carve(range, miss.size, miss.alignment) : nullptr;
}

// The epoch of the latest free whose memory the request could have after a fence, or 0.
Epoch MissHandler::latest_free_of_use_to(const Miss& miss) {
  if (miss.free_list.pool != nullptr || streams_.has_strangers()) return 0;
  const auto has_ranges = [](const FreeList& it) { return !it.index.empty(); };
  Epoch latest = 0;
  for (const StreamState& stream : streams_) {
    const bool needs_fence =
        &stream != miss.free_list.stream || pager_.moves() == Moves::kCompleted;
    if (needs_fence && (stream.any_free_list(has_ranges) || stream.may_have_orphans())) {
      latest = std::max(latest, stream.last_free());
    }
  }
  return latest;
}

void MissHandler::choose_others(Miss& miss) {
  if (miss.free_list.pool != nullptr) return;
  miss.others = heap_.stocked_lists().next(miss.at_most(kEnoughLists));
  std::erase(miss.others, &miss.free_list);
}

// If a stream took other streams' memory one request at a time, that memory would end up in patches
// that only moves could join again. So it takes as much as it has needed before, all at once. It
// takes no more, or streams that are busy together would empty each other's free lists in turn, and
// the heap would grow each time.
void MissHandler::adopt_working_set(const Miss& miss) {
  FreeList& free_list = miss.free_list;
  Bytes wanted = excess(free_list.peak_live, free_list.live);
  if (wanted == 0 || miss.others.empty()) return;
  free_list.index.for_each_of_largest(
      kEnoughRangesOfAList, [&](const Range* range) { wanted = excess(wanted, range->size); });
  if (wanted == 0) return;
  std::vector<Range*> ranges;
  for_each_free_of_others(miss, [&](Range* range) {
    if (miss.may_take(*range)) ranges.push_back(range);
  });
  std::ranges::sort(ranges, {}, &Range::address);
  for (Range* const range : ranges) {
    if (wanted == 0) break;
    const Address end = std::min(
        range->end(), pager_.page_end(*range, range->address + std::min(wanted, range->size)));
    Range* const taken = heap_.cut(range, range->address, end);
    wanted = excess(wanted, taken->size);
    heap_.give(taken, free_list, taken->epoch);
  }
}

// Without pages, a window can still be made of other streams' parts of a segment.
std::optional<Window> MissHandler::find_window(const Miss& miss) {
  const Pool* const pool = miss.free_list.pool;
  const bool in_region = miss.free_list.region != nullptr;
  if (pool != nullptr && !in_region && (!pager_.serves(*pool) || pools_.has_ordinary_pool())) {
    return {};
  }
  const auto search = [&]() TALLY_REQUIRES(device_lock) {
    WindowSearch windows(heap_, miss);
    for_each_free_of_others(miss, [&](Range* it) { windows.search_around(it); });
    return std::move(windows).best();
  };
  std::optional<Window> window = search();
  if (!window && (in_region || pager_.enabled()) && pager_.add_addresses(miss)) window = search();
  return window;
}

Range* MissHandler::from_segment(const Miss& miss) {
  const Tally& tally = journal_.tally();
  if (trim_ && tally.reserved + segments_.size_for(miss) > tally.peak_reserved) {
    reclaimer_.trim(*miss.free_list.stream);
  }
  fences_.note_driver_work(miss.size);
  return segments_.allocate(miss);
}

Range* MissHandler::fall_back(const Miss& miss, Bytes requested, bool capturing) {
  Range* block = nullptr;
  try {
    if (!miss.refusal.empty() && miss.free_list.region == nullptr) block = segments_.allocate(miss);
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
  }
  if (block == nullptr) {
    const Overflow::Outcome outcome = overflow_.serve(miss);
    if (outcome.block != nullptr) return outcome.block;
    out_of_memory(requested, &miss, capturing, outcome.why_not);
  }
  if (!std::exchange(told_of_fallback_, true)) {
    attempt([&] {
      tell_user(concat(to_string(device_), " gets no more pages (", miss.refusal,
                       "), so plain segments serve such requests, each after the cache has been "
                       "emptied. mode=segments avoids that delay"));
    });
  }
  return block;
}

Range* MissHandler::serve_at(Miss miss, Address address, Bytes requested) {
  miss.memory_is_short = true;
  for (bool waited = false;; waited = true) {
    {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      reclaimer_.catch_up(0, 0);
      miss.shareable = fences_.safe(miss.free_list.stream);
      choose_others(miss);
      if (const std::optional<Window> window = window_at(heap_, miss, address)) {
        if (Range* const block = pager_.fill(miss, *window)) return block;
        break;
      }
    }
    if (waited || captures_.under_way(Gate::Look::kEverywhere)) {
      throw Error(Errc::kInvalidArgument,
                  concat("cannot allocate ", requested, " bytes at ", hex(address),
                         ": they are in use, or not in the memory of this stream and pool"));
    }
    fences_.fence_and_wait();
  }
  out_of_memory(requested, &miss);
}

void MissHandler::out_of_memory(Bytes requested, const Miss* miss, bool capturing,
                                const std::string& on_overflow) {
  std::optional<Bytes> free;
  {
    const DeviceUnlock asking(mutex_);
    attempt([&] {
      free = device_ == kPinnedHost ? host_memory().free : backend_.free_memory(device_.index);
    });
  }
  const Tally& tally = journal_.tally();
  const Bytes room =
      std::min(budget_.ceiling(), tally.reserved + free.value_or(budget_.capacity()));
  MemoryEvent failure{
      .kind = Journal::Kind::kOutOfMemory, .size = requested, .requested = requested};
  if (miss != nullptr) {
    failure.stream = static_cast<std::uintptr_t>(miss->free_list.stream->handle());
    failure.tag = miss->tag;
    failure.site = miss->site;
  }
  journal_.count_out_of_memory(failure, room);
  throw OutOfMemory({.device = device_,
                     .request = requested,
                     .live = tally.on_device(),
                     .cached = tally.cached(),
                     .pending = tally.pending,
                     .limit = budget_.limit(),
                     .device_total = budget_.capacity(),
                     .device_free = free,
                     .capturing = capturing,
                     .holders = holders_of(heap_),
                     .refusal = miss != nullptr ? miss->refusal : "",
                     .room = room,
                     .paused = tally.paused,
                     .overflowed = tally.overflowed,
                     .on_overflow = on_overflow});
}

}  // namespace tally
