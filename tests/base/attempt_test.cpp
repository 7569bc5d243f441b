#include "base/attempt.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <stdexcept>

namespace tally {
namespace {

/// What is printed while `count` steps fail.
std::string output_of_failures(int count) {
  testing::internal::CaptureStderr();
  for (int i = 0; i < count; ++i)
    EXPECT_FALSE(attempt([] { throw std::runtime_error("no luck"); }));
  return testing::internal::GetCapturedStderr();
}

TEST(Attempt, CountsEachErrorAndNoSuccess) {
  const std::uint64_t before = tolerated_errors();
  EXPECT_TRUE(attempt([] {}));
  EXPECT_EQ(output_of_failures(3), "");
  EXPECT_EQ(tolerated_errors(), before + 3);
}

TEST(Attempt, NamesThePlaceAndTheCauseWhileALogIsOpen) {
  {
    const ToleratedErrorLog log;
    EXPECT_THAT(output_of_failures(1),
                testing::MatchesRegex("tallyalloc: recovered from error [0-9]+ "
                                      "[(]attempt_test.cpp:[0-9]+[)]: no luck\n"));
  }
  EXPECT_EQ(output_of_failures(1), "");
}

TEST(Attempt, DoesNotFloodTheLog) {
  const ToleratedErrorLog log;
  // The first 32, and then numbers 64, 128, 256 and 512.
  EXPECT_EQ(std::ranges::count(output_of_failures(1000), '\n'), 36);
}

}  // namespace
}  // namespace tally
