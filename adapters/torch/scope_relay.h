// Carries a thread's scope to the threads that work for it, such as autograd's.
//
// PyTorch hands its table of thread-local Python objects to those threads. The other state that it
// hands on is a stack shared with its profiler, which a scope that does not nest with that would
// break.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

#include <memory>
#include <thread>

#include "adapters/torch/common.h"

namespace tally::torch {

/// Holds no Python object, so it needs no GIL.
class RelayedScope : public c10::SafePyObject {
 public:
  explicit RelayedScope(ScopePtr scope)
      : SafePyObject(nullptr, nullptr), scope_(std::move(scope)) {}

  static void publish(ScopePtr scope) {
    Objects::set(kKey, std::make_shared<RelayedScope>(std::move(scope)));
  }

  /// What a thread has published itself may be that of another of its asyncio tasks.
  static const ScopePtr& inherited() {
    static const auto* const none = new ScopePtr;
    const std::string key = kKey;
    if (!Objects::contains(key)) return *none;
    const auto& it = static_cast<RelayedScope&>(*Objects::get(key));
    return it.publisher_ == std::this_thread::get_id() ? it.publishers_own_ : it.scope_;
  }

 private:
  using Objects = at::impl::ThreadLocalPythonObjects;
  static constexpr const char* kKey = "tallyalloc";

  const ScopePtr scope_;
  const std::thread::id publisher_ = std::this_thread::get_id();
  const ScopePtr publishers_own_ = inherited();
};

inline constexpr ScopeRelay kScopeRelay{
    .publish = RelayedScope::publish, .inherited = [] { return RelayedScope::inherited().get(); }};

}  // namespace tally::torch
