// Reads the CSV trace format of docs/traces.md.
#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "traces/format.h"
#include "traces/readers/formats.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;

enum Column : std::uint8_t {
  kTime,
  kOp,
  kId,
  kSize,
  kStream,
  kDevice,
  kPool,
  kRegion,
  kTag,
  kLine
};
constexpr std::array<std::string_view, 10> kNames{"time_us", "op",   "id",     "size", "stream",
                                                  "device",  "pool", "region", "tag",  "line"};

/// Undoes trace_cell(). A percent sign with no two hexadecimal digits after it stands for itself.
std::string decoded(std::string_view cell) {
  std::string name;
  for (std::size_t i = 0; i < cell.size(); ++i) {
    std::uint8_t byte = 0;
    const bool coded =
        cell[i] == '%' && i + 2 < cell.size() &&
        std::from_chars(&cell[i + 1], &cell[i + 1] + 2, byte, 16).ptr == &cell[i + 1] + 2;
    name += coded ? static_cast<char>(byte) : cell[i];
    i += coded ? 2 : 0;
  }
  return name;
}

class Parser {
 public:
  explicit Parser(CsvTable& table) : table_(table), builder_(table.place()) {}

  Trace parse() && {
    FilePlace title{table_.place().file};
    for (const std::string& line : table_.titles()) {
      ++title.line;
      check_version(line, title);
      if (const std::size_t at = line.find(kTraceOrigin); at != line.npos) {
        builder_.trace().ran_under =
            line.find("pages", at) != line.npos ? RanUnder::kOurPages : RanUnder::kOurSegments;
      }
    }
    while (table_.next()) parse_row();
    return builder_.finish();
  }

 private:
  struct Block {
    std::size_t allocation = 0;  // its latest event of that kind
    std::uint32_t region = 0;
    bool paused = false;
  };
  using Blocks = std::unordered_map<std::uint64_t, Block>;  // by id

  static void check_version(std::string_view line, const FilePlace& place) {
    if (line.starts_with('"')) line.remove_prefix(1);
    if (!line.starts_with(kTraceMark)) return;
    line.remove_prefix(kTraceMark.size());
    const std::string_view version = line.substr(0, line.find_first_of(",;|\t\" "));
    if (const int number = parse_number<int>(version).value_or(0);
        number < 1 || number > kTraceVersion) {
      place.fail(concat("trace format ", quote(version), " is unknown; this tallyalloc reads 1 to ",
                        kTraceVersion, ", so try a newer one"));
    }
  }

  void parse_row() {
    const std::size_t word = table_.one_of(kOp, kOpNames);
    builder_.set_time(table_.number(kTime));
    if (word > static_cast<std::size_t>(Op::kBringBack)) return parse_other(kOpNames[word]);
    const auto op = static_cast<Op>(word);
    switch (op) {
      case Op::kAlloc:
        return parse_alloc();
      case Op::kFree:
      case Op::kRecordStream:
        return parse_use(op);
      case Op::kStep:
        return builder_.add({.op = op});
      case Op::kRelease:
      case Op::kBringBack:
        return builder_.add({.device = device(), .op = op});
      case Op::kPoolCreate:
        if (!pools_.emplace(pool_key(), builder_.create_pool(device())).second) {
          table_.fail(concat("pool ", table_.number(kPool), " already exists"));
        }
        return;
      case Op::kPoolRelease:
        builder_.add({.pool = pool(), .device = device(), .op = op});
        released_pools_.insert(pools_.extract(pool_key()).mapped());
    }
  }

  void parse_other(std::string_view op) {
    Trace& trace = builder_.trace();
    if (op == "limit") {
      limits_[device()] = table_.number(kSize);
    } else if (op == "fail") {
      FailedRequest& failure = builder_.add_failure(
          {.size = table_.number(kSize), .stream = stream(), .device = device()}, {});
      failure.stack = stack();
      if (const auto limit = limits_.find(device()); limit != limits_.end())
        failure.room = limit->second;
    } else if (op == "begin") {
      trace.start = trace.events.size();
    } else if (op != "pause" && op != "drop" && op != "resume") {
      parse_note(op);
    } else if (table_.text(kId).empty()) {
      set_region_paused(op != "resume");
    } else {
      set_paused(live_block()->second, op != "resume");
    }
  }

  void parse_note(std::string_view op) {
    const bool has_id = op == "neighbour" || op == "process" || op == "rank" || op == "worker";
    const bool has_size = op != "keeper" && op != "rank" && op != "worker";
    const auto number = [this](Column column, bool wanted) {
      return wanted ? std::optional(table_.number(column)) : std::nullopt;
    };
    const Note note{op, number(kId, has_id), number(kSize, has_size),
                    decoded(table_.text(kRegion))};
    if (note.size > TraceBuilder::kMostLive)
      table_.fail(concat("the size of ", op, " is over 2^56"));
    builder_.trace().notes.push_back({note, stack(), device()});
  }

