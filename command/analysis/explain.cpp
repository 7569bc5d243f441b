#include "command/analysis/explain.h"

#include <algorithm>
#include <array>

#include "command/analysis/crowding.h"
#include "command/analysis/least_cap.h"
#include "command/analysis/notes.h"
#include "command/analysis/profile.h"
#include "command/analysis/recorded.h"
#include "command/analysis/remedies.h"
#include "command/analysis/what_grew.h"

namespace tally {
namespace {

/// With less of the reserved memory live than this, the allocator is the problem.
constexpr double kHealthy = 0.9;
/// PyTorch's first small and large segments, which any job has.
constexpr Bytes kNegligible = 22 * kMiB;
/// Fewer events than this are less than one iteration of any job.
constexpr std::size_t kLeastHistory = 20;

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
      explain_failure(trace_.failures.back());
    } else if (trace_.device_peak == 0 &&
               (!trace_.recording || trace_.recording->changes.empty())) {
      say("Nothing to explain: ", trace_.recording
                                      ? "the snapshot has no memory in it. Was it taken before "
                                        "CUDA was used, or in another process?"
                                      : "the trace allocates no memory.");
      return std::move(out_);
    } else {
      explain_peak();
    }
    if (const std::size_t events = trace_.events.size() - trace_.start;
        trace_.recording && trace_.start > 0 && events < kLeastHistory) {
      say("The snapshot has ",
          events == 0 ? "no history"
                      : concat("next to no history, only ", count_of(events, "event")),
          ", so it shows one moment, and the simulations only pack its live blocks. Call "
          "torch.cuda.memory._record_memory_history() at the start of the job.");
    } else if (trace_.start > 0 && !out_.table.empty()) {
      detail(
          "The recording starts mid-run, and the simulations start with its live blocks packed, "
          "which flatters them all.");
    }
    return std::move(out_);
  }

 private:
  template <typename... Parts>
  void say(const Parts&... parts) {
    out_.findings.push_back(concat(parts...));
  }

  template <typename... Parts>
  void detail(const Parts&... parts) {
    out_.details.push_back(concat(parts...));
  }

  bool is_on_host() const { return trace_.devices[0].starts_with("cpu"); }

  void explain_failure(const FailedRequest& failure) {
    const Bytes need = judge_failure(failure);
    const WhatGrew growth = what_grew(trace_, failure.before);
    std::optional<Crowding> crowding = room_ ? find_crowding(trace_, need, *room_) : std::nullopt;
    const bool others_have_more =
        crowding && !crowding->is_leak && shares_of(trace_).outside() > need;
    const bool leaks = !growth.leak.empty() && !others_have_more;
    if (!leaks && !crowding) {
      say_holder(failure.before, out_.findings);
      if (!is_on_host()) add_remedies(trace_, options_, room_, out_);
      if (is_on_host() && room_ && need > *room_)
        out_.advice.push_back(advice_on_demand(need, *room_));
      if (room_ && need > *room_) advise_on_activations(failure.before);
      out_.details.insert(out_.details.begin(), growth.sentences.begin(), growth.sentences.end());
      return;
    }

    out_.findings.clear();
    const std::string request =
        concat("Then a request for ", format_bytes(failure.request.size), " failed, with ",
               format_bytes(need - failure.request.size), " live.");
    if (leaks) {
      say_leak(growth);
      out_.details.insert(out_.details.begin(), request);
      if (const Bytes rest = excess(need, growth.leaked); room_ && rest > *room_) {
        out_.advice.push_back(concat("Even without it the job would need ", format_bytes(rest),
                                     ", with the request that failed, and it could have ",
                                     format_bytes(*room_), "."));
      }
    } else {
      out_.findings = {crowding->verdict, request};
      out_.advice = {crowding->advice};
      out_.details.insert(out_.details.end(), growth.sentences.begin(), growth.sentences.end());
      say_holder(failure.before, out_.details);
    }
  }

  void explain_peak() {
    const std::size_t peak = Profile(trace_).peak_played;
    if (!is_on_host()) {
      judge_peak();
    } else {
      say("Host memory: the trace has only the CPU's, of which ", format_bytes(trace_.device_peak),
          " is live at the peak.");
      if (room_ && trace_.device_peak > *room_)
        out_.advice.push_back(advice_on_demand(trace_.device_peak, *room_));
    }
    say_holder(peak, out_.findings);
    const WhatGrew growth = what_grew(trace_, peak);
    if (growth.leak.empty()) {
      out_.details.insert(out_.details.begin(), growth.sentences.begin(), growth.sentences.end());
    } else {
      const std::vector<std::string> usual = std::exchange(out_.findings, {});
      out_.details.insert(out_.details.begin(), usual.begin(), usual.end());
      say_leak(growth);
    }
    if (!is_on_host()) add_remedies(trace_, options_, room_, out_);
  }

  static bool is_graph(std::string_view keeper) { return keeper.ends_with("autograd graph"); }

  void say_leak(const WhatGrew& growth) {
    say("Leak: ", growth.leak);
    say(growth.sentences[0]);
    out_.details.insert(out_.details.begin(), growth.sentences.begin() + 1, growth.sentences.end());
    out_.advice.push_back(
        growth.keeper.empty()
            ? "To stop it, find what keeps those blocks from one iteration to the next."
        : is_graph(growth.keeper)
            ? concat(
                  "To stop it, run under torch.no_grad(), or store only .detach() or .item() in ",
                  growth.keeper.substr(0, growth.keeper.rfind(',')), ".")
            : concat("To stop it, empty or bound ", growth.keeper,
                     is_on_host() ? "." : ", or keep its tensors on the CPU."));
  }

  void advise_on_activations(std::size_t played) {
    const std::vector<Holder> holders = find_holders(trace_, played);
    if (holders.empty() || !is_graph(keeper_of(trace_, holders[0].stack))) return;
    out_.advice.insert(out_.advice.begin(),
                       "Those are activations: use a smaller batch or activation checkpointing, or "
                       "torch.no_grad() if no backward pass follows.");
  }

  /// Gives the live bytes and the request together.
  Bytes judge_failure(const FailedRequest& failure) {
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
    if (const DeviceShares shares = shares_of(trace_); shares.total > 0) detail(shares.text());
    if (failure.stack != 0)
      detail("The request came from ", trace_.stacks.stacks[failure.stack].site, ".");
    if (limited) {
      detail("The device had ", format_bytes(*failure.device_free),
             " free, so a limit such as set_per_process_memory_fraction refused the request.");
    }
    if (trace_.failures.size() > 1)
      detail("This was the last of ", trace_.failures.size(), " failed requests.");
    if (recorded)
      say_waste(concat("At that moment ", allocator_name(trace_), " held "), recorded->layout);
    return need;
  }

  void judge_peak() {
    const std::string live = format_bytes(trace_.device_peak);
    const ReplayResult subject =
        trace_.recording && !room_ ? recorded_result(trace_) : simulate_as_run(trace_, options_);
    const std::string who = trace_.recording && !room_               ? allocator_name(trace_)
                            : trace_.ran_under == RanUnder::kPyTorch ? "the model of PyTorch"
                                                                     : "tallyalloc, simulated,";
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
      detail("Most of the waste is idle. ", allocator_name(trace_),
             " gives that back before it fails, which stalls the job.");
    }
    say_reported_peak(subject.device.peak_held);
  }

  void say_reported_peak(Bytes modelled) {
    const Bytes held = trace_.peak_reserved.contains(0) ? trace_.peak_reserved.at(0) : 0;
    if (held == 0) return;
    detail(
        "The job itself held up to ", format_bytes(held), ".",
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
    detail(opening, format_bytes(total(layout)), parts, ".");
  }

  void say_holder(std::size_t played, std::vector<std::string>& among) const {
    const std::vector<Holder> holders = find_holders(trace_, played);
    if (holders.empty()) return;
    const Holder& it = holders[0];
    std::string source = it.blocks == 1 ? "" : concat(" of ", format_bytes(it.largest));
    if (it.stack != 0) source = concat(" from ", trace_.stacks.stacks[it.stack].site);
    among.push_back(concat("The largest holder is ", format_bytes(it.bytes), " in ",
                           count_of(it.blocks, "block"), source, ".",
                           keeper_sentence(trace_, it.stack)));
  }

  const Trace& trace_;
  const ExplainOptions& options_;
  std::optional<Bytes> room_;  // what the job could have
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
  explanation.details.push_back(concat("All this is about ", printable(trace.devices[device]),
                                       ", the ",
                                       trace.failures.empty() ? "fullest" : "one that ran out",
                                       " of ", trace.devices.size(), " devices."));
  return explanation;
}

}  // namespace tally
