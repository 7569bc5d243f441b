// The sizes by which PyTorch's caching allocator rounds, allocates and splits, under given
// settings.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "base/text.h"
#include "command/peers/peer_settings.h"

namespace tally {

struct TorchRules {
  static constexpr Bytes kUnit = 512;
  static constexpr Bytes kLargestSmall = kMiB;
  static constexpr Bytes kSmallSegment = 2 * kMiB;

  bool expandable = false;
  Bytes large_segment = 20 * kMiB;
  Bytes max_split = kUnlimited;
  Bytes max_non_split_rounding = 20 * kMiB;
  double collection_threshold = 0;
  double fraction = 1;
  /// For requests under 2 MiB, under 4 MiB, and so on.
  std::array<std::uint64_t, 16> divisions{};

  TorchRules(PeerSettings& settings, bool expandable_by_default)
      : expandable(expandable_by_default) {
    if (const auto value = settings.take("expandable_segments")) {
      expandable = lower(*value) == "true";
      if (!expandable && lower(*value) != "false") settings.reject("True or False");
    }
    const auto take_mib = [&](std::string_view key, Bytes least, Bytes& size) {
      if (const auto mib = settings.take_count(key, least, kTiB)) size = *mib * kMiB;
    };
    take_mib("large_segment_size_mb", 11, large_segment);
    if (large_segment % kSmallSegment != 0) settings.reject("an even number");
    take_mib("max_split_size_mb", large_segment / kMiB, max_split);
    max_non_split_rounding = large_segment;
    take_mib("max_non_split_rounding_mb", large_segment / kMiB, max_non_split_rounding);
    collection_threshold = settings.take_fraction("garbage_collection_threshold").value_or(0);
    fraction = settings.take_fraction("per_process_memory_fraction").value_or(1);
    if (const auto value = settings.take("roundup_power2_divisions"))
      read_divisions(*value, settings);
  }

  Bytes round(Bytes size) const {
    const std::uint64_t steps = divisions[interval(size / kMiB)];
    if (steps <= 1 || size <= kUnit * steps) return round_up(size, kUnit);
    return round_up(size, std::bit_floor(size) / steps);
  }

  Bytes page(bool small) const { return small ? kSmallSegment : large_segment; }

  Bytes segment_for(Bytes size) const {
    return size < 10 * kMiB ? page(size <= kLargestSmall) : round_up(size, kSmallSegment);
  }

  /// Whether a free block is too large to be spent on the request.
  bool oversize(Bytes block, Bytes size) const {
    return size < max_split ? block >= max_split : block >= size + max_non_split_rounding;
  }

  bool splits(Bytes block, Bytes size) const {
    if (size <= kLargestSmall || expandable) return block - size >= kUnit;
    return size < max_split && block - size > kLargestSmall;
  }

 private:
  std::size_t interval(Bytes mib) const {
    return std::min<std::size_t>(std::bit_width(mib | 1) - 1, divisions.size() - 1);
  }

  /// "4", or "[256:1,512:2,>:8]" by size in MiB.
  void read_divisions(std::string_view text, const PeerSettings& settings) {
    const auto power = [&](std::string_view digits, std::uint64_t least) {
      const auto value = parse_number<std::uint32_t>(trim_blanks(digits));
      if (!value || *value < least || std::popcount(*value) > 1) {
        settings.reject("a power of two, or a list such as [256:1,512:2,>:8]");
      }
      return *value;
    };
    if (!text.starts_with('[') || !text.ends_with(']')) return divisions.fill(power(text, 0));
    std::size_t unset = 0;  // the first interval after those named so far
    for (const std::string_view part : split_list(text.substr(1, text.size() - 2))) {
      const std::size_t colon = part.find(':');
      const std::uint64_t steps = power(colon == part.npos ? "" : part.substr(colon + 1), 0);
      const std::string_view size = trim_blanks(part.substr(0, colon));
      const std::size_t last = size == ">" ? divisions.size() - 1 : interval(power(size, 1));
      for (std::size_t i = size == ">" || unset == 0 ? unset : last; i <= last; ++i)
        divisions[i] = steps;
      unset = last + 1;
    }
  }
};

}  // namespace tally
