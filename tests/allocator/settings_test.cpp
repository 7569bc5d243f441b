#include "allocator/settings.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/text.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using testing::HasSubstr;

Settings parsed(std::string_view text) {
  return Settings{}.with(text);
}

TEST(Settings, TakeEitherSeparatorAnyCaseAndSpaces) {
  EXPECT_EQ(
      parsed(" Mode:Segments, trim = True,,limit=40GiB,moves:completed,log=1,trace=a:b=%p.csv,"),
      (Settings{.mode = Mode::kSegments,
                .moves = Moves::kCompleted,
                .trim = true,
                .limit = {40 * kGiB},
                .trace = "a:b=%p.csv",
                .log = true}));
}

TEST(Settings, ThePolicyIsStrictOnceASizeIsGiven) {
  EXPECT_EQ(parsed("").policy(), ReleasePolicy::kAdaptive);
  EXPECT_EQ(parsed("release_threshold=4GiB").policy(), ReleasePolicy::kStrict);
  EXPECT_EQ(parsed("release_policy=adaptive,release_threshold=4GiB").policy(),
            ReleasePolicy::kAdaptive);
  EXPECT_EQ(parsed("release_threshold=0"), parsed("release_threshold=off"));
}

TEST(Settings, ALimitIsASizeOrAFractionAndTheLastOneWins) {
  EXPECT_EQ(parsed("limit=0.25").limit.on(8 * kGiB), 2 * kGiB);
  EXPECT_EQ(parsed("limit=1GiB,limit=50%").limit.on(8 * kGiB), 4 * kGiB);
  EXPECT_EQ(parsed("limit=0.5,limit=4096").limit.on(8 * kGiB), 4096);
  EXPECT_EQ(parsed("limit=0.5,limit=1").limit.on(8 * kGiB), kUnlimited);
}

TEST(Settings, AThresholdOrACacheLimitMayBeAPercentageOfTheDevice) {
  EXPECT_EQ(parsed("release_threshold=50%").release_threshold->on(8 * kGiB), 4 * kGiB);
  EXPECT_EQ(parsed("release_threshold=50%").policy(), ReleasePolicy::kStrict);
  EXPECT_EQ(parsed("release_threshold=50%,release_threshold=1G").release_threshold->on(8 * kGiB),
            kGiB);
  EXPECT_EQ(parsed("release_threshold=50%,release_threshold=auto"), parsed(""));
  EXPECT_EQ(parsed("cache_limit=12.5 %").cache_limit.on(8 * kGiB), kGiB);
  EXPECT_EQ(parsed("cache_limit=5%,cache_limit=off"), parsed(""));
}

TEST(Settings, ReadBackFromTheirOwnText) {
  for (const char* text : {"", "release_threshold=33.3%,cache_limit=1%",
                           "limit=0.3,release_threshold=off,streams=durable",
                           "limit=1B,release_threshold=1.5G,release_policy=adaptive,trace=t.csv"}) {
    EXPECT_EQ(parsed(parsed(text).text()), parsed(text)) << text;
  }
}

TEST(Settings, AMistakeIsNamedWithTheNearestValidForm) {
  for (const auto& [text, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {"relase_threshold=1G", "'relase_threshold': did you mean 'release_threshold'"},
           {"threshold=1G", "did you mean 'release_threshold'"},
           {"mode=segmnts", "'segmnts' for mode: did you mean 'segments'"},
           {"release_threshold=4GiG", "did you mean '4GiB'"},
           {"release_threshold=of", "did you mean 'off'"},
           {"release_threshold=-1", "'-1' for release_threshold"},
           {"release_threshold=0.5", "did you mean '50%'"},
           {"release_threshold=150%", "did you mean '100%'"},
           {"release_threshold=0%", "did you mean 'off'"},
           {"cache_limit=half%", "did you mean '50%'"},
           {"limit=1.5", "'1.5' for limit"},
           {"limit=150%", "'150%' for limit"},
           {"limit=0", "did you mean 'off'"},
           {"limit=nan", "'nan' for limit"},
           {"trim", "trim needs a value"}}) {
    EXPECT_THAT([given = text] { parsed(given); }, fails_with(Errc::kBadSetting, message)) << text;
  }
}

TEST(Settings, APathWithAZeroByteIsRefusedRatherThanCutShort) {
  EXPECT_THAT([] { parsed(std::string("trace=model.pt") + '\0' + ".csv"); },
              fails_with(Errc::kBadSetting, "'model.pt\\x00.csv' for trace"));
}

