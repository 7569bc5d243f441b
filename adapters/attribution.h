// Says who is allocating: each thread's tag and region, and a profiler's hook for taking its stack.
// Lock: its own for the tree of tags. An allocation takes none.
#pragma once

#include <atomic>
#include <string_view>

#include "adapters/bridge.h"

namespace tally {

void push_tag(std::string_view name);
/// Pushes a tag whose blocks go to the region of that name.
void push_region(std::string_view name);

/// Throws if this thread has no tag open.
void pop_tag();
/// This thread's innermost tag, or else the one that the relay has brought here.
Tag current_tag();

/// Null, which means all memory, if there is no name. Throws if no such region has been entered.
Region find_region(std::optional<std::string_view> name);

void set_tag_relay(const TagRelay& relay);
/// `hook` is called with no lock held before each allocation. Null removes it.
void set_allocation_hook(void (*hook)());
/// `find` gives the line that the calling thread is at, in the same way.
void set_site_finder(Site (*find)());

namespace attribution {

/// Open tags in all threads, and the hooks. While there are none, all this costs
/// one load.
inline std::atomic<int> users = 0;

/// Runs the hook, and fills in the tag, the region and the line.
void fill_in(Request& request);

}  // namespace attribution

/// Fills in the request where it is: a copy of one just written would cost more than all the rest.
inline void attribute(Request& request) {
  if (attribution::users.load(std::memory_order_relaxed) > 0) attribution::fill_in(request);
}

}  // namespace tally
