// Says who is allocating: each thread's tag, and a profiler's hook for taking its stack.
// Lock: its own for the tree of tags. An allocation takes none.
#pragma once

#include <atomic>
#include <string_view>

#include "adapters/bridge.h"

namespace tally {

void push_tag(std::string_view name);
/// Throws if this thread has no tag open.
void pop_tag();
/// This thread's innermost tag, or else the one that the relay has brought here.
Tag current_tag();

void set_tag_relay(const TagRelay& relay);
/// `hook` is called with no lock held before each allocation. Null removes it.
void set_allocation_hook(void (*hook)());

namespace attribution {

/// Open tags in all threads, and the hook. While there are none, all this costs one load.
inline std::atomic<int> users = 0;

/// Runs the hook, and gives the tag.
Tag of_next_allocation();

}  // namespace attribution

/// Fills in the request where it is: a copy of one just written would cost more than all the rest.
inline void attribute(Request& request) {
  if (attribution::users.load(std::memory_order_relaxed) > 0) {
    request.tag = attribution::of_next_allocation();
  }
}

}  // namespace tally
