// Text of a fixed size, for memory that is shared with other processes.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

namespace tally {

template <std::size_t kSize>
struct FixedText {
  std::array<char, kSize> letters{};

  /// Cuts it short if need be.
  void set(std::string_view text) { letters[text.copy(letters.data(), kSize - 1)] = '\0'; }
  std::string_view get() const {
    const std::string_view all(letters.data(), kSize);
    return all.substr(0, all.find('\0'));
  }
};

}  // namespace tally
