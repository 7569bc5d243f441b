// Reaches the methods of the installed allocator that only C++ callers such as NCCL and cuDNN use.
#include <c10/cuda/CUDACachingAllocator.h>

#include <cstdio>
#include <string>

namespace allocator = c10::cuda::CUDACachingAllocator;

namespace {

std::string tracked;

/// As a library's global buffer is: older than the driver, and so destroyed after it.
struct Keeper {
  Keeper() = default;
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    if (!block) return;
    block.clear();
    dprintf(report, "freed");
  }

  c10::DataPtr block;
  int report = -1;
} keeper;

}  // namespace

extern "C" void probe_track() {
  allocator::attachAllocatorTraceTracker([](const allocator::TraceEntry& entry) {
    tracked += c10::str(int{entry.action_}, " ", entry.addr_, " ", entry.size_, " ",
                        entry.mempool_.second, "\n");
  });
}

/// A line for each entry: action, address, size and pool.
extern "C" const char* probe_tracked() {
  return tracked.c_str();
}

/// Null leaves the innermost one.
extern "C" void probe_compile_context(const char* name) {
  if (name == nullptr) return allocator::popCompileContext();
  std::string text = name;
  allocator::pushCompileContext(text);
}

extern "C" void probe_keep_until_exit(int size, int report) {
  keeper.block = allocator::get()->allocate(static_cast<std::size_t>(size));
  keeper.report = report;
}

extern "C" std::size_t probe_largest(std::size_t start) {
  allocator::cacheInfo(0, &start);
  return start;
}

/// "base size", or the error.
extern "C" const char* probe_base(void* pointer) {
  static std::string text;
  try {
    std::size_t size = 0;
    const void* const base = allocator::getBaseAllocation(pointer, &size);
    text = c10::str(reinterpret_cast<std::uintptr_t>(base), " ", size);
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

extern "C" std::size_t probe_expandable_bytes() {
  std::size_t total = 0;
#if TALLY_TORCH >= 210
  for (const auto& segment : allocator::getExpandableSegmentSizes(0)) total += segment.total_size;
#endif
  return total;
}
