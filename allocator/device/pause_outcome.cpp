#include "allocator/device/pause_outcome.h"

#include <absl/strings/str_join.h>

#include "base/text.h"

namespace tally {
namespace {

/// Less than this is no more than a few pages at the ends of blocks.
constexpr Bytes kWorthAWarning = 8 * kMiB;

/// A pool of segments ignores the region, but its blocks still have the tag.
Region region_of(const Range& block) {
  return block.extent->paged || block.tag == nullptr ? block.extent->region : block.tag->region;
}

}  // namespace

void PauseOutcome::add(Device device, const ModeChoice& mode, Heap& heap, const PausePlan& plan) {
  const ObjectBlocks objects = blocks_of_objects(heap, target_);
  Bytes in_segments = 0;
  for (const auto& [base, extent] : heap.extents) {
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      const bool live = it->state == RangeState::kLive;
      if (!live && (is_hole(it) || !is_graph_pool(extent))) continue;
      const Region region = live ? region_of(*it) : extent.region;
      const bool named = std::ranges::count(target_.regions, region) > 0;
      if (!named && !target_.all && !objects.contains(it->address)) {
        if (live && it->place == Place::kDevice) add_namesake(*it);
        continue;
      }
      if (!live && !extent.paged) continue;
      Found& found = named ? regions_[region] : others_;
      (!extent.paged    ? found.in_segments
       : extent.on_host ? found.overflowed
       : is_paused(*it) ? found.paused_before
                        : found.taken) += it->size;
      in_segments += extent.paged ? 0 : it->size;
    }
  }
  for (const PausePlan::Slice& slice : plan.slices) in_pages_ += slice.goes ? slice.size() : 0;
  if (in_segments == 0) return;

  on_devices_.push_back(concat(
      format_bytes(in_segments), " of live memory stays on ", to_string(device),
      ", as only pages can be paused and it is in segments (",
      mode.pages() || target_.only_regions() ? "those of a pool, or from a time when pages were off"
                                             : mode.reason,
      ")"));
}

void PauseOutcome::note_integrated(Device device) {
  on_devices_.push_back(
      concat(to_string(device),
             " shares the host's memory, so a pause that keeps the contents frees nothing"));
}

void PauseOutcome::add_namesake(const Range& block) {
  for (const Region region : target_.regions) {
    Tag tag = block.tag;
    while (tag != nullptr && tag->name != *region) tag = tag->parent;
    if (tag != nullptr) regions_[region].elsewhere += block.size;
  }
}

std::string PauseOutcome::why_nothing(const Found& found, std::string_view what,
                                      std::string_view if_empty) {
  if (found.taken + found.in_segments > 0) return "";
  return concat("The pause took nothing of ", what, ": ",
                found.paused_before > 0 ? "it is paused already"
                : found.overflowed > 0  ? "it has overflowed to host memory"
                                        : if_empty);
}

Paused PauseOutcome::result() const {
  std::vector<std::string> sentences = on_devices_;
  for (const Region region : target_.regions) {
    const Found found = regions_.contains(region) ? regions_.at(region) : Found{};
    sentences.push_back(
        found.elsewhere > 2 * (found.taken + found.paused_before) &&
                found.elsewhere >= kWorthAWarning
            ? concat(format_bytes(found.elsewhere), " with the tag ", quote(*region),
                     " stays on the device, as it is in an inner region or under a plain tag of "
                     "that name")
            : why_nothing(found, concat("the region ", quote(*region)),
                          "no block that was allocated inside it is live on the device. The likely "
                          "cause is that the tensors were moved there after the region had ended, "
                          "or by a thread that was running before it began"));
  }
  if (target_.all) {
    sentences.push_back(why_nothing(others_, "the device's memory", "no block is live"));
  } else if (!target_.objects.empty()) {
    const auto name = [](std::string* text, const PauseTarget::Object& it) {
      *text += printable(it.name);
    };
    sentences.push_back(why_nothing(others_, absl::StrJoin(target_.objects, ", ", name),
                                    "it has no tensor in tallyalloc's memory on the device"));
    if (in_pages_ < moved_ / 2 && moved_ - in_pages_ >= kWorthAWarning) {
      sentences.push_back(
          concat("Of ", format_bytes(moved_), " that was paused, only ", format_bytes(in_pages_),
                 " has gone back, as the rest shares pages with other tensors. Name "
                 "those too, or allocate these in a region"));
    }
  }
  std::erase(sentences, "");
  return {moved_, absl::StrJoin(sentences, ". ")};
}

}  // namespace tally
