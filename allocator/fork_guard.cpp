#include "allocator/fork_guard.h"

#include <pthread.h>

#include <mutex>
#include <vector>

#include "allocator/allocator.h"

namespace tally {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Allocator*> allocators;
};

// Never destroyed: an allocator may outlive the static objects.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

void ForkGuard::add(Allocator& allocator) {
  static std::once_flag installed;
  std::call_once(installed,
                 [] { pthread_atfork(before, [] { after(false); }, [] { after(true); }); });
  const std::lock_guard guard(registry().mutex);
  registry().allocators.push_back(&allocator);
}

void ForkGuard::remove(Allocator& allocator) {
  const std::lock_guard guard(registry().mutex);
  std::erase(registry().allocators, &allocator);
}

void ForkGuard::before() {
  registry().mutex.lock();
  for (Allocator* const allocator : registry().allocators) allocator->before_fork();
}

void ForkGuard::after(bool in_child) {
  for (Allocator* const allocator : registry().allocators) allocator->after_fork(in_child);
  registry().mutex.unlock();
}

}  // namespace tally
