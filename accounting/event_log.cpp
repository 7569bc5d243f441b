#include "accounting/event_log.h"

#include <unistd.h>

#include <new>

namespace tally {

void EventLog::add(const MemoryEvent& event, std::uint32_t note) noexcept {
  thread_local const pid_t thread = gettid();
  const std::lock_guard guard(mutex_);
  if (closed_.contains(event.device)) return;
  ++offered_;
  try {
    entries_.push_back({event, std::chrono::steady_clock::now() - start_, thread, note});
    if (entries_.size() > most_entries_) entries_.pop_front();
  } catch (const std::bad_alloc&) {
    // What is left has to be an unbroken run up to the present.
    entries_.clear();
  }
}

void EventLog::close(Device device) {
  const std::lock_guard guard(mutex_);
  closed_.insert(device);
}

EventLog::Contents EventLog::contents() const {
  const std::lock_guard guard(mutex_);
  return {{entries_.begin(), entries_.end()}, offered_ - entries_.size()};
}

}  // namespace tally
