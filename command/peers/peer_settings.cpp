#include "command/peers/peer_settings.h"

#include "base/error.h"
#include "base/text.h"

namespace tally {

std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> parts;
  bool bracketed = false;
  for (std::size_t from = 0, i = 0; i <= text.size(); ++i) {
    if (i < text.size() && (text[i] == '[' || text[i] == ']')) bracketed = text[i] == '[';
    if (i < text.size() && (text[i] != ',' || bracketed)) continue;
    const std::string_view part = trim_blanks(text.substr(from, i - from));
    if (!part.empty()) parts.push_back(part);
    from = i + 1;
  }
  return parts;
}

PeerSettings::PeerSettings(std::string_view peer, std::string_view text) : peer_(peer) {
  for (const std::string_view part : split_list(text)) {
    const std::size_t mark = part.find_first_of("=:");
    if (mark == part.npos) {
      throw Error(Errc::kBadSetting, peer_, ": ", quote(part), " is not key=value");
    }
    entries_.push_back({lower(trim_blanks(part.substr(0, mark))),
                        std::string(trim_blanks(part.substr(mark + 1)))});
  }
}

std::optional<std::string> PeerSettings::take(std::string_view key) {
  known_ += concat(known_.empty() ? "" : ", ", key);
  for (const Entry& entry : entries_) {
    if (entry.key == key) taken_ = entry;
  }
  if (std::erase_if(entries_, [&](const Entry& it) { return it.key == key; }) == 0) return {};
  return taken_.value;
}

std::optional<std::uint64_t> PeerSettings::take_count(std::string_view key, std::uint64_t least,
                                                      std::uint64_t most) {
  if (!take(key)) return {};
  const auto count = parse_number<std::uint64_t>(taken_.value);
  if (!count || *count < least || *count > most) {
    reject(concat("a whole number from ", least, " to ", most));
  }
  return count;
}

std::optional<Bytes> PeerSettings::take_size(std::string_view key) {
  if (!take(key)) return {};
  const auto size = parse_bytes(taken_.value);
  // tallyalloc's limit=1 is the whole device, so here it must not quietly be one byte.
  if (!size || *size == 1) reject("a size such as 40GiB");
  return size;
}

std::optional<double> PeerSettings::take_fraction(std::string_view key) {
  if (!take(key)) return {};
  const double fraction = parse_number<double>(taken_.value).value_or(0);
  if (fraction > 0 && fraction <= 1) return fraction;
  reject("a fraction such as 0.8");
}

void PeerSettings::reject(std::string_view valid) const {
  throw Error(Errc::kBadSetting, peer_, ": bad value ", quote(taken_.value), " for ", taken_.key,
              ": it takes ", valid);
}

void PeerSettings::finish() const {
  if (entries_.empty()) return;
  throw Error(Errc::kBadSetting, peer_, ": unknown setting ", quote(entries_[0].key), "; it takes ",
              known_.empty() ? "none" : known_);
}

}  // namespace tally
