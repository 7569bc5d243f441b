#include "allocator/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace tally {
namespace {

using Words = std::span<const std::string_view>;

template <typename... Word>
constexpr std::array<std::string_view, sizeof...(Word)> words(Word... word) {
  return {word...};
}

// In the order of the values that they stand for.
constexpr auto kModes = words("auto", "pages", "segments");
constexpr auto kMoves = words("on", "completed", "off");
constexpr auto kPolicies = words("strict", "adaptive", "auto");
constexpr auto kStreams = words("transient", "durable");
constexpr auto kSwitch = words("off", "on", "0", "1", "false", "true");
constexpr auto kSwitchOrAuto = words("off", "on", "0", "1", "false", "true", "auto");

constexpr auto kKeys = words("mode", "release_threshold", "release_policy", "moves", "trim",
                             "limit", "cache_limit", "streams", "trace", "log", "timer", "overflow",
                             "lines", "top", "oom_reports", "headroom");

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

/// A word that has the given one inside it is nearer than any that does not.
std::string_view nearest(std::string_view given, Words valid) {
  const std::string word = lower(given.substr(0, 64));
  return *std::ranges::min_element(valid, {}, [&](std::string_view candidate) {
    return std::pair(candidate.find(word) == std::string_view::npos,
                     edit_distance(word, candidate));
  });
}

std::string listed(Words valid) {
  std::string text;
  for (const std::string_view word : valid) text += concat(text.empty() ? "" : ", ", word);
  return text;
}

struct Entry {
  std::string key;
  std::string_view value;

  [[noreturn]] void reject(std::string_view suggestion, std::string_view valid) const {
    throw Error(Errc::kBadSetting, "bad value ", quote(value), " for ", key, ": did you mean '",
                suggestion, "'? It takes ", valid);
  }

  std::size_t one_of(Words valid) const {
    const auto found = std::ranges::find(valid, lower(value));
    if (found == valid.end()) reject(nearest(value, valid), listed(valid));
    return static_cast<std::size_t>(found - valid.begin());
  }

  bool is_on(Words valid = kSwitch) const { return one_of(valid) % 2 == 1; }
  bool is(std::string_view word) const { return lower(value) == word; }

  /// Empty for `off`.
  std::string path() const {
    if (value.find('\0') != value.npos) {
      throw Error(Errc::kBadSetting, "bad value ", quote(value), " for ", key,
                  ": a path cannot hold a zero byte");
    }
    return std::string(is("off") ? "" : value);
  }

  /// A size, a percentage, or `off`. `others` are all the words that the setting takes.
  Amount amount(Bytes off, Words others, std::string_view valid) const {
    if (!value.ends_with('%')) return {is("off") ? off : size(others, valid)};
    const double number =
        parse_number<double>(trim_blanks(value.substr(0, value.size() - 1))).value_or(-1);
    if (number > 0 && number <= 100) return {.share = number, .whole = 100};
    reject(number == 0 ? "off" : number > 100 ? "100%" : "50%", valid);
  }

