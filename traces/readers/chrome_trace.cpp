// Reads the Chrome trace of torch.profiler. The file is parsed as a stream, and only its memory
// events and its steps are kept. Those are grouped by thread, so they are sorted before they are
// played.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "traces/readers/formats.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace chrome {
namespace {

constexpr int kDeepest = 100;
constexpr Bytes kLongestValue = 64 * kMiB;
constexpr std::size_t kMostKept = std::size_t{1} << 26;
constexpr std::string_view kHowToRecord =
    "record one with torch.profiler.profile(profile_memory=True) and export_chrome_trace(), under "
    "a PyTorch of 2022 or later";

/// The fields that matter of one entry of `traceEvents`.
struct Event {
  enum class Kind : std::uint8_t { kOther, kMemory, kFailure, kStep };
  enum Field : std::uint8_t { kType, kIndex, kAddress, kBytes, kAllocated, kReserved, kFields };
  static constexpr std::array<std::string_view, kFields> kNames{
      "Device Type", "Device Id", "Addr", "Bytes", "Total Allocated", "Total Reserved"};

  Kind kind = Kind::kOther;
  bool on_gpu_timeline = false;
  std::uint32_t number = 0;  ///< In the order of the file.
  double time = NAN;         ///< Until it is given.
  double duration = 0;
  std::array<std::optional<std::int64_t>, kFields> fields;

  bool on_gpu() const { return fields[kType].value_or(0) != 0; }
  Bytes size() const { return static_cast<Bytes>(std::abs(*fields[kBytes])); }
};

/// Gives the JSON library the file's bytes, and sees to it that no single value fills the memory.
class ByteIterator {
 public:
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  ByteIterator() = default;
  ByteIterator(Input& input, const std::uint64_t& value_start)
      : input_(&input), value_start_(&value_start) {}

  char operator*() const { return input_->peek(1)[0]; }
  ByteIterator& operator++() {
    input_->skip(1);
    if (input_->offset() - *value_start_ > kLongestValue)
      input_->place().fail("a JSON value is longer than 64 MiB");
    return *this;
  }
  /// Only for a comparison with the end.
  bool operator==(const ByteIterator& /*end*/) const { return input_->peek(1).empty(); }

 private:
  Input* input_ = nullptr;
  const std::uint64_t* value_start_ = nullptr;
};

class Collector final : public nlohmann::json::json_sax_t {
 public:
  explicit Collector(Input& input) : input_(input) {}

  std::vector<Event> collect() && {
    nlohmann::json::sax_parse(ByteIterator(input_, value_start_), ByteIterator(), this);
    if (list_depth_ == 0) {
      input_.place().fail(
          "not a trace: it is JSON, but has no traceEvents. A snapshot is the pickle from "
          "torch.cuda.memory._dump_snapshot()");
    }
    return std::move(events_);
  }

  bool null() override { return next(); }
  bool boolean(bool /*value*/) override { return next(); }
  bool binary(binary_t& /*value*/) override { return next(); }
  bool number_integer(number_integer_t value) override {
    return number(static_cast<double>(value), value);
  }
  bool number_unsigned(number_unsigned_t value) override {
    return number(static_cast<double>(value), static_cast<std::int64_t>(value));
  }
  bool number_float(number_float_t value, const string_t& /*text*/) override {
    const bool whole = std::abs(value) <= 0x1p53 && value == std::floor(value);
    return number(value, whole ? std::optional(static_cast<std::int64_t>(value)) : std::nullopt);
  }

  bool string(string_t& value) override {
    if (!at(1)) return next();
    if (key_ == "cat") event_.on_gpu_timeline = value.starts_with("gpu_");
    // Some tools write the times as text.
    if (key_ == "ts" || key_ == "dur") return number(parse_number<double>(value).value_or(NAN), {});
    if (key_ == "name") {
      event_.kind = value == "[memory]"                  ? Event::Kind::kMemory
                    : value == "[OutOfMemory]"           ? Event::Kind::kFailure
                    : value.starts_with("ProfilerStep#") ? Event::Kind::kStep
                                                         : Event::Kind::kOther;
    }
    return next();
  }

