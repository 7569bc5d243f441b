// The numbers that choose how much of a long test runs.
#pragma once

#include <cstdlib>
#include <stdexcept>

#include "base/text.h"

namespace tally::test {

template <typename Number>
std::optional<Number> from_environment(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr) return {};
  if (const auto number = parse_number<Number>(value)) return number;
  throw std::invalid_argument(concat(name, " is ", quote(value), ", which is no whole number"));
}

}  // namespace tally::test
