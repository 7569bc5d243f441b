// What the parts of the PyTorch adapter share.
//
// The adapter is not in libtallyalloc.so. PyTorch changes its classes in every release, so the
// Python package or the CMake target tally::torch compiles these files against the user's torch,
// with TALLY_TORCH as its version: 211 for 2.11. They translate, and leave all decisions to the
// library behind the bridge.
#pragma once

#include <c10/util/Exception.h>

#include <cstdio>
#include <exception>
#include <string>

#include "adapters/bridge.h"

#define TALLY_ENTRY extern "C" __attribute__((visibility("default")))

namespace tally::torch {

/// Set by the entry points, before any allocator is installed.
inline Bridge* bridge = nullptr;

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

inline void* pointer_to(Address address) {
  return reinterpret_cast<void*>(address);
}

/// For a deleter, from which an exception would end the process.
template <typename Step>
void print_failure(Step step) noexcept {
  try {
    step();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tallyalloc: %s\n", error.what());
  }
}

[[noreturn]] inline void throw_for_torch(const Error& error) {
  TORCH_CHECK_WITH(OutOfMemoryError, error.code() != Errc::kOutOfMemory, error.what());
  TORCH_CHECK(false, "tallyalloc: ", error.what());
}

// The entry points. Each installs one allocator.
TALLY_ENTRY const char* tally_torch_serve_cpu(Bridge* given);
TALLY_ENTRY const char* tally_torch_serve_cuda(Bridge* given);
TALLY_ENTRY const char* tally_torch_serve_pinned(Bridge* given);

/// The body of an entry point. Gives null, or why nothing was installed.
template <typename Install>
const char* enter(Bridge* given, Install install) noexcept {
  static std::string failure;
  try {
    bridge = given;
    ForkGuard::adopt(bridge->set_up().fork_guard());
    install();
    return nullptr;
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}

}  // namespace tally::torch
