// The contract of backends/backend.h, on every back end.
#include <gtest/gtest.h>

#include <array>
#include <bit>

#include "tests/support/errors.h"
#include "tests/support/rig.h"

namespace tally::test {
namespace {

constexpr Stream kDefault = Stream::kDefault;

class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override {
    rig->verify();
    rig->verify_returned();
  }

  void write_and_read(Address at, Bytes size) {
    rig->fill(0, kDefault, at, size, 0x5A);
    rig->check(0, kDefault, at, size, 0x5A);
    rig->finish_all();
  }

  std::unique_ptr<Rig> rig = make_rig(GetParam(), 64 * kMiB);
  std::shared_ptr<Backend> backend = rig->backend();
  const Bytes page = backend->open(0).granularity;
  const std::array<int, 1> self{0};
};

TEST_P(Conformance, DescribesItsDevices) {
  ASSERT_GE(backend->device_count(), 1);
  EXPECT_FALSE(backend->describe(0).name.empty());
  EXPECT_LE(backend->free_memory(0), backend->describe(0).memory);
  EXPECT_LT(backend->current_device(), backend->device_count());
  EXPECT_TRUE(std::has_single_bit(page));
}

TEST_P(Conformance, SegmentsAreAlignedDistinctAndUsable) {
  const Address first = backend->allocate_segment(0, 2 * kMiB);
  const Address second = backend->allocate_pinned(0, 2 * kMiB);
  EXPECT_EQ((first | second) % 256, 0);
  EXPECT_TRUE(first + 2 * kMiB <= second || second + 2 * kMiB <= first);
  write_and_read(first, 2 * kMiB);
  write_and_read(second, 2 * kMiB);
  backend->free_segment(backend->demand_pass(0), 0, first);
  backend->free_pinned(backend->demand_pass(0), 0, second);
}

TEST_P(Conformance, MoreThanTheDeviceHasIsOutOfMemoryAndChangesNothing) {
  const Bytes too_much = round_up(backend->describe(0).memory + 1, page);
  EXPECT_THAT([&] { backend->allocate_segment(0, too_much); }, fails_with(Errc::kOutOfMemory));
  EXPECT_THAT([&] { backend->create_page(0, too_much); }, fails_with(Errc::kOutOfMemory));
  backend->release_page(0, backend->create_page(0, page));
}

TEST_P(Conformance, PagesOfDifferentSizesMakeOneBuffer) {
  const Address base = backend->reserve(0, 64 * kGiB);
  EXPECT_EQ(base % page, 0);
  const PageHandle small = backend->create_page(0, page);
  const PageHandle large = backend->create_page(0, 2 * page);
  backend->map(0, base, page, small);
  backend->map(0, base + page, 2 * page, large);
  backend->grant(0, base, 3 * page, self);
  write_and_read(base + page / 2, 2 * page);
  backend->unmap(0, base, page, small);
  backend->unmap(0, base + page, 2 * page, large);
  backend->release_page(0, small);
  backend->release_page(0, large);
  backend->unreserve(0, base, 64 * kGiB);
}

TEST_P(Conformance, EitherAddressOfAMovedPageOutlivesTheOther) {
  const Address base = backend->reserve(0, 4 * page);
  for (const auto& [dropped, kept] :
       {std::pair(base, base + 2 * page), std::pair(base + 2 * page, base)}) {
    const PageHandle handle = backend->create_page(0, page);
    for (const Address at : {base, base + 2 * page}) {
      backend->map(0, at, page, handle);
      backend->grant(0, at, page, self);
    }
    rig->fill(0, kDefault, kept, page, 7);
    backend->unmap(0, dropped, page, handle);
    rig->check(0, kDefault, kept, page, 7);
    rig->finish_all();
    backend->unmap(0, kept, page, handle);
    backend->release_page(0, handle);
  }
  EXPECT_NO_THROW(backend->unreserve(0, base, 4 * page));
}

TEST_P(Conformance, AnEventIsDoneExactlyWhenTheWorkBeforeItIs) {
  const Address memory = backend->allocate_segment(0, 2 * kMiB);
  const Event event = backend->create_event(0);
  EXPECT_TRUE(backend->is_done(0, event));
  for (const Stream stream : {kDefault, rig->create_stream(0)}) {
    EXPECT_TRUE(backend->is_idle(Gate::to_ask_own(), 0, stream));
    rig->touch(0, stream, memory, 64);
    backend->record(0, event, stream);
    EXPECT_EQ(backend->is_done(0, event), !rig->is_gpu());
    EXPECT_EQ(backend->is_idle(Gate::to_ask_own(), 0, stream), !rig->is_gpu());
    backend->wait(backend->demand_pass(0), 0, event);
    EXPECT_TRUE(backend->is_done(0, event));
    EXPECT_TRUE(backend->is_idle(Gate::to_ask_own(), 0, stream));
  }
  backend->destroy_event(0, event);
  backend->free_segment(backend->demand_pass(0), 0, memory);
}

TEST_P(Conformance, StreamsKeepTheirIdentityApartFromTheirHandles) {
  EXPECT_EQ(backend->stream_kind(kDefault), StreamKind::kDefault);
  EXPECT_FALSE(backend->describe_stream(Gate::to_ask_own(), 0, kDefault).capturing);
  if (!rig->is_gpu()) return;
  const Stream stream = rig->create_stream(1);
  EXPECT_EQ(backend->stream_kind(stream), StreamKind::kCreated);
  EXPECT_EQ(backend->stream_device(1, stream), 1);
  const std::uint64_t id = backend->describe_stream(Gate::to_ask_own(), 1, stream).id;

  rig->begin_capture(1, stream);
  EXPECT_TRUE(backend->describe_stream(Gate::to_ask_own(), 1, stream).capturing);
  rig->end_capture(1, stream);
  EXPECT_EQ(backend->describe_stream(Gate::to_ask_own(), 1, stream).id, id);

  rig->destroy_stream(1, stream);
  ASSERT_EQ(rig->create_stream(1), stream);
  const StreamInfo successor = backend->describe_stream(Gate::to_ask_own(), 1, stream);
  EXPECT_EQ(successor.anonymous, !rig->has_stream_ids());
  EXPECT_TRUE(successor.id != id || successor.anonymous);

  rig->destroy_stream(1, stream);
  ASSERT_EQ(rig->create_stream(0), stream);
  EXPECT_NE(backend->describe_stream(Gate::to_ask_own(), 0, stream).id, successor.id);
}

TEST_P(Conformance, PeerAccessMayBeEnabledTwice) {
  const int last = backend->device_count() - 1;
  backend->enable_peer(0, last);
  EXPECT_NO_THROW(backend->enable_peer(0, last));
}

TEST_P(Conformance, APauseLetsItsClockAdvance) {
  const Nanos before = backend->now();
  backend->sleep(Nanos(1000));
  EXPECT_GE(backend->now() - before, Nanos(1000));
}

INSTANTIATE_TEST_SUITE_P(EachBackEnd, Conformance, testing::ValuesIn(rig_names()),
                         [](const auto& it) { return it.param; });

}  // namespace
}  // namespace tally::test
