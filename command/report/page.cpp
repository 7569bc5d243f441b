#include "command/report/page.h"

#include <algorithm>
#include <set>

#include "command/analysis/notes.h"
#include "command/analysis/profile.h"
#include "command/report/figures.h"
#include "command/report/records.h"
#include "command/report/tables.h"

namespace tally {
namespace {

constexpr std::size_t kBuckets = 3000;
constexpr std::size_t kMostSpans = 20000;
constexpr std::size_t kMostHolders = 30;

/// A JSON list or object, of values that are JSON already.
class Group {
 public:
  template <typename... Parts>
  Group& add(const Parts&... parts) {
    text_ += concat(text_.empty() ? "" : ",", parts...);
    return *this;
  }

  template <typename Value>
  Group& key(std::string_view name, const Value& value) {
    return add("\"", name, "\":", value);
  }

  std::string list() const { return concat("[", text_, "]"); }
  std::string object() const { return concat("{", text_, "}"); }

 private:
  std::string text_;
};

std::string texts(std::span<const std::string> lines) {
  Group group;
  for (const std::string& line : lines) group.add(json_text(printable(line)));
  return group.list();
}

class Section {
 public:
  Section(const Trace& trace, const Comparison& comparison)
      : trace_(trace), comparison_(comparison), profile_(trace) {
    for (const Outcome& it : comparison.outcomes) outcomes_.push_back(&it);
    if (comparison.recorded) outcomes_.push_back(&*comparison.recorded);
  }

  std::string write(const Explanation& explanation) {
    Group all;
    all.key("name", json_text(printable(trace_.name)))
        .key("devices", texts(trace_.devices))
        .key("events", trace_.events.size())
        .key("peakLive", profile_.peak_live)
        .key("findings", texts(explanation.findings))
        .key("advice", texts(explanation.advice))
        .key("details", texts(explanation.details))
        .key("notes", texts(comparison_notes({&comparison_, 1})));
    Group needs;
    for (const Row& row : explanation.table) needs.add(texts(row));
    Group ranks;
    for (const Row& row : explanation.ranks) ranks.add(texts(row));
    all.key("ranks", ranks.list())
        .key("needs", needs.list())
        .key("ranOut", !trace_.failures.empty());
    add_moments(all);
    Group allocators;
    for (const Outcome* const it : outcomes_) allocators.add(allocator(*it));
    all.key("allocators", allocators.list());
    add_demand(all);
    add_stacks(all);
    return all.object();
  }

 private:
  /// Samples the lowest and highest moment of each stretch of events, and every allocator's peak.
  void add_moments(Group& all) {
    const std::size_t stretch = trace_.events.size() / kBuckets + 1;
    std::set<std::size_t> chosen{1, trace_.events.size()};
    for (const Outcome* const it : outcomes_)
      chosen.insert({it->result.history.peak.played, it->result.played});
    std::pair<Bytes, std::size_t> low;
    std::pair<Bytes, std::size_t> high;
    for_each_moment(trace_, [&](std::size_t played, const TraceEvent& /*event*/, Bytes live) {
      const std::pair now(live, played);
      const bool first = (played - 1) % stretch == 0;
      low = first ? now : std::min(low, now);
      high = first ? now : std::max(high, now);
      if (played % stretch == 0 || played == trace_.events.size())
        chosen.insert({low.second, high.second});
    });
    const bool timed =
        trace_.timed && !trace_.events.empty() && trace_.events.back().time > Nanos{};
    Group times;
    Group lives;
    auto next = chosen.upper_bound(0);
    for_each_moment(trace_, [&](std::size_t played, const TraceEvent& event, Bytes live) {
      if (played != *next) return;
      ++next;
      moments_.push_back(played);
      times.add(timed ? microseconds(event.time) : played);
      lives.add(live);
    });
    all.key("timed", timed).key("x", times.list()).key("live", lives.list());
  }

  std::size_t moment(std::size_t played) const {
    return static_cast<std::size_t>(std::ranges::upper_bound(moments_, played) - moments_.begin());
  }

