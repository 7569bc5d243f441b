// The settings after a peer's name: "key=value,key:value", with commas inside [] left alone.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace tally {

/// The parts of `text` between the commas that are outside brackets, trimmed. Empty ones are
/// dropped.
std::vector<std::string_view> split_list(std::string_view text);

/// A peer takes the keys that it knows, and then calls finish(). Errors are Errc::kBadSetting.
class PeerSettings {
 public:
  PeerSettings(std::string_view peer, std::string_view text);

  /// The last value given for `key`.
  std::optional<std::string> take(std::string_view key);
  std::optional<std::uint64_t> take_count(std::string_view key, std::uint64_t least,
                                          std::uint64_t most);
  std::optional<Bytes> take_size(std::string_view key);
  /// Over 0, and at most 1.
  std::optional<double> take_fraction(std::string_view key);

  /// For the value last taken.
  [[noreturn]] void reject(std::string_view valid) const;
  /// Refuses any key that was not asked for.
  void finish() const;

 private:
  struct Entry {
    std::string key;
    std::string value;
  };

  const std::string peer_;
  std::vector<Entry> entries_;
  Entry taken_;
  std::string known_;
};

}  // namespace tally
