#include "backends/gpu/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>

#include "accounting/text.h"

namespace tally::gpu {
namespace {

enum class Process : std::uint8_t { kRunning, kForked, kExiting };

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

void Lifespan::begin() const {
  if (vendor_ == DeviceType::kCuda) {
    watch_process<DeviceType::kCuda>();
  } else {
    watch_process<DeviceType::kHip>();
  }
}

void Lifespan::check() const {
  const bool cuda = vendor_ == DeviceType::kCuda;
  const Process now = cuda ? process<DeviceType::kCuda> : process<DeviceType::kHip>;
  const char* const name = cuda ? "CUDA" : "HIP";
  if (now == Process::kForked) {
    throw Error(Errc::kForked,
                concat(name, " cannot be used after a fork from a process that started it"));
  }
  if (now == Process::kExiting) throw Error(Errc::kDriver, "the process is exiting");
  if (ended()) {
    throw Error(Errc::kDriver,
                concat(name, " cannot be used after its earlier error ", error_.load()));
  }
}

}  // namespace tally::gpu
