// For tests of libtallyalloc.so's process-wide allocator.
#pragma once

#include <tallyalloc/tallyalloc.h>

#include <cstdio>
#include <cstdlib>

#include "tests/support/cuda_job.h"

namespace tally::test {

/// The library has one allocator for the life of a process, so each test gets a process of its own.
template <typename Body>
void in_new_process(const char* conf, Body body, const char* expected_stderr = "") {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    setenv("TALLYALLOC_CONF", conf, 1);
    body();
    const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) {
      const auto& part = result.GetTestPartResult(i);
      std::fprintf(stderr, "line %d: %s\n", part.line_number(), part.message());
    }
    std::exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), expected_stderr);
}

inline CUdeviceptr address(void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

inline tally_figures figures(int type = TALLY_ALL, int index = TALLY_ALL) {
  tally_figures result{};
  EXPECT_EQ(tally_get_figures(type, index, &result, sizeof result), TALLY_OK);
  return result;
}

}  // namespace tally::test
