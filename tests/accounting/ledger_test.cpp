#include "accounting/ledger.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "accounting/summary.h"
#include "base/text.h"

namespace tally {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

constexpr Device kCuda0{DeviceType::kCuda, 0};
constexpr Device kCuda1{DeviceType::kCuda, 1};

class ThreeDevices : public testing::Test {
 protected:
  ThreeDevices() {
    ledger.account(kCuda0).tally.count_allocation(1000, 1024);
    ledger.account(kCuda0).tally.count_allocation(3000, 3072);
    ledger.account(kCuda0).tally.count_free(3000, 3072);
    ledger.account(kCuda1).tally.count_allocation(500, 512);
    ledger.account(kHost).tally.count_allocation(60, 64);
  }

  Ledger ledger;
};

TEST_F(ThreeDevices, AreQueriedByDeviceByTypeAndOverall) {
  const Snapshot snapshot = ledger.snapshot();
  EXPECT_EQ(snapshot.sum(kCuda0), (Tally{.requested = 1000,
                                         .allocated = 1024,
                                         .peak_requested = 4000,
                                         .peak_allocated = 4096,
                                         .freed_since_release = 3000,
                                         .allocated_ever = 4096,
                                         .freed_ever = 3072,
                                         .allocations = 2,
                                         .frees = 1}));
  EXPECT_EQ(snapshot.sum(DeviceType::kCuda).allocated, 1536);
  EXPECT_EQ(snapshot.sum(DeviceType::kCuda).peak_allocated, 4608);
  EXPECT_EQ(snapshot.sum(DeviceType::kHip), Tally{});
  EXPECT_EQ(snapshot.sum().requested, 1560);
}

TEST_F(ThreeDevices, ResettingPeaksTouchesOnlyTheChosenPeaks) {
  Tally expected = ledger.snapshot().sum(kCuda0);
  ledger.reset_peaks(kCuda1);
  EXPECT_EQ(ledger.snapshot().sum(kCuda0), expected);
  ledger.reset_peaks(DeviceType::kCuda);
  expected.peak_requested = 1000;
  expected.peak_allocated = 1024;
  EXPECT_EQ(ledger.snapshot().sum(kCuda0), expected);
}

TEST_F(ThreeDevices, ResettingTotalsKeepsLevelsAndTheProgressTowardARelease) {
  ledger.reset_totals(DeviceType::kCuda);
  EXPECT_EQ(ledger.snapshot().sum(kCuda0), (Tally{.requested = 1000,
                                                  .allocated = 1024,
                                                  .peak_requested = 4000,
                                                  .peak_allocated = 4096,
                                                  .freed_since_release = 3000}));
  EXPECT_EQ(ledger.snapshot().sum(kHost).allocations, 1);
}

TEST_F(ThreeDevices, AreSummarizedByDeviceAndByType) {
  const std::string plain = format_summary(ledger.snapshot(), false);
  EXPECT_THAT(plain, ContainsRegex("cuda:0 +1.00 KiB.*\ncuda:1 +512.00 B.*\nall cuda +1.50 KiB.*\n"
                                   "cpu:0 +64.00 B.*\nall cpu +64.00 B"));
  EXPECT_THAT(plain, Not(HasSubstr("\x1b")));
  EXPECT_THAT(format_summary(ledger.snapshot(), true), HasSubstr("\x1b[36mcuda:0\x1b[0m"));
}

TEST(Ledger, ASnapshotShowsAllDevicesAtOneInstant) {
  Ledger ledger;
  std::atomic<bool> stop = false;
  // Device 0 is always counted first, so at any instant it is level with device 1 or one ahead.
  std::thread counting(
      [&, accounts = std::array{&ledger.account(kCuda0), &ledger.account(kCuda1)}] {
        while (!stop) {
          for (Account* const account : accounts) {
            const MutexLock lock(account->mutex);
            account->tally.count_allocation(1, 512);
          }
        }
      });
  for (std::uint64_t seen = 0, looks = 0; (seen < 100'000 || looks < 10'000) && !HasFailure();
       ++looks) {
    const Snapshot snapshot = ledger.snapshot();
    seen = snapshot.sum(kCuda1).allocations;
    EXPECT_LE(snapshot.sum(kCuda0).allocations - seen, 1);
    EXPECT_EQ(snapshot.sum().allocated, 512 * snapshot.sum().allocations);
  }
  stop = true;
  counting.join();
}

TEST(Bytes, AreWrittenWithTwoDecimalsAndABinaryUnit) {
  EXPECT_EQ(format_bytes(0), "0.00 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(1048575), "1024.00 KiB");
  EXPECT_EQ(format_bytes(3 * kGiB), "3.00 GiB");
  EXPECT_EQ(format_bytes(Bytes{1} << 50), "1024.00 TiB");
}

TEST(Bytes, AreReadWithBinaryOrDecimalUnits) {
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("4GiB"), 4 * kGiB);
  EXPECT_EQ(parse_bytes(" 1.5 g "), 1536 * kMiB);
  EXPECT_EQ(parse_bytes("2MB"), 2'000'000);
  EXPECT_EQ(parse_bytes("18446744073709551615B"), kUnlimited);
  for (const char* bad :
       {"", "GiB", "-1", "1.5", "1e9", "4 GiBs", "1.2.3M", "16777216TiB", "99999999.5T"}) {
    EXPECT_EQ(parse_bytes(bad), std::nullopt) << bad;
  }
}

TEST(Text, AUsersWordsCannotSteerATerminal) {
  EXPECT_EQ(quote("a\x1b[2J\n"), "'a\\x1b[2J\\x0a'");
}

TEST(Ledger, TheWholeRunIsNotShortenedByResets) {
  Ledger ledger;
  Account& account = ledger.account(kHost);
  for (const Bytes size : {Bytes{900}, Bytes{300}}) {
    {
      const MutexLock lock(account.mutex);
      account.tally.count_allocation(size, size);
      account.tally.count_free(size, size);
    }
    ledger.reset_peaks();
    ledger.reset_totals();
  }
  {
    const MutexLock lock(account.mutex);
    account.tally.count_allocation(50, 50);
  }
  const Tally whole = ledger.whole_run().begin()->second.tally;
  EXPECT_EQ(std::tuple(whole.requested, whole.peak_requested, whole.allocated_ever),
            std::tuple(50, 900, 1250));
  EXPECT_EQ(ledger.snapshot().sum().peak_requested, 50);
}

TEST(Text, OnlyWellFormedPrintableCharactersPassUnchanged) {
  EXPECT_EQ(printable("aé層😀"), "aé層😀");
  // A lone byte, a cut character, an overlong slash, a surrogate, CSI and the line separator.
  EXPECT_EQ(printable("\xff|\xe5\xb1|\xc0\xaf|\xed\xa0\x80|\xc2\x9b|\xe2\x80\xa8"),
            R"(\xff|\xe5\xb1|\xc0\xaf|\xed\xa0\x80|\xc2\x9b|\xe2\x80\xa8)");
  const std::string long_one(79, 'x');
  EXPECT_EQ(quote(long_one + "層層"), "'" + long_one + "層...'");
}

}  // namespace
}  // namespace tally
