#include "command/analysis/explain.h"

#include <algorithm>
#include <array>

#include "command/analysis/comparison.h"
#include "command/analysis/profile.h"
#include "command/analysis/recorded.h"
#include "command/analysis/what_grew.h"

namespace tally {
namespace {

/// With less of the reserved memory live than this, the allocator is the problem.
constexpr double kHealthy = 0.9;
/// PyTorch's first small and large segments, which any job has.
constexpr Bytes kNegligible = 22 * kMiB;

/// Keeps the search for each minimum limit to about a second.
constexpr std::size_t kScanEvents = 10'000'000;

struct Candidate {
  std::string_view allocator;
  std::string_view how;
};

enum : std::uint8_t {
  kNativeCandidate,
  kExpandableCandidate,
  kOurCandidate = 4,
  kOurSegmentsCandidate
};
constexpr std::array<Candidate, 6> kCandidates{{
    {"torch-native", "PyTorch's default settings"},
    {"torch-expandable", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"},
    {"torch-native:max_split_size_mb=128", "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128"},
    {"torch-native:max_split_size_mb=512", "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:512"},
    {"tallyalloc", "tallyalloc"},
    {"tallyalloc-segments", "tallyalloc with mode=segments"},
}};

std::vector<AllocatorSpec> specs_of(const std::vector<std::string>& names, Bytes limit) {
  SpecDefaults defaults;
  defaults.backend = "sim";
  std::vector<AllocatorSpec> specs = parse_specs(names, defaults);
  for (AllocatorSpec& spec : specs) spec.limit = limit;
  return specs;
}

std::vector<AllocatorSpec> candidates(std::size_t count, Bytes limit) {
  std::vector<std::string> names;
  for (const Candidate& it : std::span(kCandidates).first(count)) names.emplace_back(it.allocator);
  return specs_of(names, limit);
}

/// The job up to its last failed request, and that request.
Trace until_failure(const Trace& trace) {
  const FailedRequest& failure = trace.failures.back();
  Trace job{.name = trace.name, .devices = trace.devices};
  job.events.assign(trace.events.begin(),
                    trace.events.begin() + static_cast<std::ptrdiff_t>(failure.before));
  job.blocks = static_cast<std::uint32_t>(
      std::ranges::count(job.events, TraceEvent::Op::kAlloc, &TraceEvent::op));
  job.events.push_back(failure.request);
  job.events.back().block = job.blocks++;
  job.device_peak = Profile(job).peak_live;
  return job;
}

Bytes total(const Layout& layout) {
  Bytes sum = 0;
  for (const Bytes part : layout.bytes) sum += part;
  return sum;
}

/// Whether the waste would be little without the pages and segments that are wholly idle.
bool is_mere_cache(const ReplayResult& result) {
  const Layout& layout = result.layout;
  const Bytes pinned = total(layout) - layout.bytes[Layout::kLive] - layout.bytes[Layout::kIdle];
  return pinned <= kNegligible || static_cast<double>(result.peak_live) >=
                                      kHealthy * static_cast<double>(result.peak_live + pinned);
}

class Explainer {
 public:
  Explainer(const Trace& trace, const ExplainOptions& options)
      : trace_(trace), options_(options), room_(options.device_memory) {}

  Explanation run() && {
    if (!trace_.failures.empty()) {
      judge_failure(trace_.failures.back());
      advise(until_failure(trace_));
    } else if (trace_.device_peak == 0 && !trace_.recording) {
      say("Nothing to explain: the trace allocates no memory.");
    } else {
      judge_peak();
      advise(trace_);
    }
    return std::move(out_);
  }

 private:
  template <typename... Parts>
  void say(const Parts&... parts) {
    out_.findings.push_back(concat(parts...));
  }

  CompareOptions roomy() const {
    return {.device_memory = room_ > ReplayOptions{}.device_memory
                                 ? std::optional(std::min(*room_, kLargestDevice))
                                 : std::nullopt,
            .timing = options_.timing};
  }

  ReplayResult model_of_pytorch(Bytes limit) const {
    CompareOptions options = roomy();
    options.layout = true;
    return std::move(compare(trace_, candidates(1, limit), options).outcomes[0].result);
  }

  void judge_failure(const FailedRequest& failure) {
    const Bytes request = failure.request.size;
    Bytes live = 0;
    // What the job could have lies between these.
    Bytes least = 0;
    Bytes most = kUnlimited;
    for_each_moment(trace_, [&](std::size_t played, const TraceEvent& /*event*/, Bytes now) {
      if (played <= failure.before) least = std::max(least, live = now);
    });
    std::optional<ReplayResult> recorded;
    if (trace_.recording) recorded = recorded_result(trace_, &failure);
    bool limited = false;
    if (recorded && failure.device_free) {
      const Bytes held = total(recorded->layout);
      const Bytes purchase = std::max(round_up(request, 2 * kMiB), 20 * kMiB);
      limited = *failure.device_free > purchase + kNegligible;
      least = most = held + (limited ? purchase : *failure.device_free);
      if (limited) {
        least = held;
        for (const History::Change& it : recorded->history.changes) {
          if (it.played <= failure.before && it.reserved < most)
            least = std::max(least, it.reserved);
        }
      }
    }
    if (failure.room && !room_) least = most = *failure.room;
    if (least != most && room_) least = most = *room_;

    const Bytes need = live + request;
    const std::string what =
        concat("a request for ", format_bytes(request), " failed with ", format_bytes(live),
               " live. Together they take ", format_bytes(need));
    if (need > most) {
      say("Real demand: ", what, ", and the job could have ", least == most ? "" : "at most ",
          format_bytes(most), ".");
      if (!room_) room_ = most;
    } else if (need <= least) {
      say("Fragmentation: ", what, ", and the job could have ", least == most ? "" : "at least ",
          format_bytes(least), ".");
      if (!room_) room_ = least;
    } else {
      say("Undecided: ", what,
          ". That is real demand if the job could have less, and fragmentation "
          "if not. The trace does not tell how much it could have; give that as --device-memory.");
    }
    if (failure.stack != 0)
      say("The request came from ", trace_.stacks.stacks[failure.stack].site, ".");
    if (limited) {
      say("The device had ", format_bytes(*failure.device_free),
          " free, so a limit such as set_per_process_memory_fraction refused the request.");
    }
    if (trace_.failures.size() > 1)
      say("This was the last of ", trace_.failures.size(), " failed requests.");
    if (recorded)
      say_waste(concat("At that moment ", allocator_name(trace_), " held "), recorded->layout);
    say_holder(failure.before);
  }

  void judge_peak() {
    const std::string live = format_bytes(trace_.device_peak);
    const ReplayResult subject = trace_.recording && !room_
                                     ? recorded_result(trace_)
                                     : model_of_pytorch(room_.value_or(kUnlimited));
    const std::string who =
        trace_.recording && !room_ ? allocator_name(trace_) : "the model of PyTorch";
    const std::string held =
        concat(live, " is live at the peak, ", fixed(100 * subject.efficiency(), 1), "% of the ",
               format_bytes(subject.device.peak_held), " that ", who, " held.");
    const Bytes room = room_.value_or(kLargestDevice);
    if (trace_.device_peak > room) {
      say("Real demand: ", live, " is live at the peak, and the job can have ", format_bytes(room),
          ".");
    } else if (subject.out_of_memory) {
      say("Fragmentation: at most ", live, " is live, and yet ", who, " runs out of memory",
          room_ ? concat(" in ", format_bytes(room)) : "", ".");
    } else if (room_) {
      say("It fits in ", format_bytes(room), ": ", held);
    } else if (subject.efficiency() >= kHealthy) {
      say("Real demand: ", held);
    } else if (subject.device.peak_held - subject.peak_live <= kNegligible) {
      say("Too small to fragment: ", held);
    } else if (is_mere_cache(subject)) {
      say("Idle cache: ", held);
    } else {
      say("Fragmentation: ", held);
    }
    say_waste(subject.out_of_memory ? concat("On running out, ", who, " held ")
                                    : "At its own peak it held ",
              subject.layout);
    const Bytes waste = total(subject.layout) - subject.layout.bytes[Layout::kLive];
    if (subject.efficiency() < kHealthy && 2 * subject.layout.bytes[Layout::kIdle] > waste) {
      say("Most of the waste is idle. ",
          trace_.recording && !room_ ? allocator_name(trace_) : "PyTorch",
          " gives that back before it fails, which stalls the job.");
    }
    say_reported_peak(subject.device.peak_held);
    say_holder(Profile(trace_).peak_played);
  }

  void say_reported_peak(Bytes modelled) {
    const Bytes held = trace_.peak_reserved.contains(0) ? trace_.peak_reserved.at(0) : 0;
    if (held == 0) return;
    say("The job itself held up to ", format_bytes(held), ".",
        held > modelled + modelled / 10
            ? " This kind of trace does not tell where the rest went, such as to earlier steps or "
              "other streams. A snapshot would."
            : "");
  }

  void say_waste(const std::string& opening, const Layout& layout) {
    constexpr std::array<std::string_view, Layout::kUses> kWords{
        " live", " of rounding", " free in partly used segments", " idle",
        " stuck on other streams or pools"};
    std::string parts;
    for (std::size_t use = 0; use < kWords.size(); ++use) {
      if (layout.bytes[use] == 0) continue;
      parts += concat(parts.empty() ? ": " : ", ", format_bytes(layout.bytes[use]), kWords[use]);
    }
    say(opening, format_bytes(total(layout)), parts, ".");
  }

  void say_holder(std::size_t played) {
    const std::vector<Holder> holders = find_holders(trace_, played);
    if (holders.empty()) return;
    const Holder& it = holders[0];
    std::string source = it.blocks == 1 ? "" : concat(" of ", format_bytes(it.largest));
    if (it.stack != 0) source = concat(" from ", trace_.stacks.stacks[it.stack].site);
    say("The largest holder is ", format_bytes(it.bytes), " in ", it.blocks,
        it.blocks == 1 ? " block" : " blocks", source, ".");
    for (const std::string& sentence : what_grew(trace_, played)) say(sentence);
  }

  /// The candidate that the job was, or is taken to be, running with.
  std::size_t in_use() const {
    if (trace_.ran_under == RanUnder::kOurPages) return kOurCandidate;
    if (trace_.ran_under == RanUnder::kOurSegments) return kOurSegmentsCandidate;
    return trace_.recording && trace_.recording->has_pages() ? kExpandableCandidate
                                                             : kNativeCandidate;
  }

  void advise(const Trace& job) {
    if (job.device_peak == 0) return;
    std::vector<Outcome> needs;
    std::vector<Outcome> trials;
    if (options_.least_caps && job.device_peak <= kLargestDevice) {
      needs = compare(job, candidates(kCandidates.size(), kUnlimited),
                      {.least_cap = true, .scan_events = kScanEvents, .timing = options_.timing})
                  .outcomes;
    }
    if (room_) trials = compare(job, candidates(kCandidates.size(), *room_), roomy()).outcomes;
    if (!needs.empty()) tabulate(needs, trials);
    if (room_) {
      advise_for_room(job, trials);
    } else if (!needs.empty()) {
      advise_on_needs(needs);
    }
    if (!needs.empty() || room_) add_caveats();
  }

  void tabulate(const std::vector<Outcome>& needs, const std::vector<Outcome>& trials) {
    out_.table.push_back({"simulated", "would hold", "minimum limit", "flushes"});
    if (room_) out_.table[0].push_back(concat("in ", format_bytes(*room_)));
    for (std::size_t i = 0; i < needs.size(); ++i) {
      const Outcome& it = needs[i];
      Row& row = out_.table.emplace_back(Row{concat(it.allocator, it.model ? " (model)" : ""),
                                             it.result.out_of_memory || it.result.flushes > 0
                                                 ? "all there is"
                                                 : format_bytes(it.result.device.peak_held),
                                             it.least_cap ? format_bytes(it.least_cap->limit) : "-",
                                             it.least_cap ? concat(it.least_cap->flushes) : "-"});
      if (room_) row.emplace_back(trials[i].result.out_of_memory ? "fails" : "fits");
    }
  }

  void advise_for_room(const Trace& job, const std::vector<Outcome>& trials) {
    // What really failed is no remedy, even if its model gets by from a better start.
    const bool failed = !trace_.failures.empty() &&
                        (trace_.recording || trace_.ran_under != RanUnder::kPyTorch) &&
                        !options_.device_memory;
    std::string fitting;
    for (std::size_t i = 0; i < trials.size(); ++i) {
      if (trials[i].result.out_of_memory || (failed && i == in_use())) continue;
      fitting += concat(fitting.empty() ? "" : "; ", kCandidates[i].how);
    }
    const std::string room = format_bytes(*room_);
    if (!fitting.empty()) {
      out_.advice.push_back(concat("Would have fitted in ", room, ": ", fitting, "."));
    } else if (job.device_peak > *room_) {
      out_.advice.push_back(concat("No allocator would have fitted. The job has to keep at least ",
                                   format_bytes(job.device_peak - *room_),
                                   " less live, or get that much more."));
    } else {
      out_.advice.push_back(
          concat("None of the allocators tried would have fitted: the live bytes leave only ",
                 format_bytes(*room_ - job.device_peak), " of ", room, " to spare."));
    }
    if (trials[kOurCandidate].result.out_of_memory) advise_overflow(job);
  }

  // Nobody would give it much more host memory than the device has.
  void advise_overflow(const Trace& job) {
    const Bytes most = std::min(*room_, kLargestDevice);
    const std::string name = concat("tallyalloc:overflow=", most, "B");
    const ReplayResult result = compare(job, specs_of({name}, *room_), roomy()).outcomes[0].result;
    if (result.out_of_memory) return;
    out_.advice.push_back(
        concat("With tallyalloc's overflow setting it would have gone on, more slowly, with up to ",
               format_bytes(result.device.peak_on_host), " in host memory."));
  }

  void advise_on_needs(const std::vector<Outcome>& needs) {
    const auto cap = [](const Outcome& it) {
      return it.least_cap ? it.least_cap->limit : kUnlimited;
    };
    const auto best =
        static_cast<std::size_t>(std::ranges::min_element(needs, {}, cap) - needs.begin());
    const Bytes now = cap(needs[in_use()]);
    if (now == kUnlimited) return;
    const Bytes gain = now - cap(needs[best]);
    out_.advice.push_back(
        gain <= now / 100
            ? concat("No change of allocator would let the job run in much less than ",
                     format_bytes(now), ".")
            : concat("With ", kCandidates[best].how, " the job would fit in ",
                     format_bytes(now - gain), ", which is ", format_bytes(gain),
                     " less than with ", kCandidates[in_use()].how, "."));
  }

  void add_caveats() {
    if (!trace_.failures.empty()) {
      out_.advice.emplace_back(
          "This goes as far as the failed request. The job may need more after it.");
    }
    if (trace_.start == 0) return;
    out_.advice.emplace_back(
        trace_.recording && trace_.start == trace_.events.size()
            ? "The snapshot has no history, so the simulations only pack its live blocks, which "
              "flatters "
              "them all. Call torch.cuda.memory._record_memory_history() at the start of the job."
            : "The recording starts mid-run, and the simulations start with its live blocks "
              "packed, which "
              "flatters them all.");
  }

  const Trace& trace_;
  const ExplainOptions& options_;
  std::optional<Bytes> room_;  // that the candidates are tried in
  Explanation out_;
};

}  // namespace

Explanation explain(const Trace& trace, const ExplainOptions& options) {
  if (trace.devices.size() == 1) return Explainer(trace, options).run();
  std::uint8_t device = 0;
  if (trace.failures.empty()) {
    std::vector<Bytes> live(trace.devices.size());
    Bytes before = 0;
    for_each_moment(trace, [&](std::size_t /*played*/, const TraceEvent& event, Bytes now) {
      live[event.device] += now - std::exchange(before, now);
      if (live[event.device] == trace.device_peak) device = event.device;
    });
  } else {
    device = trace.failures.back().request.device;
  }
  Explanation explanation = Explainer(only_device(trace, device), options).run();
  explanation.findings.push_back(concat("All this is about ", printable(trace.devices[device]),
                                        ", the ",
                                        trace.failures.empty() ? "fullest" : "one that ran out",
                                        " of ", trace.devices.size(), " devices."));
  return explanation;
}

}  // namespace tally
