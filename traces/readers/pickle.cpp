#include "traces/readers/pickle.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "base/text.h"

namespace tally {
namespace {

using Kind = Pickle::Kind;
using Value = Pickle::Value;

constexpr std::size_t kDeepest = 100;
constexpr std::size_t kLongestText = 64 * kMiB;
constexpr std::size_t kTallestStack = std::size_t{1} << 26;
constexpr Bytes kMostMemory = 8 * kGiB;
/// Keys are found by looking at each, which is right for the records of a snapshot.
constexpr std::size_t kMostKeysSearched = 256;

// Named as in Python's pickletools.
enum Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kDup = '2',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kGlobal = 'c',
  kDict = 'd',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kList = 'l',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2,
  kTuple3,
  kNewTrue,
  kNewFalse,
  kLong1,
  kLong4,
  kShortBinUnicode,
  kBinUnicode8,
  kBinBytes8,
  kEmptySet,
  kAddItems,
  kFrozenSet,
  kMemoize = 0x94,
  kFrame,
  kByteArray8,
};

/// The opcodes that import, call, or take an object from outside the file.
constexpr std::array<std::pair<std::uint8_t, std::string_view>, 15> kRefused{{
    {kGlobal, "GLOBAL"},
    {0x93, "STACK_GLOBAL"},
    {'R', "REDUCE"},
    {'b', "BUILD"},
    {'i', "INST"},
    {'o', "OBJ"},
    {0x81, "NEWOBJ"},
    {0x92, "NEWOBJ_EX"},
    {0x82, "EXT1"},
    {0x83, "EXT2"},
    {0x84, "EXT4"},
    {'P', "PERSID"},
    {'Q', "BINPERSID"},
    {0x97, "NEXT_BUFFER"},
    {0x98, "READONLY_BUFFER"},
}};

}  // namespace

class Unpickler {
 public:
  Unpickler(Pickle& pickle, Input& input) : pickle_(pickle), input_(input), place_(input.place()) {}

  void run() {
    place_.part = "byte";
    for (;;) {
      place_.number = input_.offset();
      const auto opcode = static_cast<std::uint8_t>(number(1));
      if (opcode == kStop) break;
      step(opcode);
    }
    if (stack_.size() != 1 || !marks_.empty()) damaged("it does not end with one value");
    if (!input_.peek(1).empty()) place_.fail("more data follows the end of the pickle");
    pickle_.root_ = stack_[0];
    place_.part.clear();
  }

 private:
  void step(std::uint8_t opcode) {
    switch (opcode) {
      case kProto:
        if (const std::uint64_t protocol = number(1); protocol < 2 || protocol > 5) {
          place_.fail(concat("pickle protocol ", protocol, " is not one of 2 to 5"));
        }
        return;
      case kFrame:
        take(8);
        return;
      case kMark:
        marks_.push_back(stack_.size());
        return check_depth(marks_.size());
      case kPop:
        return stack_.resize(last(1));
      case kPopMark:
        return stack_.resize(pop_mark());
      case kDup:
        return push(stack_[last(1)]);

      case kMemoize:
        return put(memo_.size());
      case kBinPut:
      case kLongBinPut:
        return put(number(opcode == kBinPut ? 1 : 4));
      case kBinGet:
      case kLongBinGet:
        return get(number(opcode == kBinGet ? 1 : 4));

      case kNone:
        return push({});
      case kBinFloat:
        take(8);
        return push({});
      case kNewTrue:
      case kNewFalse:
        return push_integer(opcode == kNewTrue ? 1 : 0);
      case kBinInt1:
      case kBinInt2:
        return push_integer(number(opcode == kBinInt1 ? 1 : 2));
      case kBinInt:
        return push_signed(take(4));
      case kLong1:
      case kLong4:
        return push_signed(take(number(opcode == kLong1 ? 1 : 4)));

      case kShortBinUnicode:
      case kShortBinBytes:
      case kShortBinString:
        return push_text(number(1));
      case kBinUnicode:
      case kBinBytes:
      case kBinString:
        return push_text(number(4));
      case kBinUnicode8:
      case kBinBytes8:
      case kByteArray8:
        return push_text(number(8));

      case kEmptyList:
      case kEmptyTuple:
      case kEmptySet:
        return gather(Kind::kList, stack_.size());
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return gather(Kind::kList, last(opcode - kTuple1 + 1U));
      case kList:
      case kTuple:
      case kFrozenSet:
        return gather(Kind::kList, pop_mark());
      case kEmptyDict:
      case kDict:
        return gather(Kind::kDict, opcode == kDict ? pop_mark() : stack_.size());
      case kAppend:
        return extend(Kind::kList, last(1));
      case kAppends:
      case kAddItems:
        return extend(Kind::kList, pop_mark());
      case kSetItem:
      case kSetItems:
        return extend(Kind::kDict, opcode == kSetItem ? last(2) : pop_mark());
      default:
        refuse(opcode);
    }
  }

  [[noreturn]] void refuse(std::uint8_t opcode) const {
    for (const auto& [code, name] : kRefused) {
      if (code != opcode) continue;
      place_.fail(concat("refused: the pickle imports or calls something (", name,
                         "), and a snapshot holds plain data only"));
    }
    damaged(concat("opcode ", unsigned{opcode}, " is not used by protocols 2 to 5"));
  }

  [[noreturn]] void damaged(std::string_view how) const {
    place_.fail(concat("the pickle is damaged: ", how));
  }

  void check_depth(std::size_t depth) const {
    if (depth > kDeepest) place_.fail(concat("the pickle is nested more than ", kDeepest, " deep"));
  }

  void spend(Bytes memory) {
    spent_ += memory;
    if (spent_ > kMostMemory) place_.fail("the pickle needs more than 8 GiB of memory");
  }