  Bytes size(Words others, std::string_view valid) const {
    if (const auto bytes = parse_bytes(value)) return *bytes;
    if (const double share = parse_number<double>(value).value_or(0); share >= 0.01 && share < 1) {
      reject(concat(fixed(100 * share, 0), "%"), valid);
    }
    const auto number = value.substr(0, value.find_first_not_of("0123456789."));
    if (number.empty()) reject(nearest(value, others), valid);
    const auto unit =
        nearest(trim_blanks(value.substr(number.size())), words("gib", "mib", "kib", "tib"));
    const std::string guess = concat(number, std::string(1, static_cast<char>(unit[0] - 32)), "iB");
    reject(parse_bytes(guess) ? guess : "4GiB", valid);
  }
};

Amount read_limit(const Entry& entry) {
  constexpr std::string_view kValid = "off, a size such as 40GiB, or a fraction such as 0.9 or 90%";
  const double fraction = parse_number<double>(entry.value).value_or(0);
  const Amount it = fraction > 0 && fraction <= 1 ? Amount{.share = fraction}
                                                  : entry.amount(kUnlimited, words("off"), kValid);
  if (it.bytes == 0) entry.reject("off", kValid);
  return {it.bytes, it.share < it.whole ? it.share / it.whole : 0};
}

void apply(Settings& settings, const Entry& entry) {
  const std::string& key = entry.key;
  if (key == "mode") {
    settings.mode = static_cast<Mode>(entry.one_of(kModes));
  } else if (key == "release_threshold") {
    constexpr std::string_view kValid = "auto, off, a size such as 4GiB, or a percentage";
    settings.release_threshold.reset();
    if (!entry.is("auto"))
      settings.release_threshold = entry.amount(0, words("auto", "off"), kValid);
  } else if (key == "release_policy") {
    settings.release_policy = static_cast<ReleasePolicy>(entry.one_of(kPolicies));
    if (entry.is("auto")) settings.release_policy.reset();
  } else if (key == "moves") {
    settings.moves = static_cast<Moves>(entry.one_of(kMoves));
  } else if (key == "trim") {
    settings.trim = entry.is_on();
  } else if (key == "timer") {
    settings.timer = entry.is_on(kSwitchOrAuto);
    if (entry.is("auto")) settings.timer.reset();
  } else if (key == "limit") {
    settings.limit = read_limit(entry);
  } else if (key == "cache_limit") {
    constexpr std::string_view kValid = "off, a size such as 1GiB, or a percentage";
    settings.cache_limit = entry.amount(kUnlimited, words("off"), kValid);
  } else if (key == "headroom") {
    constexpr std::string_view kValid = "auto, off, a size such as 2GiB, or a percentage";
    settings.headroom.reset();
    if (!entry.is("auto")) settings.headroom = entry.amount(0, words("auto", "off"), kValid);
  } else if (key == "overflow") {
    settings.overflow =
        entry.is("off") ? 0 : entry.size(words("off"), "off, or a size such as 16GiB");
  } else if (key == "streams") {
    settings.durable_streams = entry.one_of(kStreams) == 1;
  } else if (key == "trace") {
    settings.trace = entry.path();
  } else if (key == "oom_reports") {
    settings.oom_reports = entry.path();
  } else if (key == "lines") {
    settings.lines = entry.is_on();
  } else if (key == "top") {
    settings.top = entry.is_on();
  } else if (key == "log") {
    settings.log = entry.is_on();
  } else {
    throw Error(Errc::kBadSetting, "unknown setting ", quote(key), ": did you mean '",
                nearest(key, kKeys), "'? The settings are ", listed(kKeys));
  }
}

/// In the largest unit that loses nothing.
std::string size_text(Bytes size) {
  constexpr auto kUnits = words("B", "KiB", "MiB", "GiB", "TiB");
  std::size_t unit = 0;
  for (; size > 0 && size % kKiB == 0 && unit + 1 < kUnits.size(); ++unit) size /= kKiB;
  return concat(size, kUnits[unit]);
}

/// A share is given in the fewest digits that read back the same.
std::string amount_text(Amount amount, Bytes off = kUnlimited) {
  if (amount.share == 0) return amount.bytes == off ? "off" : size_text(amount.bytes);
  std::array<char, 32> text{};
  char* const end = std::to_chars(text.data(), text.data() + text.size(), amount.share).ptr;
  return std::string(text.data(), end) + (amount.whole == 100 ? "%" : "");
}

}  // namespace

Settings Settings::with(std::string_view text) const {
  Settings result = *this;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    if (trim_blanks(item).empty()) continue;
    const std::size_t split = item.find_first_of("=:");
    const std::string key = lower(trim_blanks(item.substr(0, split)));
    const std::string_view value = split == item.npos ? "" : trim_blanks(item.substr(split + 1));
    if (value.empty() && std::ranges::count(kKeys, key) > 0) {
      throw Error(Errc::kBadSetting, key, " needs a value: write ", key, "=VALUE");
    }
    apply(result, {key, value});
  }
  return result;
}

Settings Settings::with_environment() const {
  const char* const conf = std::getenv("TALLYALLOC_CONF");
  try {
    return with(conf != nullptr ? conf : "");
  } catch (const Error& error) {
    throw Error(error.code(), "TALLYALLOC_CONF: ", error.what());
  }
}

std::string Settings::text() const {
  const auto word = [](Words valid, auto value) { return valid[static_cast<std::size_t>(value)]; };
  const std::string threshold = release_threshold ? amount_text(*release_threshold, 0) : "auto";
  return concat(
      "mode=", word(kModes, mode), ",release_threshold=", threshold,
      ",release_policy=", release_policy ? word(kPolicies, *release_policy) : "auto",
      ",moves=", word(kMoves, moves), ",trim=", word(kSwitch, trim), ",limit=", amount_text(limit),
      ",cache_limit=", amount_text(cache_limit),
      ",headroom=", headroom ? amount_text(*headroom, 0) : "auto",
      ",streams=", word(kStreams, durable_streams), ",trace=", trace.empty() ? "off" : trace,
      ",log=", log ? "1" : "0", ",timer=", timer ? word(kSwitch, *timer) : "auto",
      ",overflow=", amount_text({overflow}, 0), ",lines=", word(kSwitch, lines),
      ",top=", word(kSwitch, top), ",oom_reports=", oom_reports.empty() ? "off" : oom_reports);
}

}  // namespace tally