using Configure = OnSim;

TEST_F(Configure, ChangesAllTheSettingsOrNone) {
  allocator->configuration.change("mode=segments");
  use_and_free(kMiB);
  EXPECT_THAT([&] { allocator->configuration.change("limit=1GiB,mode=pages"); },
              fails_with(Errc::kBadSetting, "mode cannot change"));
  EXPECT_THAT([&] { allocator->configuration.change("limit=1GiB,oops=1"); },
              fails_with(Errc::kBadSetting));
  EXPECT_EQ(allocator->configuration.settings(), parsed("mode=segments"));
}

TEST_F(Configure, APercentageIsOfEachDevicesMemory) {
  start("release_threshold=25%", {.memory = 64 * kMiB});
  use_and_free(15 * kMiB);
  EXPECT_EQ(tally().releases, 0);
  use_and_free(kMiB);
  EXPECT_EQ(tally().releases, 1);
}

TEST_F(Configure, TheFractionIsTheLowerOfTheLimitAndTheDevicesOwn) {
  start("limit=16MiB", {.memory = 64 * kMiB});
  EXPECT_EQ(allocator->configuration.fraction(kGpu), 0.25);
  allocator->configuration.set_fraction(kGpu, 0.5);
  EXPECT_EQ(allocator->configuration.fraction(kGpu), 0.25);
  allocator->configuration.change("limit=75%");
  EXPECT_EQ(allocator->configuration.fraction(kGpu), 0.5);
}

TEST_F(Configure, ATraceFileHasOneWriterAtATime) {
  const std::string path = concat(testing::TempDir(), "one-writer-", getpid(), ".csv");
  start(concat("trace=", path));
  use_and_free(12345);
  Allocator second(sim, parsed(concat("trace=", path)), hosting);
  EXPECT_THAT([&] { second.allocate({1, kGpu}); },
              fails_with(Errc::kBadSetting, "another allocator is recording to it"));
  start("");
  std::stringstream written;
  written << std::ifstream(path).rdbuf();
  EXPECT_THAT(written.str(), testing::ContainsRegex("^#.*alloc,1,12345,.*free,1,"));
  second.deallocate(second.allocate({1, kGpu}));
  std::remove(path.c_str());
}

TEST(ModeChoice, MayChangeWhileBlocksAreLiveAndLeavesNoMemoryBehind) {
  auto sim = std::make_shared<SimBackend>();
  HostProgram route;
  Allocator allocator(sim, {}, {.program = [&] { return route; }});
  std::vector<Address> blocks;
  for (const bool pages : {false, true, false, true, false}) {
    route.exporter = pages ? "" : "an engine";
    allocator.configuration.review_modes();
    for (const Bytes size : {Bytes{1000}, 12 * kMiB}) {
      allocator.deallocate(allocator.allocate({size, kGpu}));
      blocks.push_back(allocator.allocate({size, kGpu}));
      const Placement where = allocator.locate(blocks.back()).value_or(Placement{});
      EXPECT_TRUE(where.paged || !pages || size < kMiB);
      EXPECT_FALSE(where.pooled || (where.paged && !pages));
    }
    EXPECT_EQ(allocator.device(kGpu).views.mode().pages(), pages);
    allocator.validate();
  }
  for (const Address block : blocks) allocator.deallocate(block);
  allocator.release();
  EXPECT_EQ(sim->meter().held, 0);
}

TEST(ModeChoice, AutoPicksSegmentsWherePagesWouldBreakSomethingAndSaysWhy) {
  SimBackend one;
  SimBackend two({.devices = 2});
  const HostProgram silent{.reports_peer_access = false};
  EXPECT_TRUE(choose_mode(one, kGpu, Mode::kAuto, silent).pages());
  EXPECT_TRUE(choose_mode(two, kGpu, Mode::kAuto, {}).pages());
  EXPECT_TRUE(choose_mode(two, kGpu, Mode::kPages, silent).pages());
  EXPECT_THAT(choose_mode(two, kGpu, Mode::kAuto, silent).text(),
              HasSubstr("segments: several GPUs"));
  EXPECT_EQ(choose_mode(one, kGpu, Mode::kAuto, {.exporter = "vLLM"}).text(),
            "segments: buffers may be exported or registered by vLLM");
}

}  // namespace
}  // namespace tally::test
