// Matchers for what is thrown.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"

namespace tally::test {

/// For a callable that throws Error with this code, and a message that has `words` in it.
inline auto fails_with(Errc code, const std::string& words = "") {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(words))));
}

}  // namespace tally::test
