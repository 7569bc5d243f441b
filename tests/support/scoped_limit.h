// Lowers one of this process's resource limits for a while.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

namespace tally::test {

class ScopedLimit {
 public:
  ScopedLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource, &before_);
    const rlimit lower{value, before_.rlim_max};
    EXPECT_EQ(setrlimit(resource, &lower), 0);
  }
  ScopedLimit(const ScopedLimit&) = delete;
  ScopedLimit& operator=(const ScopedLimit&) = delete;
  ~ScopedLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

}  // namespace tally::test
