#include "allocator/memory/paused_pages.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "allocator/memory/relocation.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {

void PausedPages::flag_pages(bool paused) {
  PageTable& table = pager_.table();
  for (const PausePlan::Slice& slice : pause_->slices) {
    table.for_each(slice.from, slice.to, [&](Address at, const PageTable::Page& /*page*/) {
      table.set_paused(at, paused && slice.goes);
      return true;
    });
  }
}

Bytes PausedPages::begin_pause(PausePlan plan) {
  heap_.reserve_cuts(plan.runs.size() + 1);
  pause_ = std::move(plan);
  objects_.merge(pause_->objects);
  flag_pages(true);
  Bytes live = 0;
  for (const PausedRun& run : pause_->runs) {
    for (Range* it = heap_.range_at(run.from); it != nullptr && it->address < run.to;
         it = it->after) {
      if (!it->is_block()) {
        it = heap_.cut(it, std::max(it->address, run.from), std::min(it->end(), run.to));
        heap_.list(it, Range::State::kSetAside);
        continue;
      }
      const bool kept = std::ranges::binary_search(pause_->kept, it->address, {}, &Span::from);
      journal_.publish(
          block_event(kept ? Journal::Kind::kPauseBlock : Journal::Kind::kDropBlock, *it));
      relocate(*it, Place::kPaused, journal_);
      live += it->state == Range::State::kLive ? it->size : 0;
    }
    budget_.remove_span(*run.extent, run.from, run.size());
  }
  return live;
}

void PausedPages::make_room() {
  copies_.make_room(pause_->kept);
}

void PausedPages::evict(const DevicePass& pass) {
  const std::vector<PausePlan::Slice>& slices = pause_->slices;
  if (!slices.empty()) copies_.queue_save(pass, slices.front());
  for (std::size_t i = 0; i < slices.size(); ++i) {
    copies_.wait(pass);
    if (i + 1 < slices.size()) copies_.queue_save(pass, slices[i + 1]);
    if (!slices[i].goes || !parks_) continue;
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    const DeviceUnlock unmapping(mutex_);
    pager_.table().park(slices[i].from, slices[i].to);
  }
}

void PausedPages::commit_pause(const DevicePass& pass) noexcept {
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    pager_.table().drop_parked();
    for (const PausePlan::Slice& slice : pause_->slices) {
      if (parks_ || !slice.goes) continue;
      const DeviceUnlock unmapping(mutex_);
      pager_.table().unmap_all(slice.from, slice.to);
    }
    attempt([this]() TALLY_REQUIRES(device_lock, mapping_lock) { pager_.release_unmapped(); });
  }
  copies_.accept_new();
  pause_.reset();
  prune(pass, false);
}

ResumePlan PausedPages::plan_resume(const PauseTarget& target) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  return tally::plan_resume(heap_, pager_.table(), graph_memory_, target, objects_,
                            pager_.granule());
}

void PausedPages::restore(const DevicePass& pass, ResumePlan plan) {
  if (plan.missing > budget_.room()) throw Error(Errc::kOutOfMemory, "above the limit");
  resume_ = std::move(plan);
  for (auto page = resume_->pages.cbegin(); page != resume_->pages.cend();) {
    const Address from = page->from;
    page = map_slice(page);
    copies_.queue_restore(pass, {from, std::prev(page)->to});
  }
  copies_.wait(pass);
}

PausedPages::PageCursor PausedPages::map_slice(PageCursor first) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  const Extent& extent = *heap_.range_at(first->from)->extent;
  Span slice{first->from, first->from};
  auto end = first;
  while (end != resume_->pages.end() && end->from == slice.to && slice.size() < kPauseSlice &&
         end->from < extent.base + extent.size) {
    slice.to = end++->to;
  }
  if (slice.size() > budget_.room()) throw Error(Errc::kOutOfMemory, "above the limit");

  const absl::Cleanup count = [this, start = backend_.now()]() TALLY_REQUIRES(
                                  device_lock, mapping_lock) { pager_.count_held(start); };
  const Budget::InFlight in_flight(budget_, slice.size());
  const DeviceUnlock calling(mutex_);
  for (; first != end; ++first) pager_.table().map_new(first->from, first->size());
  pager_.table().grant(slice.from, slice.size());
  return end;
}

