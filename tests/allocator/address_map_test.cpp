#include "allocator/memory/address_map.h"

#include <gtest/gtest.h>

#include <random>

#include "tests/support/errors.h"

namespace tally::test {
namespace {

TEST(AddressMap, AgreesWithAnOrderedMap) {
  std::mt19937_64 random(1);
  // Few enough that whole gibibytes fall empty, and off the slots' own boundaries.
  const auto key = [&] { return kTiB - 5 * kGiB + random() % 24 * 510 * kMiB + 4 * kKiB; };
  const auto near_key = [&] { return key() + random() % 3 - 1; };
  AddressMap<int> ours;
  std::map<Address, int> plain;
  for (int step = 0; step < 3000; ++step) {
    if (const Address address = key(); plain.erase(address) > 0) {
      ours.erase(address);
    } else {
      ours.insert(address, plain[address] = step);
    }
    const Address from = near_key();
    const Address to = std::max(from, near_key());
    const std::vector<std::pair<Address, int>> expected(plain.lower_bound(from),
                                                        plain.lower_bound(to));
    std::vector<std::pair<Address, int>> found;
    ours.for_each(from, to, [&](const auto& entry) {
      found.emplace_back(entry.address, entry.value);
      return true;
    });
    ASSERT_EQ(found, expected);
    const auto* const last = ours.last_in(from, to);
    ASSERT_EQ(last != nullptr ? last->address : 0, expected.empty() ? 0 : expected.back().first);
  }
}

TEST(AddressMap, RefusesAKeyTooNearAnotherAndKeepsThatOne) {
  AddressMap<int> map;
  map.insert(kGiB, 1);
  EXPECT_THAT([&] { map.insert(kGiB + kMiB, 2); }, fails_with(Errc::kInvalidArgument, "2 MiB"));
  EXPECT_EQ(map.last_in(0, kTiB)->value, 1);
}

}  // namespace
}  // namespace tally::test
