#include "traces/readers/snapshot_file.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "base/text.h"
#include "traces/readers/pickle.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace {

using Value = Pickle::Value;
using Action = SnapshotFile::Entry::Action;

// In the order of Action.
constexpr std::array<std::string_view, 8> kActions{
    "alloc",        "free_requested", "free_completed", "segment_alloc",
    "segment_free", "segment_map",    "segment_unmap",  "oom"};

constexpr Bytes kHighestAddress = Bytes{1} << 62;
constexpr Bytes kLargestSegment = 16 * kTiB;
constexpr std::size_t kDeepestStack = 64;
constexpr std::size_t kLongestName = 400;

/// Turns lists of frames into Stacks. A recording has the interpreter's and the allocator's own C++
/// frames around the program's, so where a stack has Python frames, only those are kept.
class StackReader {
 public:
  StackReader(const Pickle& pickle, Stacks& stacks) : pickle_(pickle), stacks_(stacks) {}

  std::uint32_t read(Value list) {
    const std::size_t count = pickle_.size(list);
    if (count == 0) return 0;
    const auto [known, added] = by_object_.try_emplace(list.payload());
    if (!added) return known->second;
    std::vector<std::uint32_t> frames;
    Origin best = Origin::kRecorder;
    for (std::size_t i = 0; i < count; ++i) {
      frames.push_back(frame(pickle_.at(list, i)));
      best = std::max(best, origins_[frames.back()]);
    }
    const Origin least = best < Origin::kFramework ? Origin::kNative : Origin::kFramework;
    std::erase_if(frames, [&](std::uint32_t it) { return origins_[it] < least; });
    if (frames.empty()) return 0;
    const std::uint32_t site =
        *std::ranges::find(frames, best, [&](std::uint32_t it) { return origins_[it]; });
    frames.resize(std::min(frames.size(), kDeepestStack));
    const auto [stack, is_new] = by_frames_.try_emplace(frames, stacks_.stacks.size());
    if (is_new) stacks_.stacks.push_back({frames, sites_[site]});
    return known->second = stack->second;
  }

 private:
  /// From the least telling to the most.
  enum class Origin : std::uint8_t {
    kRecorder,
    kNative,
    kBackward,
    kFramework,
    kLibrary,
    kProgram
  };

  static Origin origin(std::string_view name, std::string_view file) {
    const auto in = [](std::string_view text, std::string_view part) {
      return text.find(part) != text.npos;
    };
    // Code that a C++ compiler has read from a pipe, as our adapter is, also has the file <stdin>.
    if (file.ends_with(".py") || (file.starts_with('<') && !in(name, "::") && !in(name, "("))) {
      if (in(file, "/torch/") || in(file, "/tallyalloc/_")) return Origin::kFramework;
      const bool library =
          in(file, "-packages/") || in(file, "/lib/python3") || file.starts_with("<frozen");
      return library ? Origin::kLibrary : Origin::kProgram;
    }
    const bool recorder = name.empty() || in(name, "torch::unwind") ||
                          in(name, "gather_with_cpp") || in(name, "CapturedTraceback") ||
                          in(name, "CUDACachingAllocator") || in(name, "tally::");
    if (recorder) return Origin::kRecorder;
    // The backward pass runs on threads that have no Python frames.
    return in(name, "Backward") && in(name, "::apply") ? Origin::kBackward : Origin::kNative;
  }

  std::uint32_t frame(Value dict) {
    const std::uint64_t object = dict.kind() == Pickle::Kind::kDict ? dict.payload() + 1 : 0;
    const auto [known, added] = frames_by_object_.try_emplace(object);
    if (!added) return known->second;
    const auto field = [&](std::string_view key) {
      return pickle_.find(dict, key).value_or(Value());
    };
    const std::string_view name = pickle_.text(field("name")).substr(0, kLongestName);
    std::string_view file = pickle_.text(field("filename"));
    file.remove_prefix(excess(file.size(), kLongestName));
    const std::uint64_t line = pickle_.integer(field("line")).value_or(0);
    const auto spell = [&](std::string_view function, std::string_view path) {
      return printable(
          concat(function, file.empty() || file == "??" ? "" : concat(" (", path, ":", line, ")")));
    };
    const std::string text = spell(name, file);
    const auto [frame, is_new] = frames_by_text_.try_emplace(text, stacks_.frames.size());
    if (is_new) {
      stacks_.frames.push_back(text);
      origins_.push_back(origin(name, file));
      const std::size_t folder = file.substr(0, file.rfind('/')).rfind('/') + 1;
      const bool native = origins_.back() < Origin::kFramework;
      sites_.push_back(
          spell(native ? name.substr(0, name.find('(', 1)) : name, file.substr(folder)));
    }
    return known->second = frame->second;
  }

