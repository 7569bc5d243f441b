// Makes a trace of a PyTorch snapshot. The file has the state at the end and the entries that led
// to it, so the state at the start is worked out first, and played as the trace's first events.
#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "base/text.h"
#include "traces/readers/formats.h"
#include "traces/readers/snapshot_file.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace snapshot {
namespace {

using Entry = SnapshotFile::Entry;
using Action = Entry::Action;
using Block = SnapshotFile::Block;

constexpr Bytes kUnit = 512;

bool adds_memory(Action action) {
  return action == Action::kSegmentAlloc || action == Action::kSegmentMap;
}

bool returns_memory(Action action) {
  return action == Action::kSegmentFree || action == Action::kSegmentUnmap;
}

Block block_of(const Entry& entry) {
  return {{entry.address, round_up(entry.size, kUnit)}, entry.stack, entry.size, entry.stream};
}

/// Plays the entries of one device into the trace.
class GpuPlayer {
 public:
  GpuPlayer(std::uint64_t index, const SnapshotFile::Gpu& gpu, FilePlace& place,
            TraceBuilder& builder)
      : part_(concat("device ", index, ", entry")),
        gpu_(gpu),
        place_(place),
        builder_(builder),
        recording_(*builder.trace().recording),
        device_(builder.device(concat("cuda:", index))),
        free_(action_that_frees()) {
    rewind_segments();
    for (const auto& [key, holding] : held_.all()) recording_.changes.push_back({0, holding});
  }

  /// A block was live at the start if the first that is heard of its address is a free, or if it is
  /// live at the end and never heard of.
  void allocate_starting_blocks() {
    std::map<Address, Block> blocks = gpu_.live;
    for (const Entry& entry : std::views::reverse(gpu_.entries)) {
      if (entry.action == Action::kAlloc) blocks.erase(entry.address);
      if (entry.action == free_) blocks[entry.address] = block_of(entry);
    }
    for (const auto& [address, block] : blocks) allocate(block);
  }

  bool done() const { return next_ == gpu_.entries.size(); }
  std::uint64_t next_time() const { return gpu_.entries[next_].time; }

  void play_next(bool timed) {
    if (place_.part != part_) place_.part = part_;
    place_.number = next_;
    const Entry& entry = gpu_.entries[next_++];
    if (entry.action == Action::kOther) return;
    builder_.set_time(timed ? entry.time : builder_.trace().events.size());
    if (entry.action == Action::kAlloc) {
      allocate(block_of(entry));
    } else if (entry.action == free_) {
      free(entry);
    } else if (entry.action == Action::kOutOfMemory) {
      builder_
          .add_failure(
              {.size = entry.size, .stream = builder_.stream(entry.stream), .device = device_},
              entry.address == kUnlimited ? std::nullopt : std::optional(entry.address))
          .stack = entry.stack;
    } else if (adds_memory(entry.action) || returns_memory(entry.action)) {
      change_segments(adds_memory(entry.action));
    }
  }

  /// Takes the exact sizes of the last blocks from the segments, and checks that the two agree.
  void finish() {
    std::size_t matched = 0;
    for (const auto& [address, block] : gpu_.live) {
      const auto played = live_.find(address);
      if (played == live_.end() || played->second.size != block.requested) continue;
      ++matched;
      const std::uint32_t number = played->second.block;
      recording_.blocks[number].size = block.size;
      if (builder_.trace().stack_of(number) == 0) builder_.trace().set_stack(number, block.stack);
    }
    const std::size_t others = std::max(live_.size(), gpu_.live.size()) - matched;
    if (others == 0) return;
    builder_.trace().warnings.push_back(concat(
        "on ", builder_.trace().devices[device_], " the entries and the segments disagree on ",
        others, " of the blocks live at the end; the entries are followed"));
  }

 private:
  /// A block is reusable at free_completed, unless the recording was told to skip those.
  Action action_that_frees() const {
    const auto count = [&](Action it) {
      return std::ranges::count(gpu_.entries, it, &Entry::action);
    };
    const auto pending =
        std::ranges::count_if(gpu_.live, [](const auto& it) { return it.second.pending; });
    const bool skipped =
        count(Action::kFreeCompleted) == 0 && count(Action::kFreeRequested) > pending;
    return skipped ? Action::kFreeRequested : Action::kFreeCompleted;
  }

