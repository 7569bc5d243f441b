#include "allocator/miss_handler.h"

#include <algorithm>
#include <utility>

#include "accounting/text.h"
#include "allocator/layout.h"
#include "allocator/out_of_memory.h"
#include "allocator/window.h"
#include "backends/host_memory.h"

namespace tally {
namespace {

/// Other threads may take what a flush sets free, so it is repeated, but not for ever.
constexpr int kMostFlushes = 8;

}  // namespace

Range* MissHandler::serve(Lock& lock, Miss miss, Bytes requested) {
  StreamClock& clock = store_.clock;
  if (miss.size > excess(store_.ceiling(), store_.tally.allocated)) {
    out_of_memory(lock, requested, false);
  }
  if (Range* const block = try_to_serve(lock, miss)) return block;
  miss.frugal = true;
  if (Range* const block = try_to_serve(lock, miss)) return block;
  if (Range* const block = borrow(miss)) return block;

  // Only the freeing of a segment could harm a capture that may or may not be going on.
  if (pages_ && !miss.lane.stream->capturing) clock.drop_doubts();
  if (clock.capture_found()) return fall_back(lock, miss, requested, true);
  clock.wait_for_present(lock, miss.lane.stream);
  if (Range* const block = try_to_serve(lock, miss)) return block;

  ++store_.census.retries;
  for (int flushes = 0; flushes < kMostFlushes; ++flushes) {
    const Tally before = store_.tally;
    const bool others_are_buying = store_.promised > 0;
    upkeep_.flush(lock);
    if (Range* const block = try_to_serve(lock, miss)) return block;
    if (!others_are_buying && before.frees == store_.tally.frees) break;
  }
  return fall_back(lock, miss, requested, false);
}

Range* MissHandler::fall_back(Lock& lock, const Miss& miss, Bytes requested, bool capturing) {
  Range* block = nullptr;
  try {
    if (!miss.refusal.empty()) block = segments_.buy(lock, miss);
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
  }
  if (block == nullptr) out_of_memory(lock, requested, capturing, miss.refusal);
  if (!std::exchange(told_of_fallback_, true)) {
    attempt([&] {
      tell_user(concat(to_string(store_.device), " gets no more pages (", miss.refusal,
                       "), so plain segments serve such requests, each after a flush of the cache. "
                       "mode=segments avoids the flushes"));
    });
  }
  return block;
}

Range* MissHandler::serve_at(Lock& lock, Miss miss, Address address, Bytes requested) {
  miss.frugal = true;
  for (bool waited = false;; waited = true) {
    {
      const Lock mapping = store_.lock_mapping(lock);
      upkeep_.catch_up(lock);
      miss.shareable = store_.clock.safe(miss.lane.stream);
      if (const std::optional<Window> window = window_at(store_, miss, address)) {
        if (Range* const block = pager_.fill(lock, miss, *window)) return block;
        break;
      }
    }
    if (waited || store_.clock.capture_found()) {
      throw Error(Errc::kInvalidArgument,
                  concat("cannot allocate ", requested, " bytes at ", hex(address),
                         ": they are in use, or not in the memory of this stream and pool"));
    }
    store_.clock.wait_for_present(lock);
  }
  out_of_memory(lock, requested, false);
}

Range* MissHandler::borrow(const Miss& miss) {
  if (miss.lane.pool != nullptr) return nullptr;
  for (auto& [id, pool] : store_.pools) {
    const auto lanes = pool.lanes.find(miss.lane.stream);
    if (!pool.lends || lanes == pool.lanes.end()) continue;
    if (Range* const range =
            lanes->second[miss.lane.band].index.search(miss.size, miss.alignment)) {
      return store_.heap.carve(range, miss.size, miss.alignment);
    }
  }
  return nullptr;
}

Range* MissHandler::try_to_serve(Lock& lock, Miss& miss) {
  miss.refusal.clear();
  try {
    {
      const Lock mapping = store_.lock_mapping(lock);
      if (Range* const block = from_cache(lock, miss)) return block;
      if (miss.lane.pool == nullptr) {
        std::optional<Window> window = find_window(store_, miss);
        if (!window && pages_ && pager_.add_addresses(lock, miss))
          window = find_window(store_, miss);
        if (window) return pager_.fill(lock, miss, *window);
      }
    }
    return from_segment(lock, miss);
  } catch (const PagesRefused& error) {
    miss.refusal = error.what();
    return nullptr;
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
    return nullptr;
  }
}

Range* MissHandler::from_cache(Lock& lock, Miss& miss) {
  Epoch wanted = 0;
  for (const Timeline& stream : store_.clock.timelines()) {
    const bool of_use = &stream != miss.lane.stream || store_.moves == Moves::kCompleted;
    const bool has_ranges =
        std::ranges::any_of(stream.lanes, [](const Lane& lane) { return !lane.index.empty(); });
    // The pending blocks of a stream that may be gone are of use to other streams only.
    const bool has_orphans = stream.may_be_gone && stream.users > 0;
    if (of_use && (has_ranges || has_orphans) && miss.lane.pool == nullptr) {
      wanted = std::max(wanted, stream.last_free);
    }
  }
  upkeep_.catch_up(lock, wanted);
  miss.shareable = store_.clock.safe(miss.lane.stream);

  if (wanted > 0) adopt_working_set(miss);

  Range* range = miss.lane.search(miss.size, miss.alignment);
  if (range == nullptr && !store_.heap.draining().empty()) {
    segments_.reclaim(miss);
    pager_.reclaim(miss);
    range = miss.lane.search(miss.size, miss.alignment);
  }
  return range != nullptr ? store_.heap.carve(range, miss.size, miss.alignment) : nullptr;
}

// Taking memory a request at a time would leave it in patches that only moves could join again. So
// a stream takes what it has needed before, all at once. It takes no more than that, or streams
// that are busy together would rob each other in turn and the heap would grow each time.
void MissHandler::adopt_working_set(const Miss& miss) {
  Lane& lane = miss.lane;
  Bytes wanted = excess(lane.peak_live, lane.live);
  lane.index.for_each(0, [&](const Range* range) { wanted = excess(wanted, range->size); });
  if (wanted == 0) return;
  std::vector<Range*> ranges;
  store_.for_each_foreign(lane, [&](Range* range) {
    if (miss.may_take(*range)) ranges.push_back(range);
  });
  std::ranges::sort(ranges, {}, &Range::address);
  for (Range* const range : ranges) {
    if (wanted == 0) break;
    const Address end = std::min(
        range->end(), pager_.page_end(*range, range->address + std::min(wanted, range->size)));
    Range* const taken = store_.heap.cut(range, range->address, end);
    wanted = excess(wanted, taken->size);
    store_.heap.give(taken, lane, taken->epoch);
  }
}

Range* MissHandler::from_segment(Lock& lock, const Miss& miss) {
  if (store_.trim &&
      store_.tally.reserved + segments_.size_for(miss) > store_.tally.peak_reserved) {
    upkeep_.trim(lock, *miss.lane.stream);
  }
  return segments_.buy(lock, miss);
}

void MissHandler::out_of_memory(Lock& lock, Bytes requested, bool capturing,
                                const std::string& refusal) {
  Tally& tally = store_.tally;
  ++tally.out_of_memory_errors;
  Shortage shortage{.device = store_.device,
                    .request = requested,
                    .live = tally.allocated,
                    .cached = tally.cached(),
                    .pending = tally.pending,
                    .limit = store_.limit,
                    .device_total = store_.capacity,
                    .capturing = capturing,
                    .holders = holders_of(store_),
                    .refusal = refusal};
  store_.journal.note(Journal::Kind::kOutOfMemory, requested);
  const Unlocked asking(lock);
  attempt([&] {
    shortage.device_free = store_.device == kPinnedHost
                               ? host_memory().free
                               : store_.backend.free_memory(store_.device.index);
  });
  throw OutOfMemory(shortage);
}

}  // namespace tally