  bool key(string_t& name) override {
    key_ = name;
    return next();
  }
  bool start_object(std::size_t /*size*/) override {
    if (at(0)) event_ = {};
    return descend();
  }
  bool end_object() override {
    --depth_;
    if (at(0)) keep();
    return next();
  }
  bool start_array(std::size_t /*size*/) override {
    if (depth_ == 0 || (depth_ == 1 && !in_list_ && key_ == "traceEvents")) {
      list_depth_ = depth_ + 1;
      in_list_ = true;
    }
    return descend();
  }
  bool end_array() override {
    if (at(0)) in_list_ = false;
    --depth_;
    return next();
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::detail::exception& /*error*/) override {
    input_.place().fail(input_.peek(1).empty() && depth_ > 0
                            ? "the JSON is cut off"
                            : concat("the JSON is damaged at byte ", position));
  }

 private:
  /// Whether the parser is that many levels inside the list of events.
  bool at(int levels) const { return in_list_ && depth_ == list_depth_ + levels; }

  bool next() {
    value_start_ = input_.offset();
    return true;
  }

  bool descend() {
    if (++depth_ > kDeepest) input_.place().fail("the JSON is nested more than 100 deep");
    key_.clear();
    return next();
  }

  bool number(double value, std::optional<std::int64_t> whole) {
    if (at(1) && key_ == "ts") event_.time = value;
    if (at(1) && key_ == "dur") event_.duration = value;
    if (const auto* const name = std::ranges::find(Event::kNames, key_);
        at(2) && name != Event::kNames.end()) {
      event_.fields.at(static_cast<std::size_t>(name - Event::kNames.begin())) = whole;
    }
    return next();
  }

  void keep() {
    if (event_.kind == Event::Kind::kOther || event_.on_gpu_timeline) return;
    const FilePlace place{input_.place().file, 0, "memory event", events_.size() + 1};
    if (event_.kind == Event::Kind::kStep) event_.time += event_.duration;
    if (!(std::abs(event_.time) <= 0x1p62)) place.fail("'ts' is no time, or is missing");
    if (event_.kind != Event::Kind::kStep) {
      constexpr auto kMost = static_cast<std::int64_t>(TraceBuilder::kMostLive);
      const std::optional<std::int64_t> bytes = event_.fields[Event::kBytes];
      if (!bytes || *bytes < -kMost || *bytes > kMost)
        place.fail("'Bytes' is not a whole number within 2^56");
      if (event_.kind == Event::Kind::kMemory && !event_.fields[Event::kAddress]) {
        FilePlace{place.file}.fail(concat("its memory events have no addresses; ", kHowToRecord));
      }
    }
    if (events_.size() == kMostKept) place.fail("more than 2^26 memory events");
    event_.number = static_cast<std::uint32_t>(events_.size());
    events_.push_back(event_);
  }

  Input& input_;
  std::uint64_t value_start_ = 0;
  int depth_ = 0;
  int list_depth_ = 0;
  bool in_list_ = false;
  std::string key_;
  Event event_;
  std::vector<Event> events_;
};

class Player {
 public:
  Player(const FilePlace& place, std::vector<Event> events)
      : builder_(place), events_(std::move(events)) {}

  Trace play() && {
    allocate_starting_blocks();
    builder_.trace().start = builder_.trace().events.size();
    for (const Event& event : events_) {
      builder_.set_time(static_cast<std::uint64_t>(event.time - events_.front().time));
      if (event.kind == Event::Kind::kStep) {
        builder_.add({.op = TraceEvent::Op::kStep});
      } else if (event.kind == Event::Kind::kFailure) {
        builder_.add_failure({.size = event.size(), .device = device_of(event)}, {});
      } else {
        play_memory(event);
      }
    }
    if (mismatches_ > 0) {
      builder_.trace().warnings.push_back(
          concat("an allocation or a free is missing or out of order in ",
                 count_of(mismatches_, "place")));
    }
    return builder_.finish();
  }

