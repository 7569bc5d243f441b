// Says who is allocating: each thread's tag and region, and a profiler's hook for taking its stack.
// Lock: its own for the tree of tags. An allocation takes it only if a level of its scope has
// closed.
#pragma once

#include <atomic>
#include <string_view>

#include "allocator/device/request.h"
#include "process/scope.h"

namespace tally {

/// The level counts for a thread once that has a Scope with it.
std::shared_ptr<ScopeLevel> open_level(std::string_view name, bool is_region);
void close_level(ScopeLevel& level);
/// The open levels around the calling thread.
Levels current_levels();
/// Makes a scope of the levels that are open, for the calling thread to have from now on. The relay
/// is given it too.
ScopePtr make_scope(Levels levels);
Tag current_tag();

// For C, where a thread's scopes are a stack.
void push_tag(std::string_view name);
void push_region(std::string_view name);
/// Throws if this thread has pushed none.
void pop_tag();

/// Throws if no such region has been entered.
Region find_region(std::string_view name);

void set_scope_relay(const ScopeRelay& relay);
/// `find` gives the Scope that Python has for the calling thread, or null.
void set_scope_finder(const Scope* (*find)());
/// `hook` is called with no lock held before each allocation. Null removes it.
void set_allocation_hook(void (*hook)());
/// `find` gives the line that the calling thread is at, in the same way.
void set_site_finder(Site (*find)());

namespace attribution {

/// Open levels in all threads, and the hooks. While there are none, all this costs one load.
inline std::atomic<int> users = 0;

/// Runs the hook, and fills in the tag, the region and the line.
void fill_in(Request& request);

}  // namespace attribution

/// Fills in the request where it is: a copy of one just written would cost more than all the rest.
inline void attribute(Request& request) {
  if (attribution::users.load(std::memory_order_relaxed) > 0) attribution::fill_in(request);
}

}  // namespace tally
