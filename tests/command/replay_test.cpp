#include "command/replay/replay.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/sim/sim_backend.h"
#include "command/replay/verifier.h"
#include "tests/support/sim_fixture.h"
#include "tests/support/trace_text.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;
using Op = TraceEvent::Op;

TEST(Replay, ChargesTheDevicesCostsAndTheUnmapsStillOwed) {
  // Two pages are created, and then the first is moved beside a third.
  const ReplayResult result = replay(trace_of(
      kHeader + "0,alloc,1,2097152,0\n1,alloc,2,2097152,0\n2,free,1,,\n3,alloc,3,4194000,0\n"));
  EXPECT_EQ(result.device.driver_time,
            3 * (18us + 2us + 38us) + (2us + 38us + 26us) + Prices().of(Call::kStreamIdentify));
  EXPECT_EQ(result.device.peak_held, 6 * kMiB);
  EXPECT_EQ(result.peak_live, 2097152 + 4194000);
  EXPECT_EQ(result.late_driver_share, std::nullopt);
}

TEST(Replay, TheLateShareIsOfTheSecondHalfOfTheSteps) {
  const ReplayResult result = replay(trace_of(
      kHeader + "0,alloc,1,8388608,0\n1000,step,,,\n1500,alloc,2,2097152,0\n2000,step,,,\n"));
  EXPECT_DOUBLE_EQ(*result.late_driver_share, 0.058);
}

TEST(Replay, MoreStreamsThanPyTorchHasAreNotTakenToBeDurable) {
  const auto events_recorded = [](int streams) {
    std::string rows = kHeader;
    for (int i = 1; i <= streams; ++i)
      rows += concat("0,alloc,1,2097152,", i, "\n0,free,1,,\n0,step,,,\n");
    return replay(trace_of(rows)).device.count(Call::kEventRecord);
  };
  EXPECT_GT(events_recorded(128), 1000) << "each fence names every stream";
  EXPECT_LE(events_recorded(129), 2 * 129);
}

TEST(Replay, AStreamsWorkEndsAtAStepOr100MillisecondsLater) {
  const auto peak = [](const std::string& rest) {
    return replay(trace_of(kHeader + "0,alloc,1,2097152,1\n10,free,1,,\n" + rest)).device.peak_held;
  };
  EXPECT_EQ(peak("100009,alloc,2,2097152,2\n"), 4 * kMiB);
  EXPECT_EQ(peak("100010,alloc,2,2097152,2\n"), 2 * kMiB);
  EXPECT_EQ(peak("20,step,,,\n30,alloc,2,2097152,2\n"), 2 * kMiB);
}

TEST(Replay, ALoopSkipsFreesOfDeadBlocksAndFreesLiveOnesBeforeTheyRecur) {
  const Trace trace = trace_of(kHeader +
                               "0,alloc,1,100,0\n1,alloc,2,1000,0\n2,step,,,\n"
                               "3,free,1,,\n4,alloc,3,10,0\n5,step,,,\n6,free,2,,\n");
  const ReplayResult result = replay(trace, {.loops = 4});
  EXPECT_EQ(std::tuple(result.allocations, result.frees, result.peak_live, result.final_live),
            std::tuple(7, 6, 1100, 10));
  EXPECT_THAT([] { replay(trace_of(kHeader), {.loops = 1}); },
              fails_with(Errc::kInvalidArgument, "no step marks"));
}

TEST(Replay, StopsAtTheFirstRequestThatDoesNotFit) {
  const Trace trace = trace_of(kHeader + "0,alloc,1,4194304,0\n1,alloc,2,8388608,0\n2,free,1,,\n");
  const ReplayResult result = replay(trace, {.device_memory = 10 * kMiB});
  EXPECT_THAT(result.out_of_memory, testing::Optional(testing::HasSubstr("8.00 MiB")));
  EXPECT_EQ(result.allocations, 1);
}

TEST(Verifier, NoticesAWriteInAnyPageOfABlock) {
  const auto backend = make_cpu_backend();
  const auto executor = make_cpu_executor();
  const Verifier::Block block{.address = backend->allocate_segment(0, 9 * kMiB), .size = 9 * kMiB};
  Verifier verifier(*backend, *executor);
  for (const Address at : {block.address, round_up(block.address + 3 * kMiB, 2 * kMiB),
                           block.address + block.size - 1}) {
    verifier.write(block);
    verifier.read_back(block);
    verifier.check();
    *reinterpret_cast<char*>(at) ^= 1;
    verifier.read_back(block);
    EXPECT_THROW(verifier.check(), Corruption);
  }
  backend->free_segment(backend->demand_pass(0), 0, block.address);
}

using Recording = OnSim;

TEST_F(Recording, GivesATraceThatReplaysToTheSameFigures) {
  const ScratchFile file;
  start(concat("streams=durable,trace=", testing::TempDir(), "tally-%p.csv"), {.devices = 2});
  const PoolId pool = allocator->device(kGpu).pools.create();
  use_and_free(5 * kMiB, kSide, pool);
  allocator->device(kGpu).pools.release(pool);
  const Address block = allocator->allocate({777, kOtherGpu});
  allocator->record_stream(block, kSide);
  allocator->deallocate(block);
  allocator->release(kGpu);
  allocator->finish();

  const Trace trace = read_trace(file.path);
  std::vector<Op> ops;
  ops.reserve(trace.events.size());
  for (const TraceEvent& event : trace.events) ops.push_back(event.op);
  EXPECT_THAT(ops, testing::ElementsAre(Op::kPoolCreate, Op::kAlloc, Op::kFree, Op::kPoolRelease,
                                        Op::kAlloc, Op::kRecordStream, Op::kFree, Op::kRelease));
  const ReplayResult result = replay(trace);
  EXPECT_EQ(result.device.peak_held, sim->meter().peak_held);
  EXPECT_EQ(result.device.held, held());
}

TEST_F(Recording, ToABadPathIsAClearErrorAndToAFullDiskEndsOnlyTheTrace) {
  start("trace=/no/such/folder/t.csv");
  EXPECT_THAT([&] { use(1); },
              fails_with(Errc::kBadSetting, "cannot write '/no/such/folder/t.csv'"));
  allocator->configuration.change("trace=/dev/full");
  testing::internal::CaptureStderr();
  use_and_free(1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("No space left"));
  EXPECT_EQ(tally().frees, 1);
}

}  // namespace
}  // namespace tally::test
