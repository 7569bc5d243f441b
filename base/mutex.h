// The library's mutexes, which a forked child always finds unlocked. scripts/layers.py refuses any
// other kind.
#pragma once

#include "base/annotations.h"
#include "base/fork_guard.h"

namespace tally {

/// A fork waits for it, so it must not be held across a wait for a device or for another process.
class TALLY_LOCKABLE Mutex {
 public:
  void lock() TALLY_ACQUIRES() { mutex_.lock(); }
  bool try_lock() TALLY_TRIES_TO_ACQUIRE(this) { return mutex_.try_lock(); }
  void unlock() TALLY_RELEASES() { mutex_.unlock(); }

 private:
  QuickLock mutex_;
  ForkGuard::Entry entry_{mutex_};
};

/// For a long operation that waits for a device. A fork does not wait for it, so it can guard no
/// data that a child needs.
class LongMutex {
 public:
  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  QuickLock mutex_;
  ForkGuard::Entry in_child_{[this] { mutex_.unlock(); }};
};

/// Holds a mutex for one scope. Unlike std::lock_guard, it is visible to the compiler's analysis.
class TALLY_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) TALLY_ACQUIRES(mutex) : mutex_(mutex) { mutex_.lock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() TALLY_RELEASES() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

/// Unlocks a mutex for one scope, and locks it again at the end.
class TALLY_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) TALLY_RELEASES_FOR_A_SCOPE(mutex) : mutex_(mutex) {
    mutex_.unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() TALLY_RELEASES() { mutex_.lock(); }

 private:
  Mutex& mutex_;
};

}  // namespace tally