  std::string allocator(const Outcome& outcome) {
    const ReplayResult& result = outcome.result;
    Group changes;
    HistoryCursor history(result.history);
    for (std::size_t i = 0, last = 0; i < moments_.size(); ++i) {
      const Bytes reserved = history.reserved_after(moments_[i]);
      if (std::exchange(last, reserved) != reserved) changes.add("[", i, ",", reserved, "]");
    }
    Group uses;
    for (const Bytes bytes : result.layout.bytes) uses.add(bytes);
    Group it;
    it.key("name", json_text(printable(outcome.allocator)))
        .key("model", outcome.model)
        .key("backend", json_text(result.backend))
        .key("failed", result.out_of_memory.has_value())
        .key("peak", result.device.peak_held)
        .key("efficiency", result.is_empty() ? "null" : fixed(result.efficiency(), 6))
        .key("recordedBy", json_text(comparison_.recorded_by))
        .key("calls", all_calls(result.device))
        .key("driverMs", fixed(milliseconds(result.device.driver_time), 3))
        .key("moments", moment(result.played))
        .key("reserved", changes.list())
        .key("uses", uses.list())
        .key("spans", spans(result.layout));
    if (const auto& cap = outcome.least_cap) {
      it.key("cap", fixed(cap->ratio, 6)).key("capBytes", cap->limit).key("flushes", cap->flushes);
    }
    return it.object();
  }

  /// In a crowded map, runs of spans too small to see become one, of the use "mixed".
  std::string spans(const Layout& layout) {
    Bytes total = 0;
    for (const Bytes bytes : layout.bytes) total += bytes;
    const Bytes visible = layout.spans.size() > kMostSpans ? 2 * total / kMostSpans : 0;
    Group group;
    for (auto it = layout.spans.begin(); it != layout.spans.end();) {
      Layout::Span span = *it++;
      for (; it != layout.spans.end() && span.size < visible && it->size < visible &&
             it->device == span.device;
           ++it) {
        span.size += it->size;
        span.requested += it->requested;
        span.use = Layout::kUses;
      }
      group.add("[", unsigned{span.use}, ",", span.size, ",", span.requested, ",", span.address,
                ",", span.stream, ",", unsigned{span.device}, ",", span.first, ",",
                stack(span.use == Layout::kLive ? trace_.stack_of(span.block) : 0), "]");
    }
    return group.list();
  }

  void add_demand(Group& all) {
    Group sizes;
    for (const Profile::Bin& bin : profile_.sizes)
      sizes.add("[", bin.allocations, ",", bin.at_peak, "]");
    const FailedRequest* const failure = trace_.last_failure();
    std::vector<Holder> largest =
        find_holders(trace_, failure ? failure->before : profile_.peak_played);
    Bytes live = 0;
    for (const Holder& it : largest) live += it.bytes;
    all.key("holderBytes", live);
    all.key("sizes", sizes.list()).key("holderCount", largest.size());
    largest.resize(std::min(largest.size(), kMostHolders));
    Group holders;
    for (const Holder& it : largest) {
      holders.add("[", it.bytes, ",", it.blocks, ",", it.largest, ",", stack(it.stack), ",",
                  json_text(keeper_sentence(trace_, it.stack)), "]");
    }
    all.key("holders", holders.list());
  }

  std::uint32_t stack(std::uint32_t number) {
    if (number != 0) stacks_.insert(number);
    return number;
  }

  /// Only those that the page refers to. A stack is its site, and then its frames.
  void add_stacks(Group& all) const {
    std::set<std::uint32_t> used;
    Group stacks;
    for (const std::uint32_t number : stacks_) {
      const Stacks::Stack& it = trace_.stacks.stacks[number];
      Group frames;
      frames.add(json_text(it.site));
      for (const std::uint32_t frame : it.frames) frames.add(*used.insert(frame).first);
      stacks.key(concat(number), frames.list());
    }
    Group frames;
    for (const std::uint32_t frame : used)
      frames.key(concat(frame), json_text(trace_.stacks.frames[frame]));
    all.key("stacks", stacks.object()).key("frames", frames.object());
  }

  const Trace& trace_;
  const Comparison& comparison_;
  const Profile profile_;
  std::vector<const Outcome*> outcomes_;
  std::vector<std::size_t> moments_;  // as numbers of events played
  std::set<std::uint32_t> stacks_;
};

}  // namespace

std::string page_section(const Trace& trace, const Comparison& comparison,
                         const Explanation& explanation) {
  return Section(trace, comparison).write(explanation);
}

std::string make_page(std::span<const std::string> sections, std::span<const std::string> notes) {
  Group traces;
  for (const std::string& section : sections) traces.add(section);
  const std::string data = Group().key("traces", traces.list()).key("notes", texts(notes)).object();

  constexpr std::string_view kMark = "%DATA%";
  const std::size_t mark = kPageTemplate.find(kMark);
  std::string page(kPageTemplate.substr(0, mark));
  // With no "<" in it, nothing in the data can end the element that it stands in.
  for (const char c : data) c == '<' ? page += "\\u003c" : page += c;
  return page += kPageTemplate.substr(mark + kMark.size());
}

}  // namespace tally
