#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using Allocating = OnSim;

TEST_F(Allocating, RoundsToTheUnitAndNotToASizeClass) {
  use(1);
  use(5 * kMiB + 513);
  EXPECT_EQ(tally().requested, 5 * kMiB + 514);
  EXPECT_EQ(tally().allocated, 5 * kMiB + 1536);
  EXPECT_EQ(tally().reserved, held());
}

TEST_F(Allocating, NothingGivesNullAndOpensNoDevice) {
  EXPECT_EQ(allocator->allocate({0, kGpu}), 0);
  allocator->deallocate(0);
  EXPECT_TRUE(allocator->ledger.snapshot().devices.empty());
}

TEST_F(Allocating, HonoursEveryPowerOfTwoAlignmentAndReusesSuchBlocks) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(mode);
    use(512);
    for (Bytes alignment = 1; alignment <= 4 * kGiB; alignment *= 2) {
      const Request request{3000, kGpu, Stream::kDefault, alignment};
      const Address block = allocator->allocate(request);
      EXPECT_EQ(block % std::max<Bytes>(alignment, 512), 0);
      allocator->deallocate(block);
      const Bytes before = held();
      allocator->allocate(request);
      EXPECT_EQ(held(), before) << mode << " " << alignment;
    }
  }
  EXPECT_THAT([&] { allocator->allocate({1, kGpu, Stream::kDefault, 48}); },
              fails_with(Errc::kInvalidArgument, "48"));
}

TEST_F(Allocating, ALargeAlignmentCostsAddressesButNoPages) {
  use(kMiB);
  allocator->allocate({kMiB, kGpu, Stream::kDefault, 16 * kGiB});
  EXPECT_EQ(held(), 4 * kMiB);
}

TEST_F(Allocating, OnADeviceThatIsNotThereNamesIt) {
  for (const int index : {-1, 1, 64, 1 << 30}) {
    EXPECT_THAT([&] { allocator->allocate({1, {DeviceType::kCuda, index}}); },
                fails_with(Errc::kNoDevice, "1 cuda device is visible"));
  }
  EXPECT_THAT([&] { allocator->allocate({1, {DeviceType::kHip, 0}}); },
              fails_with(Errc::kNoDevice, "hip"));
}

TEST_F(Allocating, KeepsDevicesApartAndFreesByThePointerAlone) {
  start("", {.devices = 2});
  use(4 * kMiB);
  const Address other = allocator->allocate({6 * kMiB, kOtherGpu});
  EXPECT_EQ(allocator->ledger.snapshot().sum(kOtherGpu).allocated, 6 * kMiB);
  allocator->deallocate(other, {}, kGpu);
  allocator->release(kGpu);
  EXPECT_EQ(held(), 10 * kMiB);
  allocator->release(kOtherGpu);
  EXPECT_EQ(held(), 4 * kMiB);
}

TEST_F(Allocating, ABadFreeIsReportedAndChangesNothing) {
  const Address live = use(4096);
  const Address freed = use_and_free(4096);
  const Tally before = tally();
  EXPECT_THAT([&] { allocator->deallocate(freed); },
              fails_with(Errc::kInvalidPointer, "a double free"));
  EXPECT_THAT([&] { allocator->deallocate(live + 512); },
              fails_with(Errc::kInvalidPointer, "points into"));
  EXPECT_THAT([&] { allocator->deallocate(0x1000); },
              fails_with(Errc::kInvalidPointer, "0x1000: it is not in"));
  EXPECT_EQ(tally(), before);
}