  /// Entries do not name a segment's pool, so it is carried back from the end.
  void rewind_segments() {
    for (const SnapshotFile::Segment& it : gpu_.segments) {
      if (held_.first_in(device_, it.address, it.size) != nullptr) {
        place_.fail(concat("two segments overlap at the address ", it.address));
      }
      held_.add({it.address, it.size, it.page, builder_.stream(it.stream), it.pool, device_});
    }
    for (const Entry& entry : std::views::reverse(gpu_.entries)) {
      if (!adds_memory(entry.action) && !returns_memory(entry.action)) continue;
      const bool paged =
          entry.action == Action::kSegmentMap || entry.action == Action::kSegmentUnmap;
      Holding holding{entry.address,
                      entry.size,
                      paged ? expandable_page(entry.size) : 0,
                      builder_.stream(entry.stream),
                      0,
                      device_};
      if (returns_memory(entry.action)) {
        held_.add(holding);
      } else if (const Holding* const later = held_.first_in(device_, entry.address)) {
        holding.pool = later->pool;
        held_.remove(holding);
      }
      changes_.push_back(holding);
    }
  }

  void change_segments(bool added) {
    const Holding holding = changes_.back();
    changes_.pop_back();
    added ? held_.add(holding) : held_.remove(holding);
    recording_.changes.push_back({builder_.trace().events.size(), holding, added});
  }

  void allocate(const Block& block) {
    const Holding* const segment = held_.first_in(device_, block.address);
    const TraceEvent event = builder_.allocate({.size = block.requested,
                                                .stream = builder_.stream(block.stream),
                                                .pool = pool(segment ? segment->pool : 0),
                                                .device = device_});
    if (!live_.emplace(block.address, event).second) {
      place_.fail(
          concat("the address ", block.address,
                 " is allocated again while it is live; were frees left out of the recording?"));
    }
    recording_.blocks.push_back({block.address, block.size});
    builder_.trace().set_stack(event.block, block.stack);
  }

  void free(const Entry& entry) {
    const auto block = live_.extract(entry.address);
    if (!block) place_.fail(concat("the address ", entry.address, " is freed twice"));
    builder_.free(block.mapped());
  }

  /// A trace's pool belongs to one device, and is created at its first use.
  std::uint32_t pool(std::uint32_t in_file) {
    if (in_file == 0) return 0;
    std::uint32_t& number = pools_[in_file];
    if (number == 0) number = builder_.create_pool(device_);
    return number;
  }

  const std::string part_;
  const SnapshotFile::Gpu& gpu_;
  FilePlace& place_;
  TraceBuilder& builder_;
  Recording& recording_;
  const std::uint8_t device_;
  const Action free_;
  std::size_t next_ = 0;
  Holdings held_;
  std::vector<Holding> changes_;  // of the entries to come, the next one last
  std::unordered_map<Address, TraceEvent> live_;
  std::map<std::uint32_t, std::uint32_t> pools_;
};

Trace read(Input& input) {
  SnapshotFile file(input);
  TraceBuilder builder(input.place());
  Trace& trace = builder.trace();
  trace.timed = file.timed;
  trace.recording.emplace();
  trace.stacks = std::move(file.stacks);

  std::vector<GpuPlayer> players;
  players.reserve(file.gpus.size());
  for (const auto& [index, gpu] : file.gpus)
    players.emplace_back(index, gpu, input.place(), builder);
  for (GpuPlayer& player : players) player.allocate_starting_blocks();
  trace.start = trace.events.size();

  for (;;) {
    GpuPlayer* first = nullptr;
    for (GpuPlayer& player : players) {
      if (!player.done() && (first == nullptr || player.next_time() < first->next_time())) {
        first = &player;
      }
    }
    if (first == nullptr) break;
    first->play_next(file.timed);
  }
  for (GpuPlayer& player : players) player.finish();
  if (file.under_tallyalloc)
    trace.ran_under = trace.recording->has_pages() ? RanUnder::kOurPages : RanUnder::kOurSegments;
  return builder.finish();
}

}  // namespace
}  // namespace snapshot

Trace read_snapshot(Input& input) {
  return snapshot::read(input);
}

}  // namespace tally