  /// The number of the row's tag and line, or 0 if it has neither.
  std::uint32_t stack() {
    const std::string_view tag = table_.text(kTag);
    const std::string_view line = table_.text(kLine);
    if (tag.empty() && line.empty()) return 0;
    std::vector<Stacks::Stack>& stacks = builder_.trace().stacks.stacks;
    const auto [entry, added] = stacks_.try_emplace(concat(tag, "\n", line), stacks.size());
    if (added) {
      Stacks::Stack it{.tag = decoded(tag), .line = decoded(line)};
      it.site = concat(tag.empty() ? "" : quote(it.tag), tag.empty() || line.empty() ? "" : " at ",
                       printable(it.line));
      stacks.push_back(std::move(it));
    }
    return entry->second;
  }

  void parse_alloc() {
    const std::uint64_t id = table_.number(kId);
    if (!live_.emplace(id, Block{builder_.trace().events.size(), region()}).second) {
      table_.fail(concat("id ", id, " is allocated again while it is live"));
    }
    builder_.trace().set_stack(builder_.trace().blocks, stack());
    builder_.allocate({.size = table_.number(kSize),
                       .stream = stream(),
                       .pool = table_.text(kPool).empty() ? 0 : pool(),
                       .device = device()});
  }

  Blocks::iterator live_block() {
    const auto block = live_.find(table_.number(kId));
    if (block == live_.end()) {
      table_.fail(concat(table_.text(kOp), " of id ", table_.number(kId),
                         ", which was never allocated or is already freed"));
    }
    return block;
  }

  void parse_use(Op op) {
    const auto block = live_block();
    if (!block->second.paused) {
      const TraceEvent allocation = builder_.trace().events[block->second.allocation];
      op == Op::kFree ? builder_.free(allocation) : builder_.record_stream(allocation, stream());
    }
    if (op == Op::kFree) live_.erase(block);
  }

  // So that any allocator can replay it, a pause frees a block, and a resume allocates it again.
  void set_paused(Block& block, bool paused) {
    if (std::exchange(block.paused, paused) == paused) return;
    Trace& trace = builder_.trace();
    TraceEvent allocation = trace.events[block.allocation];
    if (paused) return builder_.free(allocation);
    if (released_pools_.contains(allocation.pool)) allocation.pool = 0;
    block.allocation = trace.events.size();
    trace.set_stack(trace.blocks, trace.stack_of(allocation.block));
    builder_.allocate(allocation);
  }

  // Version 3 has one row for all the blocks of a region, and for the release.
  void set_region_paused(bool paused) {
    const std::vector<TraceEvent>& events = builder_.trace().events;
    const std::uint8_t on = device();
    const std::uint32_t chosen = region();
    std::vector<Block*> blocks;
    for (auto& [id, it] : live_) {
      const bool meant = events[it.allocation].device == on && (chosen == 0 || it.region == chosen);
      if (meant && it.paused != paused) blocks.push_back(&it);
    }
    std::ranges::sort(blocks, {}, &Block::allocation);
    for (Block* const block : blocks) set_paused(*block, paused);
    if (paused) builder_.add({.device = on, .op = Op::kRelease});
  }

  /// 0 is none.
  std::uint32_t region() {
    const std::string_view name = table_.text(kRegion);
    if (name.empty()) return 0;
    return regions_.try_emplace(std::string(name), regions_.size() + 1).first->second;
  }

  std::uint32_t stream() { return builder_.stream(table_.number(kStream)); }

  std::uint8_t device() {
    return builder_.device(table_.has(kDevice) ? lower(table_.required(kDevice)) : "");
  }

  std::pair<std::uint8_t, std::uint64_t> pool_key() { return {device(), table_.number(kPool)}; }

  std::uint32_t pool() {
    const auto found = pools_.find(pool_key());
    if (found == pools_.end()) {
      table_.fail(concat("pool ", table_.number(kPool),
                         " was never created on this device, or is released"));
    }
    return found->second;
  }

  CsvTable& table_;
  TraceBuilder builder_;
  Blocks live_;
  std::map<std::string, std::uint32_t> regions_;
  std::unordered_map<std::string, std::uint32_t> stacks_;
  std::map<std::uint8_t, Bytes> limits_;
  std::set<std::uint32_t> released_pools_;
  std::map<std::pair<std::uint8_t, std::uint64_t>, std::uint32_t> pools_;
};

}  // namespace

const CsvColumns kTraceColumns{kNames, 5};

Trace read_csv_trace(CsvTable& table) {
  return Parser(table).parse();
}

}  // namespace tally
