// Plays a few long jobs, each on one allocator, and checks that what they hold does not creep up.
// TALLY_SOAK_OPERATIONS=N shares N calls among them. Without it, the first job alone has a taste.
#include <gtest/gtest.h>
#include <malloc.h>

#include <cmath>
#include <cstdio>

#include "base/process_size.h"
#include "tests/model/job.h"
#include "tests/support/environment.h"

namespace tally::test {
namespace {

struct Gauge {
  const char* name;
  bool in_bytes;
  /// The last quarter's mean may pass the second's by this part of it, plus `leeway`. A steady leak
  /// from nothing would add 133%. The first quarter is for tables to reach their size.
  double tolerance;
  std::uint64_t leeway;
};

constexpr std::array<Gauge, 7> kGauges{{{"host heap in use", true, 0, 256 * kKiB},
                                        {"host memory resident", true, 0.25, 4 * kMiB},
                                        {"host address space", true, 0.25, 0},
                                        {"host mappings", false, 0.25, 4},
                                        {"device address space", true, 0.25, 0},
                                        {"device mappings", false, 0.25, 32},
                                        {"events", false, 0, 512}}};
using Readings = std::array<std::uint64_t, kGauges.size()>;

Readings read_gauges(const Job& job) {
  const struct mallinfo2 heap = mallinfo2();
  const ProcessSize size = process_size();
  const Witness::Holdings device = job.holdings();
  return {heap.uordblks + heap.hblkhd,
          size.resident,
          size.addresses,
          process_mappings(),
          device.addresses,
          device.mappings,
          device.events};
}

struct Leg {
  Job::Options options;
  double share = 0;  ///< Of the operations.
};

/// The simulated device is many times as fast as the others, and gets the bulk.
std::vector<Leg> legs() {
  std::vector<Leg> all{{{"sim", "pages"}, 0.46}};
  if (std::getenv("TALLY_SOAK_OPERATIONS") == nullptr) return all;
  const std::vector<std::string> rigs = rig_names();
  for (const std::string& rig : rigs) {
    if (rig == "sim") continue;
    const double share = 0.02 / 2 / static_cast<double>(rigs.size() - 1);
    for (const char* mode : {"pages", "segments"}) all.push_back({{rig, mode}, share});
  }
  all.push_back({{.rig = "sim", .mode = "pages", .threads = 4}, 0.02});
  all.push_back({{.rig = "sim", .mode = "pages", .durable_streams = true}, 0.25});
  all.push_back({{"sim", "segments"}, 0.25});
  return all;
}

using Soak = testing::TestWithParam<Leg>;

TEST_P(Soak, HostMemoryAddressSpaceAndMappingsStayFlat) {
  const auto in_all = from_environment<std::uint64_t>("TALLY_SOAK_OPERATIONS").value_or(400'000);
  auto [options, share] = GetParam();
  const auto operations =
      static_cast<std::uint64_t>(std::ceil(static_cast<double>(in_all) * share));
  constexpr std::uint64_t kQuarters = 4;
  constexpr std::uint64_t kSamples = 200;  // of each quarter
  options.seed = 1;
  options.driver_fails = true;
  options.calm = 0.5;
  options.steps_per_audit = 256;
  Job job(options);
  std::array<Readings, kQuarters> sums{};
  for (std::uint64_t sample = 0; sample < kQuarters * kSamples; ++sample) {
    job.play(operations * (sample + 1) / (kQuarters * kSamples));
    if (HasFailure()) return;
    const Readings readings = read_gauges(job);
    for (std::size_t i = 0; i < kGauges.size(); ++i) sums[sample / kSamples][i] += readings[i];
  }
  Coverage coverage;
  job.finish(coverage);

  std::vector<Row> rows{{"mean of each quarter", "1st", "2nd", "3rd", "4th"}};
  for (std::size_t i = 0; i < kGauges.size(); ++i) {
    const Gauge& gauge = kGauges[i];
    const auto mean = [&](std::size_t quarter) { return sums[quarter][i] / kSamples; };
    Row& row = rows.emplace_back(Row{gauge.name});
    for (std::size_t quarter = 0; quarter < kQuarters; ++quarter) {
      row.push_back(gauge.in_bytes ? format_bytes(mean(quarter)) : concat(mean(quarter)));
    }
    const auto margin = static_cast<std::uint64_t>(static_cast<double>(mean(1)) * gauge.tolerance);
    EXPECT_LE(mean(3), mean(1) + margin + gauge.leeway) << gauge.name << " is not flat";
  }
  const std::string title = concat(
      options.rig, ", ", options.mode, options.durable_streams ? ", durable streams, " : ", ",
      count_of(static_cast<std::uint64_t>(options.threads), "thread"), ": ", job.operations(),
      " operations, ", coverage["allocations"], " allocations, ", coverage["pages moved"],
      " pages moved, ", coverage["releases"], " releases, ", coverage["injected failures"],
      " injected failures");
  std::fputs(concat(title, "\n", format_table(rows, wants_colour(stdout))).c_str(), stdout);
}

INSTANTIATE_TEST_SUITE_P(EachLeg, Soak, testing::ValuesIn(legs()));

}  // namespace
}  // namespace tally::test