TEST_F(Allocating, OutOfMemoryGivesTheFiguresAndLeavesTheAllocatorUsable) {
  start("limit=64MiB", {.memory = kGiB});
  use(41 * kMiB);
  const Address shared = use(8 * kMiB);
  allocator->record_stream(shared, kSide);
  allocator->deallocate(shared);
  try {
    use(30 * kMiB);
    FAIL() << "it fitted";
  } catch (const OutOfMemory& error) {
    const Shortage& it = error.shortage();
    EXPECT_EQ(std::tuple(it.request, it.live, it.cached, it.pending, it.limit, it.device_free),
              std::tuple(30 * kMiB, 41 * kMiB, kMiB, 8 * kMiB, 64 * kMiB, kGiB - 50 * kMiB));
    EXPECT_STREQ(
        error.what(),
        "CUDA out of memory. Tried to allocate 30.00 MiB. GPU 0 has a total capacity of 1.00 GiB "
        "of which 974.00 MiB is free. tallyalloc holds 41.00 MiB live, 1.00 MiB cached and "
        "8.00 MiB pending, with a limit of 64.00 MiB. The largest holders: untagged 41.00 MiB in 1 "
        "block. With the setting overflow=SIZE, such a block would go to host memory instead.");
  }
  EXPECT_NE(use(23 * kMiB), 0);
  EXPECT_EQ(sim->meter().peak_held, 64 * kMiB);
}

TEST_F(Allocating, AnAbsurdSizeIsOutOfMemoryAndFlushesNothing) {
  use_and_free(8 * kMiB);
  for (const Bytes size :
       {81 * kGiB, Bytes{1} << 55, Bytes{1} << 60, kUnlimited - 100, kUnlimited}) {
    EXPECT_THROW(use(size), OutOfMemory);
  }
  EXPECT_THROW(allocator->allocate({1, kGpu, Stream::kDefault, Bytes{1} << 63}), OutOfMemory);
  EXPECT_EQ(held(), 8 * kMiB);
}

TEST_F(Allocating, TheWholeDeviceCanBeUsedWhateverWasCached) {
  for (const char* settings : {"mode=pages", "moves=off", "mode=segments"}) {
    start(settings, {.memory = kGiB});
    use_and_free(100, kSide);
    use_and_free(300 * kMiB, kSide);
    use_and_free(500 * kMiB);
    EXPECT_NE(use(kGiB), 0) << settings;
  }
}

TEST_F(Allocating, ALoweredLimitGivesIdleMemoryBack) {
  use_and_free(100 * kMiB);
  allocator->configuration.change("limit=40MiB");
  sim->finish_all();
  use(kMiB);
  EXPECT_LE(held(), 40 * kMiB);
}

/// Four idle stretches of 16 MiB, kept apart by live blocks.
class Fragmented : public OnSim {
 protected:
  void fragment(std::string_view settings) {
    start(settings);
    for (Address& block : idle) {
      block = use(16 * kMiB);
      use(2 * kMiB);
    }
  }

  void free_the_stretches() {
    for (const Address block : idle) allocator->deallocate(block);
  }

  std::array<Address, 4> idle{};
};

TEST_F(Fragmented, PagesMoveBeforeTheHeapGrowsAndOldMappingsOutliveTheirWork) {
  fragment("");
  free_the_stretches();
  use(64 * kMiB);
  EXPECT_EQ(held(), 72 * kMiB);
  EXPECT_EQ(tally().pages_moved, 32);
  for (int i = 0; i < 100; ++i) use_and_free(512);
  EXPECT_EQ(calls(Call::kUnmap), 0);
  sim->finish_all();
  for (int i = 0; i < 100; ++i) use_and_free(512);
  EXPECT_EQ(calls(Call::kUnmap), 32);
  EXPECT_EQ(waited(), Nanos{});
}

TEST_F(Fragmented, WithMovesCompletedOnlyFinishedPagesMove) {
  fragment("moves=completed");
  free_the_stretches();
  use(32 * kMiB);
  EXPECT_EQ(tally().pages_moved, 0);
  sim->finish_all();
  use(32 * kMiB);
  EXPECT_EQ(tally().pages_moved, 16);
}

TEST_F(Fragmented, WithMovesOffNoneDo) {
  fragment("moves=off");
  free_the_stretches();
  sim->finish_all();
  use(32 * kMiB);
  EXPECT_EQ(held(), 104 * kMiB);
}