Bytes PausedPages::commit_resume(const DevicePass& pass) noexcept {
  Bytes live = 0;
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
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
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    const absl::Cleanup release = [this]() TALLY_REQUIRES(device_lock, mapping_lock) {
      pager_.release_unmapped();
    };
    if (resume_) {
      const DeviceUnlock unmapping(mutex_);
      for (const Span& page : resume_->pages) pager_.table().unmap_or_throw(page.from, page.to);
    } else {
      {
        const DeviceUnlock mapping_again(mutex_);
        pager_.table().unpark();
      }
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
  return put_on_device(*heap_.range_at(run.from), run, heap_, journal_, streams_, budget_);
}

void PausedPages::forget(Span span) {
  copies_.forget(span);
  objects_.erase(objects_.lower_bound(span.from), objects_.lower_bound(span.to));
}

void PausedPages::prune(const DevicePass& pass, bool requested) noexcept {
  attempt([&]() TALLY_REQUIRES(device_lock) {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    const absl::Cleanup release = [this]() TALLY_REQUIRES(device_lock, mapping_lock) {
      pager_.release_unmapped();
    };
    for (const PausedRun& run : find_idle(requested)) give_up(run);
  });
  copies_.free_unused(pass);
}

PausedRuns PausedPages::find_idle(bool of_graphs_too) {
  PausedRuns idle;
  for (auto& [base, extent] : heap_.extents()) {
    if (extent.on_host || is_graph_pool(extent)) continue;
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      if (it->state != Range::State::kSetAside) continue;
      const bool kept = graph_memory_.keeps(*it);
      if (!kept) forget({it->address, it->end()});
      if (kept && !of_graphs_too) continue;
      if (idle.empty() || idle.back().extent != &extent || idle.back().to != it->address) {
        idle.push_back({{it->address}, &extent});
      }
      idle.back().to = it->end();
    }
  }
  return idle;
}

void PausedPages::give_up(const PausedRun& idle) {
  Span hole{round_up(idle.from, pager_.granule()), round_down(idle.to, pager_.granule())};
  if (hole.from < hole.to) {
    hole = clear_of_pages(hole);
    heap_.reserve_cuts(2);
    forget(hole);
  }
  // These go by address, as a range that merges takes over the nodes of its neighbours.
  for (Address from = hole.from; from < hole.to;) {
    Range* const range = heap_.range_at(from);
    const Address to = std::min(range->end(), hole.to);
    heap_.make_hole(heap_.cut(range, std::exchange(from, to), to));
  }
  for (Address from = idle.from; from < idle.to;) {
    const Range& range = *heap_.range_at(from);
    const PausedRun rest{{range.address, range.end()}, idle.extent};
    from = rest.to;
    if (range.state == Range::State::kSetAside && is_mapped(rest)) unmark(rest);
  }
}

bool PausedPages::is_mapped(Span span) {
  const PageTable& table = pager_.table();
  while (span.from < span.to) {
    const PageTable::Page* const page = table.page_around(span.from);
    if (page == nullptr) return false;
    span.from = table.start_of(span.from) + page->size;
  }
  return true;
}

Span PausedPages::clear_of_pages(Span idle) {
  PageTable& table = pager_.table();
  if (const PageTable::Page* const first = table.page_around(idle.from)) {
    const Address start = table.start_of(idle.from);
    if (start < idle.from) idle.from = std::min(start + first->size, idle.to);
  }
  if (table.page_around(idle.to) != nullptr) idle.to = std::max(table.start_of(idle.to), idle.from);
  const DeviceUnlock unmapping(mutex_);
  return {table.unmap_all(idle.from, idle.to), idle.to};
}

std::string PausedPages::names() const {
  std::set<std::string> names;
  for (const auto& [base, extent] : heap_.extents()) {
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
