// The two locks of one device's cache, as distinct types that the compiler checks.
//
// The *device lock* guards the heap, the streams and the counts. It is the only lock that a cache
// hit takes, and it is unlocked around slow driver calls, waits and users' callbacks.
// The *mapping lock* guards the page table, and stays locked while pages are being mapped. It is
// taken before the device lock. Neither is held across a wait.
//
// A thread works on one device at a time. So annotations do not say which device's lock they mean:
// they all name the two constants below.
#pragma once

#include <mutex>

#include "base/mutex.h"

namespace tally {

struct TALLY_LOCKABLE LockName{};
inline constexpr LockName device_lock;
inline constexpr LockName mapping_lock;

/// For a function that may unlock the device in order to wait, or take the mapping lock.
#define TALLY_DEVICE_LOCK_ONLY TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock)

#define TALLY_BOTH_LOCKS TALLY_REQUIRES(device_lock, mapping_lock)

/// Shares its mutex with the device's account in the ledger, so that counting takes no second lock.
class DeviceMutex {
 public:
  explicit DeviceMutex(Mutex& of_account) : mutex_(of_account) {}
  DeviceMutex(const DeviceMutex&) = delete;
  DeviceMutex& operator=(const DeviceMutex&) = delete;

  void lock() TALLY_ACQUIRES(device_lock) TALLY_NO_LOCK_ANALYSIS { mutex_.lock(); }
  void unlock() TALLY_RELEASES(device_lock) TALLY_NO_LOCK_ANALYSIS { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

class TALLY_SCOPED_LOCKABLE DeviceLock {
 public:
  explicit DeviceLock(DeviceMutex& mutex) TALLY_ACQUIRES(device_lock) : mutex_(mutex) {
    mutex_.lock();
  }
  DeviceLock(const DeviceLock&) = delete;
  DeviceLock& operator=(const DeviceLock&) = delete;
  ~DeviceLock() TALLY_RELEASES() { mutex_.unlock(); }

 private:
  DeviceMutex& mutex_;
};

/// Unlocks the device for one scope. The allocator does that through DeviceDriver::transact().
class TALLY_SCOPED_LOCKABLE DeviceUnlock {
 public:
  explicit DeviceUnlock(DeviceMutex& mutex) TALLY_RELEASES_FOR_A_SCOPE(device_lock)
      : mutex_(mutex) {
    mutex_.unlock();
  }
  DeviceUnlock(const DeviceUnlock&) = delete;
  DeviceUnlock& operator=(const DeviceUnlock&) = delete;
  ~DeviceUnlock() TALLY_RELEASES() { mutex_.lock(); }

 private:
  DeviceMutex& mutex_;
};

class MappingMutex {
 public:
  /// The mutex once it is locked, for a MappingLock to take over.
  struct Locked {
    MappingMutex& mutex;
  };

  explicit MappingMutex(DeviceMutex& device_mutex) : device_mutex_(device_mutex) {}

  Locked lock() TALLY_EXCLUDES(device_lock) TALLY_ACQUIRES(mapping_lock) TALLY_NO_LOCK_ANALYSIS {
    mutex_.lock();
    return {*this};
  }

  /// For a caller that has the device lock already. If it has to wait, the device is unlocked
  /// meanwhile, which keeps the order of the two locks.
  Locked lock_in_order() TALLY_REQUIRES(device_lock)
      TALLY_ACQUIRES(mapping_lock) TALLY_NO_LOCK_ANALYSIS {
    if (!mutex_.try_lock()) {
      const DeviceUnlock waiting(device_mutex_);
      mutex_.lock();
    }
    return {*this};
  }

  bool try_lock() TALLY_TRIES_TO_ACQUIRE(mapping_lock) TALLY_NO_LOCK_ANALYSIS {
    return mutex_.try_lock();
  }
  void unlock() TALLY_RELEASES(mapping_lock) TALLY_NO_LOCK_ANALYSIS { mutex_.unlock(); }

 private:
  DeviceMutex& device_mutex_;
  Mutex mutex_;
};

/// Unlocks the mapping mutex at the end of a scope: `const MappingLock lock(mutex.lock());`
class TALLY_SCOPED_LOCKABLE MappingLock {
 public:
  explicit MappingLock(MappingMutex::Locked locked) TALLY_REQUIRES(mapping_lock)
      : mutex_(locked.mutex) {}
  /// After a try_lock() that has succeeded.
  MappingLock(MappingMutex& mutex, std::adopt_lock_t /*tag*/) TALLY_REQUIRES(mapping_lock)
      : mutex_(mutex) {}
  MappingLock(const MappingLock&) = delete;
  MappingLock& operator=(const MappingLock&) = delete;
  ~MappingLock() TALLY_RELEASES() { mutex_.unlock(); }

 private:
  MappingMutex& mutex_;
};

}  // namespace tally