TEST_F(Allocating, RecurringMovesGetAMarginUnlessALimitForbidsIt) {
  // Each round needs 240 MiB at most, but leaves its idle memory in two parts.
  const auto run = [this](std::string_view settings) {
    start(settings);
    Address divider = use(2 * kMiB);
    std::uint64_t moved_earlier = 0;
    for (int round = 0; round < 12'000; ++round) {
      if (round == 10'000) moved_earlier = tally().pages_moved;
      sim->set_time(std::chrono::milliseconds(10 * round));
      sim->finish_all();
      allocator->deallocate(divider);
      const Address front = use(10 * kMiB);
      divider = use(2 * kMiB);
      allocator->deallocate(front);
      use_and_free(238 * kMiB);
    }
    return tally().pages_moved - moved_earlier;
  };
  EXPECT_EQ(run(""), 0);
  EXPECT_GT(held(), 240 * kMiB);
  EXPECT_LE(held(), 270 * kMiB);
  EXPECT_GT(run("limit=240MiB"), 2000);
  EXPECT_EQ(sim->meter().peak_held, 240 * kMiB);
  EXPECT_EQ(waited(), Nanos{});
}

TEST_F(Allocating, TakesWhatABusyStreamFreedLongAgoIfThereWereCallsMeanwhile) {
  for (const int calls_each_time : {64, 0}) {
    start("streams=durable");
    use(512);
    use_and_free(64 * kMiB, kSide);
    const Bytes before = held();
    for (int tick = 1; tick <= 30; ++tick) {
      sim->set_time(std::chrono::milliseconds(10 * tick));
      sim->queue_work(0, kSide);
      for (int call = 0; call < calls_each_time; ++call) use_and_free(512);
    }
    use(64 * kMiB);
    EXPECT_EQ(held() - before, calls_each_time > 0 ? 0 : 64 * kMiB);
    EXPECT_EQ(waited(), Nanos{});
  }
}

TEST_F(Allocating, TrimGivesBackIdleSegmentsBeforeANewPeak) {
  for (const auto& [trim, peak] : {std::pair("off", 96 * kMiB), std::pair("on", 64 * kMiB)}) {
    start(std::string("mode=segments,trim=") + trim);
    use_and_free(32 * kMiB);
    use(64 * kMiB);
    EXPECT_EQ(sim->meter().peak_held, peak);
  }
}

TEST_F(Allocating, AtAnAddressBringsPagesBackThereOrSaysWhyNot) {
  const Address kept = use(2 * kMiB);
  const Address gone = use_and_free(10 * kMiB);
  allocator->release();
  const auto at = [&](Address address) {
    return allocator->allocate({.size = 3 * kMiB, .device = kGpu, .address = address});
  };
  EXPECT_EQ(at(gone + 5 * kMiB), gone + 5 * kMiB);
  EXPECT_EQ(held(), 6 * kMiB);
  for (const Address taken : {kept, gone + 3 * kMiB, Address{512}}) {
    EXPECT_THAT([&] { at(taken); }, fails_with(Errc::kInvalidArgument, "in use, or not in"));
  }
  EXPECT_THAT([&] { at(gone + 1); }, fails_with(Errc::kInvalidArgument, "no multiple of 512"));
}

TEST_F(Allocating, ASegmentIsCutDownOnlyIfAFlushWouldLeaveNoRoomForTheUsualSize) {
  for (const auto& [limit, expected] : {std::pair("20MiB", 20 * kMiB), {"18MiB", 6 * kMiB}}) {
    start(std::string("mode=segments,limit=") + limit);
    use_and_free(kKiB);
    use(4 * kMiB);
    EXPECT_EQ(held(), expected) << limit;
  }
}

TEST_F(Allocating, SegmentsHaveTheSizesThatPyTorchsHave) {
  for (const auto& [size, segment] : {std::pair(kMiB, 2 * kMiB),
                                      {kMiB + 1, 20 * kMiB},
                                      {10 * kMiB, 10 * kMiB},
                                      {1025 * kMiB, 1026 * kMiB}}) {
    start("mode=segments");
    use(size);
    EXPECT_EQ(held(), segment) << size;
  }
}

}  // namespace
}  // namespace tally::test
