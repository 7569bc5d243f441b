#include "allocator/memory/paused_pages.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "allocator/memory/relocation.h"
#include "base/attempt.h"

namespace tally {
namespace {

/// One slice is copied while the next is being mapped, or the last is being unmapped.
constexpr Bytes kSlice = 256 * kMiB;

bool is_on_device(const Range& range) {
  return range.state == Range::State::kFree || (range.is_block() && range.place == Place::kDevice);
}

bool is_paused(const Range& range) {
  return range.state == Range::State::kSetAside || range.place == Place::kPaused;
}

/// A graph also touches the idle memory of its pool.
bool may_be_in_a_graph(const Extent& extent) {
  return extent.pool != nullptr && extent.pool->references > 0 && !extent.pool->is_plain();
}

}  // namespace

PausedPages::Runs PausedPages::runs_of(Region region, bool (*belongs)(const Range&)) {
  Runs runs;
  for (auto& [base, extent] : heap_.extents()) {
    if (!extent.paged || extent.on_host || (region != nullptr && extent.region != region)) continue;
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      if (!belongs(*range)) continue;
      if (range->before == nullptr || !belongs(*range->before)) {
        runs.push_back({{range->address}, &extent});
      }
      runs.back().to = range->end();
    }
  }
  return runs;
}

PausedPages::Runs PausedPages::paused(Region region) {
  return runs_of(region, is_paused);
}

PausedPages::Batch PausedPages::plan(Region region) {
  Batch batch{runs_of(region, is_on_device)};
  for (const Run& run : batch.runs) {
    const Range& first = *heap_.range_at(run.from);
    for (const Range* it = &first; it != nullptr && it->address < run.to; it = it->after) {
      if (it->state != Range::State::kLive) continue;
      batch.blocks.push_back({it->address, it->end()});
      batch.live += it->size;
    }
    for (Address at = run.from; at < run.to; at = batch.slices.back().to) {
      batch.slices.push_back({at, pager_.page_end(first, std::min(at + kSlice, run.to))});
    }
  }
  return batch;
}

void PausedPages::flag_pages(Span span, bool paused) {
  PageTable& table = pager_.table();
  table.for_each(span.from, span.to, [&](Address at, const PageTable::Page& /*page*/) {
    table.set_paused(at, paused);
    return true;
  });
}

void PausedPages::mark(const Batch& batch) {
  for (const Run& run : batch.runs) {
    for (Range* it = heap_.range_at(run.from); it != nullptr && it->address < run.to;
         it = it->after) {
      if (it->is_block()) {
        it->place = Place::kPaused;
        journal_.count_relocation(Place::kDevice, Place::kPaused, it->size);
      } else {
        heap_.unlist(it);
        heap_.list(it, Range::State::kSetAside);
      }
    }
    flag_pages(run, true);
    budget_.remove_span(*run.extent, run.from, run.size());
  }
}

void PausedPages::cancel(const DevicePass& pass, const Batch& batch) {
  unmark(pass, batch.runs);
}

void PausedPages::evict(const DevicePass& pass, const Batch& batch) {
  const std::vector<Span>& slices = batch.slices;
  if (!slices.empty()) copies_.queue_save(pass, slices.front());
  for (std::size_t i = 0; i < slices.size(); ++i) {
    copies_.wait(pass);
    copies_.note_saved(slices[i]);
    if (i + 1 < slices.size()) copies_.queue_save(pass, slices[i + 1]);
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    const absl::Cleanup release = [this]() TALLY_REQUIRES(device_lock, mapping_lock) {
      pager_.release_unmapped();
    };
    const DeviceUnlock unmapping(mutex_);
    pager_.table().unmap_or_throw(slices[i].from, slices[i].to);
  }
}

Bytes PausedPages::mapped_in(Span span) {
  Bytes mapped = 0;
  pager_.table().for_each(span.from, span.to, [&](Address /*at*/, const PageTable::Page& page) {
    mapped += page.size;
    return true;
  });
  return mapped;
}

Bytes PausedPages::missing(const Runs& runs) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  Bytes bytes = 0;
  for (const Run& run : runs) bytes += run.size() - mapped_in(run);
  return bytes;
}

Bytes PausedPages::restore(const DevicePass& pass, const Runs& runs) {
  const Bytes needed = missing(runs);
  if (needed > budget_.room()) throw Error(Errc::kOutOfMemory, "above the limit");
  const Bytes largest_page = page_size_for_refill(needed, pager_.granule());
  std::vector<Span> created;
  try {
    for (const Run& run : runs) {
      for (Address at = run.from; at < run.to;) {
        const Span slice{at, map_slice(run, at, largest_page, created)};
        copies_.queue_restore(pass, slice);
        at = slice.to;
      }
    }
    copies_.wait(pass);
  } catch (...) {
    unmap_again(pass, created);
    throw;
  }
  return unmark(pass, runs);
}

