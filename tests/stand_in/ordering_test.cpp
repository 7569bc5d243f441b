#include "tests/stand_in/fixture.h"

namespace stand_in::testing {
namespace {

constexpr auto kGlobal = CU_STREAM_CAPTURE_MODE_GLOBAL;
constexpr auto kThreadLocal = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
constexpr auto kRelaxed = CU_STREAM_CAPTURE_MODE_RELAXED;

class Streams : public StandIn {
 protected:
  void SetUp() override {
    StandIn::SetUp();
    a = new_stream();
    b = new_stream();
    block = map_page();
  }

  CUresult end(CUstream stream) { return cuStreamEndCapture(stream, &graph); }

  CUstream a = nullptr;
  CUstream b = nullptr;
  CUdeviceptr block = 0;
  CUgraph graph = nullptr;
};

using Capture = Streams;

unsigned long long id_of(CUstream stream) {
  unsigned long long id = 0;
  ok(cuStreamGetId(stream, &id));
  return id;
}

TEST_F(Streams, WorkTakesEffectOnlyWhenItFinishes) {
  launch_fill(a, block, kPage, 1);
  launch_fill(a, block, 3, 2);
  EXPECT_EQ(byte_at(block), 0);
  finish_one(a);
  EXPECT_EQ(byte_at(block), 1);
  expect(cuStreamQuery(a), 600);
  launch_check(a, block + 3, kPage - 3, 1);
  ok(cuStreamSynchronize(a));
  launch_check(a, block, 4, 2);
  expect(cuCtxSynchronize(), 0, "data");
}

TEST_F(Streams, UnorderedWorkRacesOnlyOnSharedBytesWithAWriter) {
  launch_check(a, block, 100, 0);
  launch_check(b, block, 100, 0);
  launch_touch(a, block + 100, 100);
  launch_touch(b, block + 200, 100);
  expect_violations("");
  launch_touch(b, block + 99, 1);
  expect_violations("race");
  launch_check(b, block + 199, 1, 0);
  expect_violations("race");
  finish(a);
  launch_touch(b, block, kPage);
}

TEST_F(Streams, RacesAreSeenThroughAliases) {
  const auto handle = new_handle();
  const CUdeviceptr alias = map_page(handle);
  launch_touch(a, map_page(handle), 8);
  launch_touch(b, alias, 8);
  expect_violations("race");
}

// H33
TEST_F(Streams, KernelsOfOneStreamOverlapUntilAFillComesBetweenThem) {
  const auto handle = new_handle();
  const CUdeviceptr first = map_page(handle);
  const CUdeviceptr alias = map_page(handle);
  const CUdeviceptr other = map_page(new_handle());
  launch_touch(a, first, 8);
  launch_touch(a, other, 8);
  launch_touch(a, alias, 8);
  expect_violations("alias");

  EXPECT_EQ(cuMemsetD32Async(other, 0, 1, a), CUDA_SUCCESS);
  launch_touch(a, first, 8);
  expect_violations("");
}

TEST_F(Streams, AWaitOrdersWhatCameBeforeTheRecordAndCarriesOn) {
  CUstream c = new_stream();
  launch_fill(a, block, 8, 1);
  CUevent event = mark(a);
  ok(cuStreamWaitEvent(b, event, 0));
  launch_touch(a, block + 8, 8);
  ok(cuEventRecord(event, a));
  ok(cuStreamWaitEvent(c, mark(b), 0));
  launch_check(c, block, 8, 1);
  finish_one(c);
  expect(cuEventQuery(event), 600);
  launch_touch(c, block + 8, 8);
  expect_violations("race");
}

TEST_F(Streams, EventsBelongToOneContextButAnyStreamMayWait) {
  CUevent event = new_event();
  ok(cuEventQuery(event));
  launch_touch(a, block, 1);
  ok(cuEventRecord(event, a));
  use_device(1);
  CUstream remote = new_stream();
  expect(cuEventRecord(event, remote), 400, "event");
  ok(cuStreamWaitEvent(remote, event, 0));
  ok(cuEventDestroy(event));
  expect(cuStreamQuery(remote), 600);
  expect(cuEventQuery(event), 400, "dead-handle");
}

TEST_F(Streams, TheLegacyStreamOrdersBlockingStreamsOnly) {
  launch_touch(new_stream(CU_STREAM_DEFAULT), block, 1);
  ok(cuStreamQuery(CU_STREAM_LEGACY));
  expect(cuEventQuery(mark(nullptr)), 600);
  launch_touch(CU_STREAM_PER_THREAD, block, 1);
  launch_touch(nullptr, block, 1);
  EXPECT_EQ(legacy_stream_uses(), 3U);
  expect_violations("");
  launch_touch(a, block, 1);
  expect_violations("race");
}

TEST_F(Streams, SpecialStreamsDependOnTheContextAndTheThread) {
  const auto legacy = id_of(nullptr);
  launch_touch(CU_STREAM_PER_THREAD, block, 1);
  on_another_thread([&] {
    EXPECT_EQ(id_of(CU_STREAM_LEGACY), legacy);
    launch_touch(CU_STREAM_PER_THREAD, block, 1);
  });
  expect_violations("race");
  CUcontext second = use_device(1);
  CUcontext found = nullptr;
  ok(cuStreamGetCtx(nullptr, &found));
  EXPECT_EQ(found, second);
  EXPECT_NE(id_of(nullptr), legacy);
}

TEST_F(Streams, HandlesAreRecycledWhileIdsAndQueuedWorkAreNot) {
  const auto id = id_of(a);
  launch_fill(a, block, 1, 5);
  ok(cuStreamDestroy(a));
  expect(cuStreamQuery(a), 400, "dead-handle");
  EXPECT_EQ(new_stream(), a);
  EXPECT_NE(id_of(a), id);
  ok(cuStreamQuery(a));
  launch_touch(a, block, 1);
  expect_violations("race");
  finish_all();
  EXPECT_EQ(byte_at(block), 5);
}

TEST_F(Streams, ABlockedWaitLetsOtherCallsThroughAndEndsWithTheWork) {
  set_waits_block(true);
  launch_fill(a, block, 1, 3);
  launch_touch(b, block + 1, 1);
  std::thread waiter([event = mark(a)] { ok(cuEventSynchronize(event)); });
  while (blocked_threads() == 0) std::this_thread::yield();
  finish(b);
  expect(cuStreamQuery(a), 600);
  EXPECT_EQ(blocked_threads(), 1);
  finish(a);
  EXPECT_EQ(blocked_threads(), 0);
  waiter.join();
}

TEST_F(Streams, AResetReleasesBlockedWaits) {
  set_waits_block(true);
  launch_touch(a, block, 1);
  std::thread waiter([this] { expect(cuStreamSynchronize(a), 4); });
  while (blocked_threads() == 0) std::this_thread::yield();
  reset();
  waiter.join();
}

TEST_F(Capture, WorkRunsOnlyAtReplayAndTheGraphKeepsItsMemory) {
  ok(cuStreamBeginCapture(a, kGlobal));
  launch_fill(a, block, 1, 6);
  ok(cuMemUnmap(map_page(), kPage));
  ok(end(a));
  finish_all();
  EXPECT_EQ(byte_at(block), 0);
  CUgraphExec exec = nullptr;
  ok(cuGraphInstantiate(&exec, graph, 0));
  ok(cuGraphDestroy(graph));
  ok(cuGraphLaunch(exec, b));
  expect(cuGraphLaunch(exec, a), 0, "race");
  finish_all();
  EXPECT_EQ(byte_at(block), 6);
  expect(cuMemUnmap(block, kPage), 0, "graph");
  map_page(new_handle(), block);
  expect(cuGraphLaunch(exec, a), 700, "graph");
  ok(cuGraphExecDestroy(exec));
  expect(cuGraphLaunch(exec, a), 400, "dead-handle");
}

TEST_F(Capture, MemoryIsFreeToGoOnceTheGraphIs) {
  const CUdeviceptr early = new_segment();
  const CUdeviceptr late = new_segment();
  ok(cuStreamBeginCapture(a, kRelaxed));
  launch_touch(a, early, 1);
  launch_touch(a, late, 1);
  expect(cuMemFree(early), 0, "graph");
  ok(end(a));
  ok(cuGraphDestroy(graph));
  ok(cuMemFree(late));
}

TEST_F(Capture, ModesDecideWhoMayMakeUnsafeCalls) {
  CUevent event = new_event();
  for (const auto begun : {kGlobal, kThreadLocal, kRelaxed}) {
    for (const auto caller : {kGlobal, kThreadLocal, kRelaxed}) {
      for (const bool own : {true, false}) {
        SCOPED_TRACE(::testing::Message() << begun << " " << caller << " " << own);
        const bool barred =
            own ? begun != kRelaxed && caller != kRelaxed : begun == kGlobal && caller == kGlobal;
        const auto call = [&] {
          CUstreamCaptureMode mode = caller;
          ok(cuThreadExchangeStreamCaptureMode(&mode));
          CUdeviceptr segment = 0;
          for (const auto result :
               {cuMemAlloc(&segment, 1), cuMemFree(segment), cuEventQuery(event)}) {
            EXPECT_EQ(result, barred ? 900 : 0);
          }
          expect_violations(barred ? "capture capture capture" : "");
          ok(cuThreadExchangeStreamCaptureMode(&mode));
        };
        ok(cuStreamBeginCapture(a, begun));
        own ? call() : on_another_thread(call);
        expect(end(a), barred ? 901 : 0);
      }
    }
  }
}

TEST_F(Capture, SomeCallsInvalidateItEvenWhenRelaxed) {
  CUevent outside = mark(b);
  unsigned long long id = 0;
  const std::pair<int, std::function<CUresult()>> cases[] = {
      {900, [&] { return cuStreamQuery(a); }},
      {900, [&] { return cuStreamSynchronize(a); }},
      {900, [&] { return cuStreamGetId(a, &id); }},
      {900, [&] { return cuStreamDestroy(a); }},
      {900, [&] { return cuCtxSynchronize(); }},
      {900, [&] { return cuMemcpyDtoHAsync(&id, block, 1, a); }},
      {905, [&] { return cuStreamWaitEvent(a, outside, 0); }},
      {906, [&] { return cuStreamWaitEvent(nullptr, mark(a), 0); }},
      {907, [&] { return cuEventQuery(mark(a)); }},
      {907, [&] { return cuEventSynchronize(mark(a)); }}};
  for (const auto& offence : cases) {
    ok(cuStreamBeginCapture(a, kRelaxed));
    on_another_thread([&] { expect(offence.second(), offence.first, "capture"); });
    CUstreamCaptureStatus status{};
    ok(cuStreamIsCapturing(a, &status));
    EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    expect(cuEventRecord(outside, a), 901);
    expect(end(a), 901);
  }
}

TEST_F(Capture, OnlyABlockingStreamClosesTheLegacyStreamOfItsDevice) {
  ok(cuStreamBeginCapture(a, kRelaxed));
  ok(cuStreamQuery(nullptr));
  ok(end(a));
  ok(cuStreamBeginCapture(CU_STREAM_PER_THREAD, kRelaxed));
  CUstreamCaptureStatus status{};
  expect(cuStreamIsCapturing(nullptr, &status), 906);
  use_device(1);
  mark(nullptr);
  ok(cuCtxSynchronize());
  use_device(0);
  mark(CU_STREAM_PER_THREAD);
  expect(cuEventRecord(new_event(), nullptr), 906, "capture");
  expect(end(CU_STREAM_PER_THREAD), 901);
}

TEST_F(Capture, AForkMustJoinAndItsBranchesMayNotRace) {
  for (const bool joined : {true, false}) {
    ok(cuStreamBeginCapture(a, kGlobal));
    launch_touch(a, block, 1);
    ok(cuStreamWaitEvent(b, mark(a), 0));
    launch_touch(b, block, 1);
    if (joined) ok(cuStreamWaitEvent(a, mark(b), 0));
    launch_touch(a, block, 1);
    expect(end(a), joined ? 0 : 904, joined ? "" : "race capture");
    ok(cuStreamQuery(b));
  }
}

TEST_F(Capture, ItBeginsAndEndsOnOneStreamAndThread) {
  expect(cuStreamBeginCapture(nullptr, kGlobal), 900, "capture");
  expect(end(a), 401, "capture");
  ok(cuStreamBeginCapture(a, kRelaxed));
  expect(cuStreamBeginCapture(a, kRelaxed), 401, "capture");
  on_another_thread([&] { ok(end(a)); });
  ok(cuStreamBeginCapture(a, kGlobal));
  ok(cuStreamWaitEvent(b, mark(a), 0));
  expect(end(b), 903, "capture");
  on_another_thread([&] { expect(end(a), 908, "capture"); });
  expect(end(a), 901);
}

TEST_F(Capture, ItsEventsAreOfNoUseOutsideIt) {
  ok(cuStreamBeginCapture(a, kRelaxed));
  ok(cuStreamBeginCapture(b, kRelaxed));
  CUevent event = mark(a);
  expect(cuStreamWaitEvent(b, event, 0), 902, "capture");
  expect(end(a), 901);
  expect(end(b), 901);
  expect(cuStreamWaitEvent(b, event, 0), 907, "capture");
  ok(cuEventRecord(event, a));
  ok(cuStreamWaitEvent(b, event, 0));
}

}  // namespace
}  // namespace stand_in::testing
