// Byte counts: their units, and how they are written and read.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace tally {

using Bytes = std::uint64_t;

inline constexpr Bytes kKiB = Bytes{1} << 10;
inline constexpr Bytes kMiB = Bytes{1} << 20;
inline constexpr Bytes kGiB = Bytes{1} << 30;
inline constexpr Bytes kTiB = Bytes{1} << 40;
inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

/// `unit` is a power of two.
constexpr Bytes round_up(Bytes size, Bytes unit) {
  return (size + unit - 1) & ~(unit - 1);
}

/// `unit` is a power of two.
constexpr Bytes round_down(Bytes size, Bytes unit) {
  return size & ~(unit - 1);
}

/// How far `have` exceeds `base`, or 0.
constexpr Bytes excess(Bytes have, Bytes base) {
  return have > base ? have - base : 0;
}

/// Two decimals and a binary unit up to `largest_unit`: "0.00 B", "1.50 KiB".
std::string format_bytes(Bytes size, Bytes largest_unit = kTiB);

/// Reads "4096", "4GiB" or "1.5 gb". KiB, MiB, GiB and TiB, and the bare letters K, M, G and T, are
/// powers of 1024; KB, MB, GB and TB are powers of 1000. A number with no unit must be whole.
std::optional<Bytes> parse_bytes(std::string_view text);

/// Writes only when it has to, which in a warm job is almost never.
constexpr void raise_to(Bytes& peak, Bytes level) {
  if (level > peak) [[unlikely]] {
    peak = level;
  }
}

}  // namespace tally
