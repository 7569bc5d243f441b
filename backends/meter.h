// Counts what a device was asked to do and how much memory it has handed out.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "backends/backend.h"

namespace tally {

enum class Call : std::uint8_t {
  kCreate,
  kMap,
  kSetAccess,
  kUnmap,
  kRelease,
  kMalloc,
  kFree,
  kReserve,
  kUnreserve,
  kEventRecord,
  kEventQuery,
  kEventWait,
  kStreamQuery,
  kStreamIdentify,
};

inline constexpr std::array<std::string_view, 14> kCallNames{
    "create",      "map",        "set_access",   "unmap",          "release",
    "malloc",      "free",       "reserve",      "unreserve",      "event_record",
    "event_query", "event_wait", "stream_query", "stream_identify"};

struct Meter {
  std::array<std::uint64_t, kCallNames.size()> calls{};
  Nanos driver_time{};
  Nanos waited{};  ///< Time for which the host stood still for the device.
  Bytes held = 0;
  Bytes peak_held = 0;
  Bytes on_host = 0;  ///< In host pages, which are not among the bytes held.
  Bytes peak_on_host = 0;

  std::uint64_t count(Call call) const { return calls[static_cast<std::size_t>(call)]; }

  void add(Call call, Nanos cost) {
    ++calls[static_cast<std::size_t>(call)];
    driver_time += cost;
  }

  void hold(Bytes size) {
    held += size;
    peak_held = std::max(peak_held, held);
  }

  void hold_on_host(Bytes size) { raise_to(peak_on_host, on_host += size); }
};

}  // namespace tally
