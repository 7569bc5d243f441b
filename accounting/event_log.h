// A bounded history of memory events: the latest ones, and how many came before those.
// Lock: its own, which is taken inside a device's.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include "accounting/memory_event.h"
#include "accounting/mutex.h"
#include "accounting/nanos.h"

namespace tally {

class EventLog {
 public:
  struct Entry {
    MemoryEvent event;
    Nanos time{};  ///< Since the log was made.
    std::int32_t thread = 0;
    std::uint32_t note = 0;  ///< The caller's own.
  };

  struct Contents {
    std::vector<Entry> entries;
    std::uint64_t dropped = 0;
  };

  explicit EventLog(std::size_t most_entries) : most_entries_(most_entries) {}

  /// An event that the host has no memory for counts as dropped.
  void add(const MemoryEvent& event, std::uint32_t note) noexcept;
  /// Ignores a device from now on.
  void close(Device device);
  Contents contents() const;

 private:
  const std::size_t most_entries_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  mutable Mutex mutex_;
  std::deque<Entry> entries_;
  std::uint64_t offered_ = 0;
  std::set<Device> closed_;
};

}  // namespace tally
