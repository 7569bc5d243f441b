#include "command/analysis/remedies.h"

#include <algorithm>
#include <array>

#include "command/analysis/comparison.h"
#include "command/analysis/profile.h"

namespace tally {
namespace {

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

std::vector<AllocatorSpec> specs_of(std::span<const Candidate> candidates, Bytes limit) {
  std::vector<std::string> names;
  for (const Candidate& it : candidates) names.emplace_back(it.allocator);
  SpecDefaults defaults;
  defaults.backend = "sim";
  std::vector<AllocatorSpec> specs = parse_specs(names, defaults);
  for (AllocatorSpec& spec : specs) spec.limit = limit;
  return specs;
}

const Candidate& candidate_in_use(const Trace& trace) {
  if (trace.ran_under == RanUnder::kOurPages) return kCandidates[kOurCandidate];
  if (trace.ran_under == RanUnder::kOurSegments) return kCandidates[kOurSegmentsCandidate];
  return kCandidates[trace.recording && trace.recording->has_pages() ? kExpandableCandidate
                                                                     : kNativeCandidate];
}

CompareOptions roomy(std::optional<Bytes> room, const ExplainOptions& options) {
  return {.device_memory = room > ReplayOptions{}.device_memory
                               ? std::optional(std::min(*room, kLargestDevice))
                               : std::nullopt,
          .timing = options.timing};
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

class Adviser {
 public:
  Adviser(const Trace& trace, const ExplainOptions& options, std::optional<Bytes> room,
          Explanation& out)
      : trace_(trace), options_(options), room_(room), out_(out) {}

  void advise(const Trace& job) {
    if (job.device_peak == 0) return;
    std::vector<Outcome> needs;
    std::vector<Outcome> trials;
    if (options_.least_caps && job.device_peak <= kLargestDevice) {
      needs = compare(job, specs_of(candidates_, kUnlimited),
                      {.least_cap = true, .scan_events = kScanEvents, .timing = options_.timing})
                  .outcomes;
    }
    if (room_)
      trials = compare(job, specs_of(candidates_, *room_), roomy(room_, options_)).outcomes;
    if (!needs.empty()) tabulate(needs, trials);
    if (room_) {
      advise_for_room(job, trials);
    } else if (!needs.empty()) {
      advise_on_needs(needs);
    }
    if ((!needs.empty() || room_) && !trace_.failures.empty()) {
      out_.details.emplace_back(
          "The simulations go as far as the failed request. The job may need more after it.");
    }
  }

 private:
  /// The candidate that the job was, or is taken to be, running with.
  std::size_t in_use() const {
    return static_cast<std::size_t>(&candidate_in_use(trace_) - candidates_.data());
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
      fitting += concat(fitting.empty() ? "" : "; ", candidates_[i].how);
    }
    const std::string room = format_bytes(*room_);
    if (!fitting.empty()) {
      out_.advice.push_back(concat("Would have fitted in ", room, ": ", fitting, "."));
    } else if (job.device_peak > *room_) {
      out_.advice.push_back(advice_on_demand(job.device_peak, *room_));
    } else {
      out_.advice.push_back(
          concat("None of the allocators tried would have fitted: the live bytes leave only ",
                 format_bytes(*room_ - job.device_peak), " of ", room, " to spare."));
    }
    if (trials[trials.size() - (kCandidates.size() - kOurCandidate)].result.out_of_memory)
      advise_overflow(job);
  }

  // Nobody would give it much more host memory than the device has.
  void advise_overflow(const Trace& job) {
    const Bytes most = std::min(*room_, kLargestDevice);
    const std::string name = concat("tallyalloc:overflow=", most, "B");
    const ReplayResult result =
        compare(job, specs_of(std::array{Candidate{name}}, *room_), roomy(room_, options_))
            .outcomes[0]
            .result;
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
            : concat("With ", candidates_[best].how, " the job would fit in ",
                     format_bytes(now - gain), ", which is ", format_bytes(gain),
                     " less than with ", candidates_[in_use()].how, "."));
  }

  const Trace& trace_;
  const ExplainOptions& options_;
  const std::optional<Bytes> room_;
  Explanation& out_;
  /// PyTorch's settings mean nothing to a job that runs under tallyalloc.
  const std::span<const Candidate> candidates_ =
      std::span(kCandidates).subspan(trace_.ran_under == RanUnder::kPyTorch ? 0 : kOurCandidate);
};

}  // namespace

void add_remedies(const Trace& trace, const ExplainOptions& options, std::optional<Bytes> room,
                  Explanation& out) {
  Adviser adviser(trace, options, room, out);
  trace.failures.empty() ? adviser.advise(trace) : adviser.advise(until_failure(trace));
}

ReplayResult simulate_as_run(const Trace& trace, const ExplainOptions& options) {
  CompareOptions wanted = roomy(options.device_memory, options);
  wanted.layout = true;
  const Candidate& it = trace.ran_under == RanUnder::kPyTorch ? kCandidates[kNativeCandidate]
                                                              : candidate_in_use(trace);
  return std::move(
      compare(trace, specs_of({&it, 1}, options.device_memory.value_or(kUnlimited)), wanted)
          .outcomes[0]
          .result);
}

std::string advice_on_demand(Bytes need, Bytes room) {
  return concat("No allocator would have fitted. The job has to keep at least ",
                format_bytes(need - room), " less live, or get that much more.");
}

}  // namespace tally
