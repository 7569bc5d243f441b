// Other processes' memory, mapped on one device. It is in no heap and no ledger.
// Invariant: a key has one mapping, which is whole. One without users stays until close_unused().
// Locks: its own, which are never held with another's, or while waiting for the device or for the
// process that shares the memory.
#pragma once

#include <map>
#include <string>

#include "accounting/mutex.h"
#include "allocator/exchange.h"
#include "allocator/page_table.h"

namespace tally {

class Imports {
 public:
  Imports(Backend& backend, Device device)
      : backend_(backend), device_(device), table_(backend, device.index) {}

  // Each adds a user to the mapping of `key`, and makes it if there is none.
  Address open_segment(const std::string& key, std::string_view handle);
  Address open_pages(const std::string& key, Bytes size, const PageSupply& supply);

  /// Throws Errc::kInvalidArgument if there is none.
  void remove_user(const std::string& key);

  /// Any stream may have been given an imported address, so this waits for the whole device, if
  /// there is anything to close. What the driver refuses is left for a later call.
  void close_unused();

  void open_to(int accessor);

 private:
  struct Mapping {
    Address base = 0;
    Bytes reserved = 0;  // 0 for a segment
    int users = 0;
    std::uint64_t last_opened = 0;
  };

  template <typename Make>
  Address open(const std::string& key, Make make);
  void clear_remains();
  void close(const Mapping& mapping);

  Backend& backend_;
  const Device device_;
  Mutex segment_mutex_;  // held around the opening of a segment, and taken before the next
  Mutex mutex_;
  PageTable table_;
  std::map<std::string, Mapping> mappings_;
  /// Those that no work is on, and that the driver has not yet let go of in full.
  std::multimap<std::string, Mapping> remains_;
  std::uint64_t openings_ = 0;
};

}  // namespace tally