  const Pickle& pickle_;
  Stacks& stacks_;
  // By frame.
  std::vector<Origin> origins_;
  std::vector<std::string> sites_;
  std::unordered_map<std::uint64_t, std::uint32_t> by_object_;
  std::unordered_map<std::uint64_t, std::uint32_t> frames_by_object_;
  std::map<std::vector<std::uint32_t>, std::uint32_t> by_frames_;
  std::map<std::string, std::uint32_t> frames_by_text_;
};

class Extractor {
 public:
  Extractor(Input& input, SnapshotFile& file)
      : pickle_(input), place_(input.place()), file_(file), stacks_(pickle_, file.stacks) {}

  void run() {
    // torch.cuda.memory_snapshot() gives the segments alone.
    const Value root = pickle_.root();
    const Value segments = root.kind() == Pickle::Kind::kList ? root : optional(root, "segments");
    if (segments.kind() != Pickle::Kind::kList) {
      place_.fail("the pickle is no PyTorch memory snapshot: it has no list of 'segments'");
    }
    const bool traced = pickle_.find(root, "device_traces").has_value();
    const Value traces = traced ? list(root, "device_traces") : Value();
    file_.under_tallyalloc = pickle_.text(optional(root, "allocator")) == "tallyalloc";
    place_.part = "segment";
    for (std::size_t i = 0; i < pickle_.size(segments); ++i) {
      place_.number = i;
      read_segment(pickle_.at(segments, i));
    }
    const Value overflowed = optional(root, "overflowed_segments");
    place_.part = "overflowed segment";
    for (place_.number = 0; place_.number < pickle_.size(overflowed); ++place_.number) {
      read_overflowed(pickle_.at(overflowed, place_.number));
    }
    for (std::size_t device = 0; device < pickle_.size(traces); ++device) {
      const Value entries = pickle_.at(traces, device);
      place_.part = concat("device ", device, ", entry");
      place_.number = 0;
      if (entries.kind() != Pickle::Kind::kList) place_.fail("the entries are not a list");
      if (pickle_.size(entries) > 0) gpu(device).entries.reserve(pickle_.size(entries));
      for (; place_.number < pickle_.size(entries); ++place_.number) {
        gpu(device).entries.push_back(read_entry(pickle_.at(entries, place_.number)));
      }
    }
    place_.part.clear();
    // Not every snapshot of ours has that key, but its C++ frames give it away.
    file_.under_tallyalloc |= std::ranges::any_of(file_.stacks.frames, [](const std::string& it) {
      return it.starts_with("tally::torch::");
    });
  }

 private:
  Value optional(Value dict, std::string_view key) const {
    return pickle_.find(dict, key).value_or(Value());
  }

  Value required(Value dict, std::string_view key) const {
    const auto value = pickle_.find(dict, key);
    if (!value) place_.fail(concat("'", key, "' is missing"));
    return *value;
  }

  Value list(Value dict, std::string_view key) const {
    const Value value = required(dict, key);
    if (value.kind() != Pickle::Kind::kList) place_.fail(concat("'", key, "' is not a list"));
    return value;
  }

  std::uint64_t number(Value dict, std::string_view key, std::uint64_t most = kUnlimited) const {
    const auto value = pickle_.integer(required(dict, key));
    if (!value || *value > most) {
      place_.fail(concat("'", key, "' is not a whole number from 0 to ", most));
    }
    return *value;
  }

  std::uint64_t number_or(std::uint64_t otherwise, Value dict, std::string_view key,
                          std::uint64_t most = kUnlimited) const {
    return pickle_.find(dict, key) ? number(dict, key, most) : otherwise;
  }

  SnapshotFile::Gpu& gpu(std::uint64_t index) {
    SnapshotFile::Gpu& found = file_.gpus[index];
    if (file_.gpus.size() > TraceBuilder::kMostDevices) place_.fail("more than 64 devices");
    return found;
  }

  /// A list that stands in many places could make a small file take for ever.
  void count_record() {
    if (++records_ > pickle_.items()) place_.fail("the same records are listed again and again");
  }

