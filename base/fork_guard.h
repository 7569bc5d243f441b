// Holds every Mutex in the process across a fork, so that the child finds each one unlocked and the
// data behind it consistent. A Mutex joins the guard when it is constructed, so none can be left
// out.
//
// All of this is inline because the PyTorch adapter links to nothing in the library.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "base/quick_lock.h"

namespace tally {

class ForkGuard {
 public:
  /// A mutex to hold across forks, or a step to run in each child, for as long as this lives.
  class Entry {
   public:
    explicit Entry(QuickLock& mutex) : mutex_(&mutex) { guard_.add(*this); }
    /// `in_child` runs after all mutexes have been unlocked, and must not throw.
    explicit Entry(std::function<void()> in_child) : in_child_(std::move(in_child)) {
      guard_.add(*this);
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { guard_.remove(*this); }

   private:
    friend class ForkGuard;

    ForkGuard& guard_ = current();
    QuickLock* const mutex_ = nullptr;
    const std::function<void()> in_child_;
    Entry* previous_ = nullptr;
    Entry* next_ = nullptr;
    bool claimed_ = false;  // a fork holds the mutex, or waits for it
  };

  /// The guard that new entries join: this binary's own, unless it has adopted another.
  static ForkGuard& current() {
    if (ForkGuard* const other = adopted().load()) return *other;
    // Unlike the initialisation of a static, pthread_once recovers from a fork in its middle.
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] {
      pthread_atfork([] { own().lock_all(); }, [] { own().unlock_all(); },
                     [] { own().resume_in_child(); });
    });
    return own();
  }

  /// A binary whose mutexes are taken inside the library's must use the library's guard. Two guards
  /// could each hold what the other waits for.
  static void adopt(ForkGuard& other) { adopted() = &other; }

 private:
  static ForkGuard& own() {
    static constinit ForkGuard guard;
    return guard;
  }

  static std::atomic<ForkGuard*>& adopted() {
    static constinit std::atomic<ForkGuard*> other = nullptr;
    return other;
  }

  void add(Entry& entry) {
    const std::lock_guard lock(list_mutex_);
    link(entry, last_, nullptr);
  }

  void remove(Entry& entry) {
    std::unique_lock lock(list_mutex_);
    while (entry.claimed_) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
    unlink(entry);
  }

  void link(Entry& entry, Entry* previous, Entry* next) {
    entry.previous_ = previous;
    entry.next_ = next;
    (previous != nullptr ? previous->next_ : first_) = &entry;
    (next != nullptr ? next->previous_ : last_) = &entry;
  }

  void unlink(const Entry& entry) {
    (entry.previous_ != nullptr ? entry.previous_->next_ : first_) = entry.next_;
    (entry.next_ != nullptr ? entry.next_->previous_ : last_) = entry.previous_;
  }

  // The guard knows no lock order. If a mutex stays busy, its holder may be waiting for one that is
  // held here already. So all are unlocked, and the next round starts with the busy one. The list
  // is left open during a wait, as the holder may also be constructing a Mutex.
  void lock_all() {
    fork_mutex_.lock();
    list_mutex_.lock();
    std::chrono::nanoseconds patience = std::chrono::milliseconds(1);
    for (Entry* entry = first_; entry != nullptr;) {
      if (entry->mutex_ == nullptr) {
        entry = entry->next_;
        continue;
      }
      entry->claimed_ = true;
      list_mutex_.unlock();
      const bool locked = entry->mutex_->try_lock_until(QuickLock::Clock::now() + patience);
      list_mutex_.lock();
      if (locked) {
        entry = entry->next_;
        continue;
      }
      entry->claimed_ = false;
      unlock_claimed();
      unlink(*entry);
      link(*entry, nullptr, first_);
      patience = std::min<std::chrono::nanoseconds>(patience * 2, std::chrono::milliseconds(100));
    }
  }

  void unlock_claimed() {
    for (Entry* it = first_; it != nullptr; it = it->next_) {
      if (std::exchange(it->claimed_, false)) it->mutex_->unlock();
    }
  }

  void unlock_all() {
    unlock_claimed();
    list_mutex_.unlock();
    fork_mutex_.unlock();
  }

  void resume_in_child() {
    unlock_all();
    for (const Entry* it = first_; it != nullptr; it = it->next_) {
      if (it->in_child_) it->in_child_();
    }
  }

  std::mutex fork_mutex_;  // lets one thread fork at a time
  std::mutex list_mutex_;
  Entry* first_ = nullptr;
  Entry* last_ = nullptr;
};

}  // namespace tally
