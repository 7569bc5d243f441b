#include "allocator/settings.h"

#include <gtest/gtest.h>

#include <cstdlib>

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
                .limit = 40 * kGiB,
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
  EXPECT_EQ(parsed("limit=0.25").limit_on(8 * kGiB), 2 * kGiB);
  EXPECT_EQ(parsed("limit=1GiB,limit=50%").limit_on(8 * kGiB), 4 * kGiB);
  EXPECT_EQ(parsed("limit=0.5,limit=4096").limit_on(8 * kGiB), 4096);
  EXPECT_EQ(parsed("limit=0.5,limit=1").limit_on(8 * kGiB), kUnlimited);
}

TEST(Settings, ReadBackFromTheirOwnText) {
  for (const char* text : {"", "limit=0.3,release_threshold=off,streams=durable",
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
  allocator->configure("mode=segments");
  use_and_free(kMiB);
  EXPECT_THAT([&] { allocator->configure("limit=1GiB,mode=pages"); },
              fails_with(Errc::kBadSetting, "mode cannot change"));
  EXPECT_THAT([&] { allocator->configure("limit=1GiB,oops=1"); }, fails_with(Errc::kBadSetting));
  EXPECT_EQ(allocator->settings(), parsed("mode=segments"));
}

TEST(ModeChoice, AutoPicksSegmentsWherePagesWouldBreakSomethingAndSaysWhy) {
  SimBackend one;
  SimBackend two({.devices = 2});
  const Route silent{.reports_peer_access = false};
  EXPECT_TRUE(choose_mode(one, kGpu, Mode::kAuto, silent).pages());
  EXPECT_TRUE(choose_mode(two, kGpu, Mode::kAuto, {}).pages());
  EXPECT_TRUE(choose_mode(two, kGpu, Mode::kPages, silent).pages());
  EXPECT_THAT(choose_mode(two, kGpu, Mode::kAuto, silent).text(),
              HasSubstr("segments: several GPUs"));
  EXPECT_EQ(choose_mode(one, kGpu, Mode::kAuto, {.exporter = "vLLM"}).text(),
            "segments: buffers may be exported or registered by vLLM");
}

TEST(ModeChoice, ExportersAreFoundInTheEnvironment) {
  for (const auto& [name, yes, no, reason] :
       {std::tuple("PYTORCH_CUDA_ALLOC_CONF", "a:1, expandable_segments: False",
                   "expandable_segments:True", "expandable_segments:False"),
        std::tuple("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", "0", "NCCL")}) {
    setenv(name, yes, 1);
    EXPECT_THAT(find_exporter(), HasSubstr(reason));
    setenv(name, no, 1);
    EXPECT_EQ(find_exporter(), "");
    unsetenv(name);
  }
}

TEST(ModeChoice, ServingEnginesAreKnownByTheirCommandOrTheirLibraries) {
  EXPECT_EQ(engine_of_argument("/opt/env/bin/vllm"), "vLLM");
  EXPECT_EQ(engine_of_argument("VLLM::EngineCore"), "vLLM");
  EXPECT_EQ(engine_of_argument("sglang.launch_server"), "SGLang");
  EXPECT_EQ(engine_of_argument("/envs/vllm/bin/python"), "");
  EXPECT_EQ(engine_of_library("/usr/lib/python3/dist-packages/sgl_kernel/ops.so"), "SGLang");
  EXPECT_EQ(engine_of_library("/envs/vllm/lib/site-packages/torch/lib/libc10.so"), "");
}

}  // namespace
}  // namespace tally::test