  std::string_view take(std::uint64_t count) {
    if (count > kLongestText) place_.fail("the pickle has a value longer than 64 MiB");
    const std::string_view bytes = input_.peek(count);
    if (bytes.size() < count) place_.fail("the pickle is cut off");
    input_.skip(count);
    return bytes.substr(0, count);
  }

  static std::uint64_t little_endian(std::string_view bytes) {
    std::uint64_t value = 0;
    for (std::size_t i = bytes.size(); i-- > 0;) {
      value = value << 8 | static_cast<unsigned char>(bytes[i]);
    }
    return value;
  }

  std::uint64_t number(std::size_t bytes) { return little_endian(take(bytes)); }

  /// Where the last `count` values start.
  std::size_t last(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) damaged("a value is missing");
    return stack_.size() - count;
  }

  std::size_t pop_mark() {
    if (marks_.empty()) damaged("a mark is missing");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  void push(Value value) {
    if (stack_.size() == kTallestStack) place_.fail("the pickle has over 2^26 loose values");
    stack_.push_back(value);
  }

  void push_integer(std::uint64_t value) {
    if (Value(Kind::kInteger, value).payload() == value) return push({Kind::kInteger, value});
    spend(sizeof value);
    push({Kind::kWideInteger, pickle_.wide_integers_.size()});
    pickle_.wide_integers_.push_back(value);
  }

  void push_signed(std::string_view bytes) {
    const bool negative = !bytes.empty() && (bytes.back() & 0x80) != 0;
    if (negative || bytes.find_first_not_of('\0', 8) != bytes.npos) return push({});
    push_integer(little_endian(bytes.substr(0, 8)));
  }

  void push_text(std::uint64_t size) {
    const std::string_view text = take(size);
    spend(sizeof(std::string) + size);
    push({Kind::kText, pickle_.texts_.size()});
    pickle_.texts_.emplace_back(text);
  }

  // Picklers number the memo as they go. Python 2's starts at 1, and an optimizer may leave gaps.
  void put(std::uint64_t index) {
    if (index > memo_.size() + kMiB) damaged("a memo number is far ahead of the last");
    if (index >= memo_.size()) {
      spend((index + 1 - memo_.size()) * sizeof(Value));
      while (memo_.size() <= index) memo_.push_back(unset());
    }
    memo_[index] = stack_[last(1)];
  }

  void get(std::uint64_t index) {
    const Value value = index < memo_.size() ? memo_[index] : unset();
    if (value.kind() == Kind::kOther && value.payload() == unset().payload()) {
      damaged(concat("memo ", index, " was never set"));
    }
    push(value);
  }

  static Value unset() { return {Kind::kOther, 1}; }

  /// Replaces the values from `from` on by a new container of them.
  void gather(Kind kind, std::size_t from) {
    spend(sizeof(Pickle::Container));
    const Value container(kind, pickle_.containers_.size());
    pickle_.containers_.emplace_back();
    move_into(container, from);
    push(container);
  }

  /// Moves the values from `from` on into the container before them.
  void extend(Kind kind, std::size_t from) {
    if (from == 0 || stack_[from - 1].kind() != kind) damaged("items are added to no container");
    move_into(stack_[from - 1], from);
  }

  void move_into(Value target, std::size_t from) {
    const std::span<const Value> values = std::span(stack_).subspan(from);
    if (target.kind() == Kind::kDict && values.size() % 2 != 0) damaged("a key has no value");
    auto& items = pickle_.items_;
    Pickle::Container& container = pickle_.containers_[target.payload()];
    if (container.size + values.size() > container.capacity) {
      const std::size_t capacity = std::max<std::size_t>(container.size + values.size(),
                                                         std::size_t{2} * container.capacity);
      spend(capacity * sizeof(Value));
      const std::size_t start = items.size();
      for (std::size_t i = 0; i < capacity; ++i) {
        items.push_back(i < container.size ? items[container.start + i] : Value());
      }
      container.start = static_cast<std::uint32_t>(start);
      container.capacity = static_cast<std::uint32_t>(capacity);
    }
    for (const Value value : values) {
      items[container.start + container.size++] = value;
      if (value.kind() != Kind::kList && value.kind() != Kind::kDict) continue;
      container.depth = std::max(container.depth, pickle_.containers_[value.payload()].depth + 1);
      check_depth(container.depth);
    }
    stack_.resize(from);
  }

  Pickle& pickle_;
  Input& input_;
  FilePlace& place_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::deque<Value> memo_;
  Bytes spent_ = 0;
};

Pickle::Pickle(Input& input) {
  Unpickler(*this, input).run();
}

std::optional<std::uint64_t> Pickle::integer(Value value) const {
  if (value.kind() == Kind::kInteger) return value.payload();
  if (value.kind() == Kind::kWideInteger) return wide_integers_[value.payload()];
  return {};
}

std::string_view Pickle::text(Value value) const {
  return value.kind() == Kind::kText ? texts_[value.payload()] : std::string_view();
}

std::size_t Pickle::size(Value list) const {
  return list.kind() == Kind::kList ? containers_[list.payload()].size : 0;
}

Value Pickle::at(Value list, std::size_t index) const {
  return items_[containers_[list.payload()].start + index];
}

std::optional<Value> Pickle::find(Value dict, std::string_view key) const {
  if (dict.kind() != Kind::kDict) return {};
  const Container& container = containers_[dict.payload()];
  const std::size_t keys = std::min<std::size_t>(container.size / 2, kMostKeysSearched);
  auto item = items_.begin() + container.start;
  for (std::size_t i = 0; i < keys; ++i, item += 2) {
    if (text(*item) == key) return item[1];
  }
  return {};
}

}  // namespace tally
