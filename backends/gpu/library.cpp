#include "backends/gpu/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>

#include "base/text.h"

namespace tally::gpu {
namespace {

/// One for each vendor: a child may start the library that its parent left alone.
template <DeviceType kVendor>
std::atomic<Process> process = Process::kRunning;

// Exit handlers run last to first. This one is set after the library has started, so it runs before
// the library's own, and before the destructor of any static object that is older.
template <DeviceType kVendor>
void watch_process() {
  static std::atomic_flag watching;
  if (watching.test_and_set()) return;
  pthread_atfork(nullptr, nullptr, [] { process<kVendor> = Process::kForked; });
  std::atexit([] { process<kVendor> = Process::kExiting; });
}

}  // namespace

void* find_symbol(void* library, const char* name) {
  return dlsym(library, name);
}

Lifespan::Lifespan(DeviceType vendor)
    : vendor_(vendor),
      process_(vendor == DeviceType::kCuda ? process<DeviceType::kCuda>
                                           : process<DeviceType::kHip>) {}

void Lifespan::begin() const {
  if (vendor_ == DeviceType::kCuda) {
    watch_process<DeviceType::kCuda>();
  } else {
    watch_process<DeviceType::kHip>();
  }
}

void Lifespan::refuse() const {
  const char* const name = vendor_ == DeviceType::kCuda ? "CUDA" : "HIP";
  if (process_ == Process::kForked) {
    throw Error(Errc::kForked, name, " cannot be used after a fork from a process that started it");
  }
  if (process_ == Process::kExiting) throw Error(Errc::kDriver, "the process is exiting");
  throw Error(Errc::kDriver, name, " cannot be used after its earlier error ", error_.load());
}

}  // namespace tally::gpu
