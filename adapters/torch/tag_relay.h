// Carries a thread's tag to the threads that work for it, such as autograd's.
//
// PyTorch hands its table of thread-local Python objects to those threads. The other state that it
// hands on is a stack shared with its profiler, which a scope that does not nest with that would
// break.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

#include <memory>

#include "adapters/torch/common.h"

namespace tally::torch {

/// Holds no Python object, so it needs no GIL.
struct RelayedTag : c10::SafePyObject {
  explicit RelayedTag(Tag given) : SafePyObject(nullptr, nullptr), tag(given) {}

  static constexpr const char* kKey = "tallyalloc";
  const Tag tag;
};

inline constexpr TagRelay kTagRelay{
    .publish =
        [](Tag tag) {
          at::impl::ThreadLocalPythonObjects::set(RelayedTag::kKey,
                                                  std::make_shared<RelayedTag>(tag));
        },
    .inherited = []() -> Tag {
      using Objects = at::impl::ThreadLocalPythonObjects;
      const std::string key = RelayedTag::kKey;
      return Objects::contains(key) ? static_cast<RelayedTag&>(*Objects::get(key)).tag : nullptr;
    }};

}  // namespace tally::torch
