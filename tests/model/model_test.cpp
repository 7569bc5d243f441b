// Plays many short jobs on each back end and mode.
// TALLY_MODEL_SEED=N replays one seed; TALLY_MODEL_SEEDS=N runs another number of them than usual.
#include <gtest/gtest.h>

#include "tests/model/job.h"
#include "tests/support/environment.h"

namespace tally::test {
namespace {

class Model : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  /// What a job meets depends on the driver's timing, so this plays on past the usual seeds until
  /// all that is expected has been met.
  void play(std::uint32_t usual_seeds, int threads) {
    const auto only = from_environment<std::uint32_t>("TALLY_MODEL_SEED");
    const std::uint32_t last =
        only.value_or(from_environment<std::uint32_t>("TALLY_MODEL_SEEDS").value_or(usual_seeds));
    const bool checks_coverage = !only && last >= usual_seeds;
    const auto lacks_any = [&] {
      return checks_coverage && std::ranges::any_of(expected, [this](const auto& it) {
               return it.second && coverage[it.first] == 0;
             });
    };
    for (std::uint32_t seed = only.value_or(1);
         (seed <= last || (seed <= 10 * usual_seeds && lacks_any())) && !HasFailure(); ++seed) {
      SCOPED_TRACE(concat("TALLY_MODEL_SEED=", seed));
      Job job({.rig = rig,
               .mode = mode,
               .seed = seed,
               .threads = threads,
               .durable_streams = seed % 3 == 2,
               .driver_fails = seed % 5 != 0 && seed % 5 != 3,
               .calm = 0.1,
               .steps_per_audit = threads == 1 ? 1U : 64U});
      job.play(3000);
      job.finish(coverage);
    }
    if (!checks_coverage || HasFailure()) return;
    for (const auto& [thing, possible] : expected)
      EXPECT_EQ(coverage[thing] > 0, possible) << thing;
  }

  void expect_covered(bool possible, std::initializer_list<std::string_view> things) {
    for (const std::string_view it : things) expected[it] = possible;
  }

  const std::string rig = std::get<0>(GetParam());
  const std::string mode = std::get<1>(GetParam());
  Coverage coverage;
  std::map<std::string_view, bool> expected;
};

TEST_P(Model, RandomJobsNeverShareLoseOrLeakMemory) {
  const bool shares = make_rig(rig, kGiB)->backend()->sharing() != nullptr;
  expect_covered(
      true, {"injected failures", "blocks at a chosen address", "releases", "out-of-memory errors",
             "reservations", "unrecorded uses", "caches over their limit",
             "memory returned by the timer", "blocks kept in a pool that could shrink",
             "blocks freed by a checkpoint", "blocks restored by a checkpoint"});
  expect_covered(mode == "pages", {"pages moved", "blocks paused", "blocks paused by name",
                                   "blocks freed while paused", "resumes that did not fit"});
  expect_covered(mode == "pages" && (rig == "sim" || rig == "cuda"),
                 {"blocks that overflowed", "blocks brought back"});
  expect_covered(rig != "cpu",
                 {"announced captures", "unannounced captures", "releases put off", "pinned blocks",
                  "streams replaced", "blocks on a stream promised to last"});
  expect_covered(shares, {"exports"});
  expect_covered(shares && mode == "pages", {"imports", "imports refused after a free"});
  play(24, 1);
}

TEST_P(Model, NeitherDoThreadsThatShareBlocksAndStreams) {
  expect_covered(true, {"overlapping calls", "injected failures", "releases"});
  play(6, 4);
}

INSTANTIATE_TEST_SUITE_P(EachBackEnd, Model,
                         testing::Combine(testing::ValuesIn(rig_names()),
                                          testing::Values("pages", "segments")),
                         [](const auto& it) {
                           return std::get<0>(it.param) + "_" + std::get<1>(it.param);
                         });

}  // namespace
}  // namespace tally::test
