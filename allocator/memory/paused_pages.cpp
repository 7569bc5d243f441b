#include "allocator/memory/paused_pages.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "allocator/streams/block_event.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {

void PausedPages::flag_pages(bool paused) {
  PageTable& table = memory_.table;
  for (const PausePlan::Slice& slice : pause_->slices) {
    table.for_each(slice.from, slice.to,
                   [&](Address at, const auto& /*page*/) TALLY_REQUIRES(mapping_lock) {
                     table.set_paused(at, paused && slice.goes);
                     return true;
                   });
  }
}

Bytes PausedPages::begin_pause(PausePlan plan) {
  memory_.heap.reserve_cuts(plan.runs.size() + 1);
  pause_ = std::move(plan);
  objects_.merge(pause_->objects);
  flag_pages(true);
  Bytes live = 0;
  for (const PausedRun& run : pause_->runs) {
    for (Range* it = memory_.heap.range_at(run.from); it != nullptr && it->address < run.to;
         it = it->after) {
      if (!it->is_block()) {
        const Span part = it->part_in(run);
        it = memory_.heap.cut(it, part.from, part.to);
        memory_.heap.list(it, RangeState::kSetAside);
        continue;
      }
      const bool kept = std::ranges::binary_search(pause_->kept, it->address, {}, &Span::from);
      memory_.journal.publish(
          block_event(kept ? Journal::Kind::kPauseBlock : Journal::Kind::kDropBlock, *it));
      memory_.relocate(*it, Place::kPaused);
      live += it->state == RangeState::kLive ? it->size : 0;
    }
    memory_.remove_span(*run.extent, run);
  }
  return live;
}

void PausedPages::evict(const DevicePass& pass, std::uint64_t peers) {
  const std::vector<PausePlan::Slice>& slices = pause_->slices;
  if (slices.empty()) return;
  streams_.fences.synchronize(pass, peers);
  copies_.queue(pass, slices.front(), Direction::kToPinned);
  for (std::size_t i = 0; i < slices.size(); ++i) {
    copies_.wait(pass);
    if (i + 1 < slices.size()) copies_.queue(pass, slices[i + 1], Direction::kToPinned);
    if (!slices[i].goes || !parks_) continue;
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    with_table([&](PageTable& it) { it.park(slices[i].from, slices[i].to); });
  }
}

void PausedPages::commit_pause(const DevicePass& pass) noexcept {
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    memory_.table.drop_parked();
    for (const PausePlan::Slice& slice : pause_->slices) {
      if (parks_ || !slice.goes) continue;
      with_table([&](PageTable& it) { it.unmap_all(slice.from, slice.to); });
    }
    attempt([this]() TALLY_BOTH_LOCKS { memory_.release_unmapped(); });
  }
  copies_.accept_new();
  pause_.reset();
  forget_freed(pass, false);
}

ResumePlan PausedPages::plan_resume(const PauseTarget& target) {
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  return tally::plan_resume(memory_.heap, memory_.table, streams_.graphs, target, objects_,
                            memory_.granule);
}

void PausedPages::restore(const DevicePass& pass, ResumePlan plan) {
  if (plan.missing > memory_.room()) throw Error(Errc::kOutOfMemory, "above the limit");
  resume_ = std::move(plan);
  for (auto page = resume_->pages.cbegin(); page != resume_->pages.cend();) {
    const Address from = page->from;
    page = map_slice(page);
    copies_.queue(pass, {from, std::prev(page)->to}, Direction::kFromPinned);
  }
  copies_.wait(pass);
}

PausedPages::PageCursor PausedPages::map_slice(PageCursor first) {
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  const Extent& extent = *memory_.heap.range_at(first->from)->extent;
  Span slice{first->from, first->from};
  auto end = first;
  while (end != resume_->pages.end() && end->from == slice.to && slice.size() < kPauseSlice &&
         end->from < extent.base + extent.size) {
    slice.to = end++->to;
  }
  if (slice.size() > memory_.room()) throw Error(Errc::kOutOfMemory, "above the limit");

  memory_.map_pages(slice.size(), [&]() TALLY_REQUIRES(mapping_lock) {
    for (; first != end; ++first) memory_.table.map_new(first->from, first->size());
    memory_.table.grant(slice.from, slice.size());
  });
  return end;
}

