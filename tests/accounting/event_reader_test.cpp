#include "accounting/event_reader.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <numeric>

#include "accounting/journal.h"

namespace tally {
namespace {

using Kind = MemoryEvent::Kind;
using testing::ElementsAre;

constexpr Device kFirst{DeviceType::kCuda, 0};
constexpr Device kSecond{DeviceType::kCuda, 1};

/// Events are told apart by their sizes.
class Events : public testing::Test {
 protected:
  void publish(Bytes size, Device device = kFirst, Kind kind = Kind::kAllocate) {
    Account& account = ledger.account(device);
    const MutexLock lock(account.mutex);
    Journal(device, account).publish({.kind = kind, .size = size});
  }

  static std::vector<Bytes> sizes(const EventReader& reader) {
    std::vector<Bytes> result;
    for (const auto& entry : reader.contents().entries) result.push_back(entry.event.size);
    return result;
  }

  std::size_t kept_in_rings() const {
    std::size_t kept = 0;
    ledger.for_each_ring([&](Device, const EventRing& it) { kept += it.latest(1 << 30).size(); });
    return kept;
  }

  Ledger ledger;
};

TEST_F(Events, AReaderKeepsTheLatestAndCountsTheRest) {
  for (const std::size_t most : {1U, 255U, 256U, 257U, 1000U}) {
    const EventReader reader(ledger, most);
    for (Bytes count = 1; count <= 3000; ++count) {
      publish(count);
      if (count % 256 > 1 && count % 500 != 0) continue;
      std::vector<Bytes> latest(std::min<Bytes>(count, most));
      std::iota(latest.begin(), latest.end(), count - latest.size() + 1);
      ASSERT_EQ(sizes(reader), latest) << count << " events, of which it keeps " << most;
      ASSERT_EQ(reader.contents().dropped, count - latest.size());
      ASSERT_LT(kept_in_rings(), most + 512);
    }
  }
}

TEST_F(Events, EachReaderSeesOnlyItsOwnTimeAndTheLastOneEmptiesTheRings) {
  publish(1);
  EXPECT_EQ(kept_in_rings(), 0);
  EventReader outer(ledger, 10);
  publish(2);
  EventReader inner(ledger, 10);
  publish(3);
  outer.stop();
  publish(4);
  inner.stop();
  publish(5);
  EXPECT_THAT(sizes(outer), ElementsAre(2, 3));
  EXPECT_THAT(sizes(inner), ElementsAre(3, 4));
  EXPECT_EQ(kept_in_rings(), 0);
}

TEST_F(Events, DevicesAreMergedByTimeEvenIfOpenedLater) {
  const EventReader reader(ledger, 3);
  for (Bytes size = 1; size <= 4; ++size) {
    publish(size, size % 2 == 0 ? kFirst : kSecond);
    usleep(100);
  }
  EXPECT_THAT(sizes(reader), ElementsAre(2, 3, 4));
  EXPECT_EQ(reader.contents().dropped, 1);
  const EventReader::Entry last = reader.contents().entries.back();
  EXPECT_EQ(last.event.device, kFirst);
  EXPECT_EQ(last.thread, gettid());
}

TEST_F(Events, OneDeviceCanBeStoppedAheadOfTheOthers) {
  EventReader reader(ledger, 10);
  publish(1);
  reader.stopper_for(kFirst)();
  publish(2);
  publish(3, kSecond);
  reader.stop();
  EXPECT_THAT(sizes(reader), ElementsAre(1, 3));
}

TEST_F(Events, DetailsStayOutOfTheRing) {
  const EventReader reader(ledger, 10);
  publish(1, kFirst, Kind::kOutOfMemory);
  publish(2, kFirst, Kind::kReusable);
  EXPECT_THAT(sizes(reader), ElementsAre(1));
}

TEST_F(Events, AForkedChildStampsItsOwnThread) {
  const EventReader reader(ledger, 1);
  publish(1);
  const auto in_child = [&] {
    publish(2);
    _exit(reader.contents().entries.back().thread == gettid() ? 0 : 1);
  };
  EXPECT_EXIT(in_child(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tally
