// The tags and regions that some piece of work is inside.
//
// Each `with tag(...)`, or each push, is a *level*. A Scope lists the levels that were open around
// a thread or a task at one moment. It never changes, so it can be handed to other threads. A level
// that has closed since then no longer counts, wherever the Scope has got to.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "accounting/tag.h"

namespace tally {

struct ScopeLevel {
  std::string name;
  Region region = nullptr;  ///< Null for a plain tag.
  std::atomic<bool> open = true;
};
using Levels = std::vector<std::shared_ptr<ScopeLevel>>;

struct Scope {
  Levels levels;      ///< The outermost first.
  Tag tag = nullptr;  ///< While all of them are open.
  /// A thread can have a Scope from C, one from Python and one from a relay. The newest counts.
  std::uint64_t serial = 0;
};
using ScopePtr = std::shared_ptr<const Scope>;

/// A framework's way of handing a thread's scope to the threads that work for it.
struct ScopeRelay {
  void (*publish)(ScopePtr scope);
  /// What another thread has published for the calling one's work, or null.
  const Scope* (*inherited)();
};

}  // namespace tally
