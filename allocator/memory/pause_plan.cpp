#include "allocator/memory/pause_plan.h"

#include <algorithm>
#include <set>

#include "allocator/heap/pool.h"
#include "allocator/memory/page_plan.h"

namespace tally {
namespace {

bool is_on_device(const Range& range) {
  return range.state == RangeState::kFree || (range.is_block() && range.place == Place::kDevice);
}

void join_neighbours(PausedRuns& runs) {
  std::ranges::sort(runs, {}, &PausedRun::from);
  for (const PausedRun& run : std::exchange(runs, {})) extend(runs, run);
}

bool graph_may_use(const Extent& extent, Span span, const GraphMemory& graph_memory) {
  return is_graph_pool(extent) || graph_memory.keeps(span);
}

class PausePlanner {
 public:
  PausePlanner(Heap& heap, const GraphMemory& graph_memory, const PauseTarget& target,
               const Keeping& keeping)
      : graph_memory_(graph_memory),
        target_(target),
        keeping_(keeping),
        objects_(blocks_of_objects(heap, target)) {
    for (const Address address : keeping.blocks) {
      if (const Range* const block = heap.range_at(address)) kept_.insert(block->address);
    }
    if (keeping.droppable) droppable_.insert(keeping.droppable->begin(), keeping.droppable->end());
  }

  PausePlan plan(const Heap& heap, const PageTable& table) && {
    for (const auto& [base, extent] : heap.extents) {
      if (!extent.paged || extent.on_host) continue;
      for (const Range* it = extent.first; it != nullptr; it = it->after) {
        if (!is_meant(*it)) continue;
        if (is_on_device(*it)) take(*it);
        if (is_on_device(*it) || is_paused(*it)) add_pages_of(*it, table);
      }
    }
    join_neighbours(plan_.runs);
    return std::move(plan_);
  }

 private:
  bool is_meant(const Range& range) const {
    return target_.covers(range.extent->region) || objects_.contains(range.address);
  }

  bool keeps_block(const Range& block) const {
    if (keeping_.all || band_of(block.size) == kSmallBand || kept_.contains(block.address)) {
      return true;
    }
    return block.extent->region == nullptr && keeping_.droppable &&
           !droppable_.contains(block.address);
  }

  void take(const Range& range) {
    const Span span = range.span();
    plan_.runs.push_back({span, range.extent});
    if (range.state == RangeState::kLive) {
      if (keeps_block(range)) plan_.kept.push_back(span);
      if (const auto own = objects_.find(span.from); own != objects_.end())
        plan_.objects.insert(*own);
    } else if (keeping_.all || range.extent->band == kSmallBand) {
      const std::vector<Span> parts =
          is_graph_pool(*range.extent) ? std::vector{span} : graph_memory_.kept_parts(span);
      plan_.kept.insert(plan_.kept.end(), parts.begin(), parts.end());
    }
  }

  void add_pages_of(const Range& range, const PageTable& table) {
    const Address from = std::max(range.address, plan_.slices.empty() ? 0 : plan_.slices.back().to);
    if (from >= range.end()) return;
    table.for_each(table.span_at(from).from, range.end(),
                   [&](Address at, const PageTable::Page& page) {
                     add_page({at, at + page.size}, range);
                     return true;
                   });
  }

  // `inside` is any range that has a part of the page.
  void add_page(Span page, const Range& inside) {
    const Range* it = &inside;
    while (it->address > page.from) it = it->before;
    PausedRuns idle;
    bool goes = true;
    for (; goes && it != nullptr && it->address < page.to; it = it->after) {
      if (is_paused(*it) || is_meant(*it)) continue;
      idle.push_back({it->part_in(page), it->extent});
      goes =
          it->state == RangeState::kFree && !graph_may_use(*it->extent, idle.back(), graph_memory_);
    }
    if (goes) plan_.runs.insert(plan_.runs.end(), idle.begin(), idle.end());

    PausePlan::Slice* const last = plan_.slices.empty() ? nullptr : &plan_.slices.back();
    if (last != nullptr && last->to == page.from && last->goes == goes &&
        last->size() < kPauseSlice) {
      last->to = page.to;
    } else {
      plan_.slices.push_back({page, goes});
    }
  }

