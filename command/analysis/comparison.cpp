#include "command/analysis/comparison.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "base/text.h"
#include "command/analysis/profile.h"
#include "command/analysis/recorded.h"
#include "command/replay/isolate.h"

namespace tally {
namespace {

/// Each thread has a table of the trace's blocks, so long traces get few.
constexpr std::size_t kMostBlocksInFlight = 10'000'000;

bool needs_a_process(const AllocatorSpec& spec) {
  return spec.plugin || spec.backend != "sim";
}

Bytes roomy_device(Bytes needed) {
  Bytes memory = ReplayOptions{}.device_memory;
  while (memory < needed) memory *= 2;
  return std::min(memory, kLargestDevice);
}

ReplayResult play(const Trace& trace, const AllocatorSpec& spec, const ReplayOptions& options) {
  if (!needs_a_process(spec)) return replay(trace, options);
  try {
    return isolate([&] { return replay(trace, options); });
  } catch (const Error& error) {
    if (error.code() == Errc::kInvalidArgument) throw;
    throw Error(error.code(), printable(spec.name), ": ", error.what());
  }
}

Outcome run(const Trace& trace, const AllocatorSpec& spec, const CompareOptions& wanted,
            Bytes memory) {
  ReplayOptions plain;
  plain.backend = spec.backend;
  plain.factory = spec.factory;
  plain.device_memory = memory;
  plain.timing = wanted.timing;
  plain.limit = spec.limit;
  ReplayOptions options = plain;
  options.watch = true;
  Outcome outcome{spec.name, spec.model, play(trace, spec, options)};
  ReplayResult& result = outcome.result;

  if (wanted.layout) {
    options = plain;
    options.survey_after = result.out_of_memory ? result.played + 1 : result.history.peak.played;
    if (const FailedRequest* const failure = trace.last_failure())
      options.survey_after = failure->before;
    result.layout = play(trace, spec, options).layout;
  }
  if (wanted.least_cap && spec.backend == "sim" && !result.inferred) {
    outcome.least_cap =
        find_least_cap(trace, result, spec.monotonic ? 0 : wanted.scan_events, [&](Bytes limit) {
          options = plain;
          options.limit = std::min(limit, spec.limit);
          if (limit > memory) options.device_memory = roomy_device(limit);
          return play(trace, spec, options);
        });
  }
  return outcome;
}

}  // namespace

Comparison compare(const Trace& trace, std::span<const AllocatorSpec> specs,
                   const CompareOptions& options) {
  Comparison comparison{.trace = trace.name,
                        .peak_live = Profile(trace).peak_live,
                        .outcomes = std::vector<Outcome>(specs.size()),
                        .timing_note = options.timing.note,
                        .failed_requests = trace.failures.size(),
                        .starts_mid_run = trace.start > 0,
                        .recorded_by = allocator_name(trace)};
  if (trace.recording)
    comparison.recorded = {"recorded", false, recorded_result(trace, trace.last_failure())};
  const Bytes memory = comparison.device_memory =
      options.device_memory.value_or(roomy_device(trace.device_peak + trace.device_peak / 16));

  std::mutex mutex;
  std::size_t done = 0;
  std::exception_ptr failure;
  const auto run_one = [&](std::size_t index) {
    try {
      comparison.outcomes[index] = run(trace, specs[index], options, memory);
      const std::lock_guard guard(mutex);
      if (options.progress)
        options.progress(static_cast<double>(++done) / static_cast<double>(specs.size()));
    } catch (const std::exception& error) {
      const std::lock_guard guard(mutex);
      if (specs[index].optional) {
        comparison.dropped = error.what();
      } else {
        failure = std::current_exception();
      }
    }
  };
  for (std::size_t i = 0; i < specs.size() && !failure; ++i) {
    if (needs_a_process(specs[i])) run_one(i);
  }
  if (failure) std::rethrow_exception(failure);

  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < specs.size(); i = next++) {
      if (!needs_a_process(specs[i])) run_one(i);
    }
  };
  const std::size_t threads =
      std::min({std::size_t{std::thread::hardware_concurrency()}, specs.size(),
                kMostBlocksInFlight / (trace.blocks + std::size_t{1})});
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
  if (comparison.dropped) comparison.outcomes.pop_back();
  return comparison;
}

}  // namespace tally