Bytes PausedPages::commit_resume(const DevicePass& pass) noexcept {
  Bytes live = 0;
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    for (const PausedRun& run : resume_->runs) live += unmark(run);
  }
  resume_.reset();
  copies_.free_unused(pass);
  return live;
}

void PausedPages::undo(const DevicePass& pass) {
  copies_.wait(pass);
  if (!is_open()) return;
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    const absl::Cleanup release = [this]() TALLY_BOTH_LOCKS { memory_.release_unmapped(); };
    if (resume_) {
      for (const Span& page : resume_->pages) {
        with_table([&](PageTable& it) { it.unmap_or_throw(page.from, page.to); });
      }
    } else {
      with_table([](PageTable& it) { it.unpark(); });
      flag_pages(false);
      for (const PausedRun& run : pause_->runs) unmark(run);
    }
  }
  pause_.reset();
  resume_.reset();
  copies_.drop_new();
  copies_.free_unused(pass);
}

// A copy lies inside one range, so none has to be cut in two here.
Bytes PausedPages::unmark(const PausedRun& run) noexcept {
  forget(run);
  return memory_.put_on_device(run, streams_.table);
}

void PausedPages::forget(Span span) {
  copies_.forget(span);
  objects_.erase(objects_.lower_bound(span.from), objects_.lower_bound(span.to));
}

void PausedPages::forget_freed(const DevicePass& pass, bool requested) noexcept {
  attempt([&]() TALLY_REQUIRES(device_lock) {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    const absl::Cleanup release = [this]() TALLY_BOTH_LOCKS { memory_.release_unmapped(); };
    for (const PausedRun& run : find_idle(requested)) give_up(run);
  });
  copies_.free_unused(pass);
}

PausedRuns PausedPages::find_idle(bool of_graphs_too) {
  PausedRuns idle;
  for (auto& [base, extent] : memory_.heap.extents) {
    if (extent.on_host || is_graph_pool(extent)) continue;
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      if (it->state != RangeState::kSetAside) continue;
      const bool kept = streams_.graphs.keeps(it->span());
      if (!kept) forget(it->span());
      if (!kept || of_graphs_too) extend(idle, {it->span(), &extent});
    }
  }
  return idle;
}

void PausedPages::give_up(const PausedRun& idle) {
  Span hole{round_up(idle.from, memory_.granule), round_down(idle.to, memory_.granule)};
  if (hole.from < hole.to) {
    hole = memory_.table.whole_pages_in(hole);
    hole.from = with_table([&](PageTable& it) { return it.unmap_all(hole.from, hole.to); });
    memory_.heap.reserve_cuts(2);
    forget(hole);
  }
  // These go by address, as a range that merges takes over the nodes of its neighbours.
  for (Address from = hole.from; from < hole.to;) {
    Range* const range = memory_.heap.range_at(from);
    const Address to = std::min(range->end(), hole.to);
    memory_.heap.make_hole(memory_.heap.cut(range, std::exchange(from, to), to));
  }
  for (Address from = idle.from; from < idle.to;) {
    const Range& range = *memory_.heap.range_at(from);
    const PausedRun rest{range.span(), idle.extent};
    from = rest.to;
    if (range.state == RangeState::kSetAside && is_mapped(rest)) unmark(rest);
  }
}

bool PausedPages::is_mapped(Span span) const {
  for (Span page{span.from, span.from}; page.to < span.to;) {
    page = memory_.table.span_at(page.to);
    if (page.size() == 0) return false;
  }
  return true;
}

std::string PausedPages::names() const {
  std::set<std::string> names;
  for (const auto& [base, extent] : memory_.heap.extents) {
    bool any_unnamed = false;
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      if (!is_paused(*it)) continue;
      const auto object = objects_.find(it->address);
      if (object != objects_.end()) names.insert(printable(object->second));
      any_unnamed |= object == objects_.end() && (it->is_block() || is_graph_pool(extent));
    }
    if (!any_unnamed) continue;
    names.insert(extent.region != nullptr ? quote(*extent.region) : "memory outside the regions");
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace tally