  void read_segment(Value dict) {
    SnapshotFile::Gpu& owner = gpu(number_or(0, dict, "device"));
    SnapshotFile::Segment segment{.address = number(dict, "address", kHighestAddress),
                                  .size = number(dict, "total_size", kLargestSegment),
                                  .stream = number_or(0, dict, "stream"),
                                  .pool = pool(optional(dict, "segment_pool_id"))};
    if (number_or(0, dict, "is_expandable") != 0) {
      const bool small = pickle_.text(optional(dict, "segment_type")) == "small";
      segment.page = small ? 2 * kMiB : expandable_page(segment.size);
    }
    owner.segments.push_back(segment);

    const Value blocks = list(dict, "blocks");
    Bytes used = 0;
    for (std::size_t i = 0; i < pickle_.size(blocks) && used <= segment.size; ++i) {
      count_record();
      SnapshotFile::Block block;
      block.address = segment.address + used;
      block.stream = segment.stream;
      if (read_block(pickle_.at(blocks, i), block) &&
          !owner.live.emplace(block.address, block).second) {
        place_.fail(concat("two live blocks have the address ", block.address));
      }
      used += block.size;
    }
    if (used != segment.size) {
      place_.fail(concat("its blocks do not add up to its ", segment.size, " bytes"));
    }
  }

  /// Its blocks are live, but lie in no segment of the device.
  void read_overflowed(Value dict) {
    SnapshotFile::Gpu& owner = gpu(number_or(0, dict, "device"));
    const Value blocks = list(dict, "blocks");
    for (std::size_t i = 0; i < pickle_.size(blocks); ++i) {
      count_record();
      const Value it = pickle_.at(blocks, i);
      SnapshotFile::Block block;
      block.address = number(it, "address", kHighestAddress);
      block.size = number(it, "size", kLargestSegment);
      block.requested = number(it, "requested_size", block.size);
      owner.live.emplace(block.address, block);
    }
  }

  /// Says whether the block is live.
  bool read_block(Value dict, SnapshotFile::Block& block) {
    block.size = number(dict, "size", kLargestSegment);
    const std::string_view state = pickle_.text(required(dict, "state"));
    if (state == "inactive") return false;
    if (!state.starts_with("active_")) place_.fail(concat("a block's state is ", quote(state)));
    block.pending = state != "active_allocated";
    // Until 2023 the stack, and at first the requested size too, were in a list of past uses.
    const Value history = optional(dict, "history");
    const Value use = pickle_.size(history) > 0 ? pickle_.at(history, 0) : dict;
    block.requested = number_or(number_or(block.size, use, "real_size", block.size), dict,
                                "requested_size", block.size);
    block.stack = stacks_.read(optional(use, "frames"));
    return true;
  }

  std::uint32_t pool(Value id) {
    if (pickle_.size(id) != 2) return 0;
    const std::pair key(pickle_.integer(pickle_.at(id, 0)).value_or(0),
                        pickle_.integer(pickle_.at(id, 1)).value_or(0));
    return pools_.try_emplace(key, pools_.size()).first->second;
  }

  SnapshotFile::Entry read_entry(Value dict) {
    count_record();
    const std::string_view name = pickle_.text(required(dict, "action"));
    if (name.empty()) place_.fail("'action' is not a name");
    const auto action = static_cast<Action>(std::ranges::find(kActions, name) - kActions.begin());
    if (action == Action::kOther) return {};
    const bool failed = action == Action::kOutOfMemory;
    const auto time = pickle_.integer(optional(dict, "time_us"));
    if (!time) file_.timed = false;
    return {
        .time = time.value_or(0),
        .address = failed ? number_or(kUnlimited, dict, "device_free", kHighestAddress)
                          : number(dict, "addr", kHighestAddress),
        .size = number(dict, "size", failed ? kUnlimited : kLargestSegment),
        .stream = number_or(0, dict, "stream"),
        .stack = action == Action::kAlloc || failed ? stacks_.read(optional(dict, "frames")) : 0,
        .action = action};
  }

  const Pickle pickle_;
  FilePlace& place_;
  SnapshotFile& file_;
  StackReader stacks_;
  std::size_t records_ = 0;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint32_t> pools_{{{0, 0}, 0}};
};

}  // namespace

SnapshotFile::SnapshotFile(Input& input) {
  Extractor(input, *this).run();
}

}  // namespace tally
