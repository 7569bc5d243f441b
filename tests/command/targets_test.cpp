// The project's targets on the recorded traces. The device and its clock are simulated, so these
// figures are the same on every machine.
#include <gtest/gtest.h>

#include <filesystem>

#include "command/replay/replay.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

std::vector<ReplayResult> replay_ten(std::string_view settings, std::uint32_t loops = 0,
                                     const Timing& timing = {}) {
  ReplayOptions options{.timing = timing, .loops = loops};
  options.settings = options.settings.with(settings);
  std::vector<ReplayResult> results;
  for (const auto& file : std::filesystem::directory_iterator(TALLY_TRACES)) {
    if (file.path().extension() != ".gz") continue;
    results.push_back(replay(read_trace(file.path()), options));
    EXPECT_EQ(results.back().out_of_memory, std::nullopt);
  }
  EXPECT_EQ(results.size(), 10);
  return results;
}

double mean_efficiency(const std::vector<ReplayResult>& results) {
  double sum = 0;
  for (const ReplayResult& result : results) sum += result.efficiency();
  return sum / static_cast<double>(results.size());
}

TEST(Targets, EfficiencyAndDriverTime) {
  const auto results = replay_ten("");
  Nanos driver_time{};
  for (const ReplayResult& result : results) {
    EXPECT_GE(result.efficiency(), 0.97) << result.trace;
    EXPECT_LE(*result.late_driver_share, 0.015) << result.trace;
    EXPECT_EQ(result.device.waited, 0ms) << result.trace;
    driver_time += result.device.driver_time;
  }
  EXPECT_GE(mean_efficiency(results), 0.987);
  EXPECT_LE(driver_time / 10, 100ms);
}

TEST(Targets, MovesDieDownInALongRun) {
  const auto results = replay_ten("", 20);
  for (const ReplayResult& result : results) {
    EXPECT_LE(*result.late_driver_share, 0.0075) << result.trace;
    EXPECT_GE(result.efficiency(), 0.95) << result.trace;
  }
  EXPECT_GE(mean_efficiency(results), 0.983);
}

TEST(Targets, ASlowDriverGetsFewerCallsAndCostsLittleMemory) {
  const auto results = replay_ten("", 0, {Prices().times(20)});
  Nanos driver_time{};
  for (const ReplayResult& result : results) driver_time += result.device.driver_time;
  EXPECT_GE(mean_efficiency(results), 0.975);
  EXPECT_LE(driver_time / 10, 1.25 * 909ms) << "expandable_segments takes 909 ms";
}

TEST(Targets, HeadroomCostsAJobThatNeedsTheWholeDeviceLittle) {
  for (const auto& file : std::filesystem::directory_iterator(TALLY_TRACES)) {
    if (file.path().extension() != ".gz") continue;
    const Trace trace = read_trace(file.path());
    ReplayOptions options{.device_memory = trace.device_peak / 100 * 102};
    const ReplayResult with = replay(trace, options);
    options.settings = options.settings.with("headroom=0");
    const Nanos more = with.device.driver_time - replay(trace, options).device.driver_time;
    EXPECT_EQ(with.out_of_memory, std::nullopt) << trace.name;
    EXPECT_LE(more, trace.events.back().time / 200) << trace.name;
    std::printf("%s: %.3f%% of its time more\n", trace.name.c_str(),
                100.0 * more / trace.events.back().time);
  }
}

TEST(Targets, Segments) {
  EXPECT_GE(mean_efficiency(replay_ten("mode=segments")), 0.70);
  EXPECT_GE(mean_efficiency(replay_ten("mode=segments,trim=on")), 0.85);
}

TEST(Targets, SeveralBusyStreams) {
  const ReplayResult result = replay(read_trace(TALLY_TRACES "/multi_stream/fsdp_sharded.csv.gz"));
  EXPECT_EQ(result.peak_live, 42'465'505'164);
  EXPECT_GE(result.efficiency(), 0.97);
  EXPECT_EQ(result.device.waited, 0ms);
}

TEST(Targets, OverflowCarriesAJobThroughOnTooSmallADevice) {
  for (const auto& file : std::filesystem::directory_iterator(TALLY_TRACES)) {
    if (file.path().extension() != ".gz") continue;
    const Trace trace = read_trace(file.path());
    ReplayOptions options{.device_memory = trace.device_peak / 100 * 95};
    options.settings = options.settings.with("overflow=32GiB");
    const ReplayResult result = replay(trace, options);
    EXPECT_EQ(result.out_of_memory, std::nullopt) << result.trace;
    EXPECT_GE(result.device.peak_on_host, trace.device_peak / 20) << result.trace;
    std::printf("%s: %.1f%% of the peak on the host, for %.1f%% of the time\n",
                result.trace.c_str(),
                100 * static_cast<double>(result.device.peak_on_host) /
                    static_cast<double>(trace.device_peak),
                100 * result.host_time_share);
  }
}

TEST(Targets, OneReleaseAtEachCrossing) {
  for (const ReplayResult& result : replay_ten("release_threshold=4GiB")) {
    const Trace trace = read_trace(TALLY_TRACES "/" + result.trace + ".csv.gz");
    std::vector<Bytes> sizes(trace.blocks);
    Bytes freed = 0;
    std::uint64_t crossings = 0;
    for (const TraceEvent& event : trace.events) {
      if (event.op == TraceEvent::Op::kAlloc) sizes[event.block] = event.size;
      if (event.op == TraceEvent::Op::kFree) freed += sizes[event.block];
      if (freed >= 4 * kGiB) {
        freed = 0;
        ++crossings;
      }
    }
    EXPECT_EQ(result.releases, crossings) << result.trace;
  }
}

}  // namespace
}  // namespace tally
