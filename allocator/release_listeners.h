// Those who want to hear of each release. Lock: its own, which is not held while they do.
#pragma once

#include <map>

#include "allocator/reclaim/release.h"
#include "base/attempt.h"
#include "base/mutex.h"

namespace tally {

class ReleaseListeners {
 public:
  ListenerId add(ReleaseListener listener) {
    const MutexLock lock(mutex_);
    return listeners_.emplace(ListenerId{++last_id_}, std::move(listener)).first->first;
  }

  /// False if there is no such listener. A release that is being reported may still reach it.
  bool remove(ListenerId id) {
    const MutexLock lock(mutex_);
    return listeners_.erase(id) > 0;
  }

  /// A release that a listener causes is not reported to any.
  void report(const Release& release) {
    thread_local bool reporting = false;
    if (reporting) return;
    const auto listeners = [this] {
      const MutexLock lock(mutex_);
      return listeners_;
    }();
    reporting = true;
    for (const auto& entry : listeners) attempt([&] { entry.second(release); });
    reporting = false;
  }

 private:
  Mutex mutex_;
  std::map<ListenerId, ReleaseListener> listeners_ TALLY_GUARDED_BY(mutex_);
  std::uint64_t last_id_ TALLY_GUARDED_BY(mutex_) = 0;
};

}  // namespace tally
