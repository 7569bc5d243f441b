// Other processes' memory, mapped on one device. It is in no heap and no ledger.
// Invariant: a key has one mapping, which is whole. One without users stays until close_unused().
// Locks: its own, which are never held with another's, or while waiting for the device or for the
// process that shares the memory.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "allocator/driver/device_driver.h"
#include "allocator/memory/page_table.h"
#include "allocator/sharing/exchange.h"
#include "base/mutex.h"

namespace tally {

class Imports {
 public:
  explicit Imports(const DeviceDriver& driver) : driver_(driver) {}

  // Each adds a user to the mapping of `key`, and makes it if there is none.
  Address open_segment(const std::string& key, std::string_view handle);
  Address open_pages(const std::string& key, Bytes size, const PageSupply& supply);

  /// Closes the mapping after its last user. Throws Errc::kInvalidArgument if there is none.
  void remove_user(const std::string& key);

  /// Any stream may have been given an imported address, so this waits for the whole device, if
  /// there is anything to close. During a capture, or where the driver refuses, that is left for a
  /// later call.
  void close_unused();

  void open_to(int accessor);

 private:
  struct Mapping {
    Address base = 0;
    Bytes reserved = 0;  // 0 for a segment
    int users = 0;
    std::uint64_t last_opened = 0;
    std::shared_ptr<void> lease;
  };

  template <typename Make>
  Address open(const std::string& key, Make make);
  void close_leftovers() TALLY_REQUIRES(mutex_);
  void close(const WaitPass& pass, const Mapping& mapping) TALLY_REQUIRES(mutex_);

  const DeviceDriver& driver_;
  const int device_ = driver_.device.index;
  Mutex segment_mutex_;  // held around the opening of a segment, and taken before the next
  Mutex mutex_;
  PageTable table_ TALLY_GUARDED_BY(mutex_){driver_.backend, device_};
  std::map<std::string, Mapping> mappings_ TALLY_GUARDED_BY(mutex_);
  // Mappings that no work uses any more, and that the driver has not yet closed in full.
  std::multimap<std::string, Mapping> leftovers_ TALLY_GUARDED_BY(mutex_);
  std::uint64_t openings_ TALLY_GUARDED_BY(mutex_) = 0;
};

}  // namespace tally