Address PausedPages::map_slice(const Run& run, Address from, Bytes largest_page,
                               std::vector<Span>& created) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  PageTable& table = pager_.table();
  const Bytes granule = pager_.granule();
  std::vector<Span> pages;
  Bytes size = 0;
  Address at = from;
  while (at < run.to && at - from < kSlice) {
    if (const PageTable::Page* const kept = table.find(at)) {
      at += kept->size;
      continue;
    }
    // A page that blocks share is smaller, as the one that stays longest pins all of it.
    const bool shared = heap_.range_at(at)->end() - at < largest_page;
    const Bytes wanted = run.extent->band == kSmallBand ? granule
                         : shared                       ? round_up(largest_page / 2, granule)
                                                        : largest_page;
    Span page{at, std::min(at + wanted, run.to)};
    table.for_each(page.from, page.to, [&](Address kept, const PageTable::Page& /*page*/) {
      page.to = kept;
      return false;
    });
    pages.push_back(page);
    size += page.size();
    at = page.to;
  }
  if (size > budget_.room()) throw Error(Errc::kOutOfMemory, "above the limit");

  const absl::Cleanup count = [this, start = backend_.now()]() TALLY_REQUIRES(
                                  device_lock, mapping_lock) { pager_.count_held(start); };
  const Budget::InFlight in_flight(budget_, size);
  const DeviceUnlock calling(mutex_);
  for (const Span& page : pages) {
    created.push_back(page);
    table.map_new(page.from, page.size());
  }
  table.grant(from, at - from);
  return at;
}

// If the wait fails, copies may still be running, so the pages stay.
void PausedPages::unmap_again(const DevicePass& pass, const std::vector<Span>& created) {
  const bool idle = attempt([&]() TALLY_REQUIRES(device_lock) { copies_.wait(pass); });
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  if (idle) {
    const DeviceUnlock unmapping(mutex_);
    for (const Span& page : created) pager_.table().unmap_all(page.from, page.to);
  }
  pager_.release_unmapped();
}

Bytes PausedPages::unmark(const DevicePass& pass, const Runs& runs) {
  Bytes live = 0;
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    for (const Run& run : runs) {
      flag_pages(run, false);
      live += put_on_device(*heap_.range_at(run.from), run, heap_, journal_, streams_, budget_);
    }
    forget_spent_copies();
  }
  copies_.free_unused(pass);
  return live;
}

void PausedPages::forget_spent_copies() {
  copies_.forget_if([this](Address block) TALLY_REQUIRES(device_lock) {
    return heap_.range_at(block)->place != Place::kPaused;
  });
}

// Once the mapping lock is let go, another block may get a new hole. So the copies go before that.
void PausedPages::prune(const DevicePass& pass, const GraphMemory* spared) {
  if (!attempt([&]() TALLY_REQUIRES(device_lock) { copies_.wait(pass); })) return;
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    attempt([&]() TALLY_REQUIRES(device_lock, mapping_lock) {
      for (const Run& run : paused(nullptr)) {
        if (!may_be_in_a_graph(*run.extent)) make_holes_of_idle_pages(run, spared);
      }
    });
    forget_spent_copies();
    pager_.release_unmapped();
  }
  copies_.free_unused(pass);
}

void PausedPages::make_holes_of_idle_pages(const Run& run, const GraphMemory* spared) {
  const auto is_idle = [&](const Range* it) {
    return it && it->state == Range::State::kSetAside && (spared == nullptr || !spared->keeps(*it));
  };
  for (Address at = run.from; at < run.to;) {
    const Range* last = heap_.range_at(at);
    while (is_idle(last) && is_idle(last->after)) last = last->after;
    Span idle{round_up(at, pager_.granule()), round_down(last->end(), pager_.granule())};
    at = last->end();
    if (!is_idle(last) || idle.from >= idle.to) continue;
    idle = clear_of_pages(idle);
    heap_.reserve_cuts(2);
    // This goes by address, as a new hole takes over the nodes of its neighbours.
    for (Address from = idle.from; from < idle.to;) {
      Range* const range = heap_.range_at(from);
      const Address to = std::min(range->end(), idle.to);
      heap_.make_hole(heap_.cut(range, std::exchange(from, to), to));
    }
  }
}

Span PausedPages::clear_of_pages(Span idle) {
  PageTable& table = pager_.table();
  if (const PageTable::Page* const first = table.page_around(idle.from)) {
    const Address start = table.start_of(idle.from);
    if (start < idle.from) idle.from = std::min(start + first->size, idle.to);
  }
  if (table.page_around(idle.to) != nullptr) idle.to = std::max(table.start_of(idle.to), idle.from);
  if (idle.size() == 0 || mapped_in(idle) == 0) return idle;
  const DeviceUnlock unmapping(mutex_);
  return {table.unmap_all(idle.from, idle.to), idle.to};
}

}  // namespace tally
