// A Python pickle of protocol 2 to 5, read as data. Nothing in it is imported, built or called, and
// a pickle that asks for any of that is refused.
// Invariant: nothing here recurses, so a value may be shared or contain itself.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "traces/readers/input.h"

namespace tally {

class Pickle {
 public:
  /// Tuples and sets are lists, bytes are text, and truth values are integers. None, floats and
  /// integers outside 0 to 2^64 - 1, of which a snapshot's reader needs none, are "other".
  enum class Kind : std::uint8_t { kOther, kInteger, kWideInteger, kText, kList, kDict };

  /// A reference. Two are equal if they are the same object.
  class Value {
   public:
    Value() = default;
    Value(Kind kind, std::uint64_t payload) : bits_(payload << 3 | static_cast<unsigned>(kind)) {}

    Kind kind() const { return static_cast<Kind>(bits_ & 7); }
    std::uint64_t payload() const { return bits_ >> 3; }

   private:
    std::uint64_t bits_ = 0;
  };

  /// Reads all of `input`. Throws TraceError with the byte and the cause.
  explicit Pickle(Input& input);

  Value root() const { return root_; }
  /// How many items all lists and dicts have together.
  std::size_t items() const { return items_.size(); }

  std::optional<std::uint64_t> integer(Value value) const;
  /// Empty for anything but text.
  std::string_view text(Value value) const;
  /// The items of a list; 0 for anything else.
  std::size_t size(Value list) const;
  Value at(Value list, std::size_t index) const;
  /// Nothing if `dict` is none or lacks the key.
  std::optional<Value> find(Value dict, std::string_view key) const;

 private:
  friend class Unpickler;

  /// A dict's items are keys and values in turn.
  struct Container {
    std::uint32_t start = 0;
    std::uint32_t size = 0;
    std::uint32_t capacity = 0;
    std::uint32_t depth = 1;
  };

  Value root_;
  std::deque<Value> items_;
  std::deque<Container> containers_;
  std::deque<std::string> texts_;
  std::deque<std::uint64_t> wide_integers_;
};

}  // namespace tally