 private:
  struct Gpu {
    std::unordered_map<std::int64_t, TraceEvent> live;  // by address
    std::unordered_set<std::int64_t> seen;
    std::optional<Bytes> unexplained;  // of what was live at the start
  };

  std::uint8_t device_of(const Event& event) {
    return builder_.device(event.on_gpu() ? concat("cuda:", event.fields[Event::kIndex].value_or(0))
                                          : "cpu:0");
  }

  // A block that is freed without having been allocated was live at the start. The first event's
  // total tells how much more was, and that becomes one block.
  void allocate_starting_blocks() {
    for (const Event& event : events_) {
      if (event.kind != Event::Kind::kMemory) continue;
      const std::uint8_t device = device_of(event);
      Gpu& gpu = gpus_[device];
      const bool frees = *event.fields[Event::kBytes] < 0;
      if (!gpu.unexplained) {
        const auto total = static_cast<Bytes>(
            std::max<std::int64_t>(event.fields[Event::kAllocated].value_or(0), 0));
        gpu.unexplained = frees ? total + event.size() : excess(total, event.size());
      }
      const std::int64_t address = *event.fields[Event::kAddress];
      if (!gpu.seen.insert(address).second || !frees) continue;
      gpu.live[address] = builder_.allocate({.size = event.size(), .device = device});
      gpu.unexplained = excess(*gpu.unexplained, event.size());
    }
    for (const auto& [device, gpu] : gpus_) {
      if (gpu.unexplained == 0) continue;
      Trace& trace = builder_.trace();
      if (trace.stacks.stacks.size() == 1)
        trace.stacks.stacks.push_back(
            {.site = "before the recording, which stands for all that it never freed"});
      trace.set_stack(builder_.allocate({.size = *gpu.unexplained, .device = device}).block, 1);
    }
  }

  void play_memory(const Event& event) {
    const std::uint8_t device = device_of(event);
    auto& live = gpus_[device].live;
    const std::int64_t address = *event.fields[Event::kAddress];
    const std::int64_t bytes = *event.fields[Event::kBytes];
    if (bytes == 0) return;
    const std::int64_t reserved =
        std::max<std::int64_t>(event.fields[Event::kReserved].value_or(0), 0);
    raise_to(builder_.trace().peak_reserved[device], static_cast<Bytes>(reserved));
    const auto earlier = live.extract(address);
    if (earlier) builder_.free(earlier.mapped());
    if (earlier.empty() == (bytes < 0)) ++mismatches_;
    if (bytes > 0) live[address] = builder_.allocate({.size = event.size(), .device = device});
  }

  TraceBuilder builder_;
  const std::vector<Event> events_;
  std::map<std::uint8_t, Gpu> gpus_;
  std::uint64_t mismatches_ = 0;
};

Trace read(Input& input) {
  std::vector<Event> events = Collector(input).collect();
  const auto is_memory = [](const Event& it) { return it.kind != Event::Kind::kStep; };
  if (std::ranges::none_of(events, is_memory)) {
    input.place().fail(concat("the Chrome trace has no memory events; ", kHowToRecord));
  }
  if (std::ranges::any_of(events, &Event::on_gpu)) {
    std::erase_if(events, [&](const Event& it) { return is_memory(it) && !it.on_gpu(); });
  }
  std::ranges::sort(events, {}, [](const Event& it) { return std::pair(it.time, it.number); });
  return Player(input.place(), std::move(events)).play();
}

}  // namespace
}  // namespace chrome

Trace read_chrome_trace(Input& input) {
  return chrome::read(input);
}

}  // namespace tally