  const GraphMemory& graph_memory_;
  const PauseTarget& target_;
  const Keeping& keeping_;
  ObjectBlocks objects_;
  std::set<Address> kept_;
  std::set<Address> droppable_;
  PausePlan plan_;
};

/// The granules under the runs that have no page.
PausedRuns unmapped_parts(const PageTable& table, const PausedRuns& runs, Bytes granule) {
  PausedRuns parts;
  Address at = 0;
  for (const PausedRun& run : runs) {
    const Address to = round_up(run.to, granule);
    at = table.span_at(std::max(at, round_down(run.from, granule))).to;
    table.for_each(at, std::max(at, to), [&](Address start, const PageTable::Page& page) {
      if (at < start) parts.push_back({{at, start}, run.extent});
      at = start + page.size;
      return true;
    });
    if (at < to) parts.push_back({{std::exchange(at, to), to}, run.extent});
  }
  join_neighbours(parts);
  return parts;
}

}  // namespace

void extend(PausedRuns& runs, const PausedRun& run) {
  if (runs.empty() || runs.back().extent != run.extent || runs.back().to != run.from)
    runs.push_back(run);
  runs.back().to = run.to;
}

bool is_graph_pool(const Extent& extent) {
  return extent.pool != nullptr && !extent.pool->released && !extent.pool->is_plain();
}

ObjectBlocks blocks_of_objects(Heap& heap, const PauseTarget& target) {
  ObjectBlocks blocks;
  for (const PauseTarget::Object& object : target.objects) {
    for (const Address address : object.blocks) {
      const Range* const block = heap.range_at(address);
      if (block != nullptr && block->address == address && block->state == RangeState::kLive) {
        blocks.try_emplace(address, object.name);
      }
    }
  }
  return blocks;
}

PausePlan plan_pause(Heap& heap, const PageTable& table, const GraphMemory& graph_memory,
                     const PauseTarget& target, const Keeping& keeping) {
  return PausePlanner(heap, graph_memory, target, keeping).plan(heap, table);
}

ResumePlan plan_resume(Heap& heap, const PageTable& table, const GraphMemory& graph_memory,
                       const PauseTarget& target, const ObjectBlocks& earlier, Bytes granule) {
  const ObjectBlocks objects = blocks_of_objects(heap, target);
  const auto is_meant = [&](const Range& range) {
    if (target.covers(range.extent->region) || objects.contains(range.address)) return true;
    // A block that was freed while it was paused can no longer be named.
    return !target.objects.empty() && !range.is_block() && earlier.contains(range.address) &&
           graph_may_use(*range.extent, range.span(), graph_memory);
  };
  ResumePlan plan;
  for (auto& [base, extent] : heap.extents) {
    // Idle ranges come back with the blocks beside them.
    Span stretch;
    bool wanted = false;
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      const bool joins = is_paused(*it) && (!it->is_block() || is_meant(*it));
      if (joins) {
        stretch = {stretch.size() > 0 ? stretch.from : it->address, it->end()};
        wanted |= is_meant(*it);
      }
      if (joins && it->after != nullptr) continue;
      if (std::exchange(wanted, false)) plan.runs.push_back({stretch, &extent});
      stretch = {};
    }
  }

  const PausedRuns parts = unmapped_parts(table, plan.runs, granule);
  for (const PausedRun& part : parts) plan.missing += part.size();
  const Bytes largest = page_size_for_refill(plan.missing, granule);
  for (const PausedRun& part : parts) {
    for (Address at = part.from; at < part.to; at = plan.pages.back().to) {
      // A page that blocks share is smaller, as the one that stays longest pins all of it.
      const bool shared = heap.range_at(at)->end() - at < largest;
      const Bytes size = part.extent->band == kSmallBand ? granule
                         : shared                        ? round_up(largest / 2, granule)
                                                         : largest;
      plan.pages.push_back({at, std::min(at + size, part.to)});
    }
  }
  return plan;
}

}  // namespace tally
