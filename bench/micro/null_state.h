// What the null driver and the null runtime share.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>

namespace tally::micro::null {

inline constexpr std::size_t kDeviceMemory = std::size_t{256} << 30;
inline constexpr std::size_t kGranule = std::size_t{2} << 20;

inline std::atomic<std::uint64_t> next_address = std::uint64_t{1} << 47;
inline std::atomic<std::uintptr_t> next_handle = 0x100;

struct ThreadState {
  int device = 0;
  int pushed = -1;
};
[[gnu::tls_model("initial-exec")]] inline thread_local ThreadState this_thread;

#pragma GCC visibility pop

inline std::uint64_t take_addresses(std::size_t size) {
  return next_address.fetch_add((size + kGranule - 1) / kGranule * kGranule);
}

template <typename Handle>
Handle new_handle() {
  // Two threads may get the same one, which is cheaper than an atomic step and harms nothing here.
  const std::uintptr_t handle = next_handle.load(std::memory_order_relaxed);
  next_handle.store(handle + 0x10, std::memory_order_relaxed);
  return reinterpret_cast<Handle>(handle);
}

struct Success {
  operator CUresult() const { return CUDA_SUCCESS; }
  operator cudaError_t() const { return cudaSuccess; }
};

template <typename Result, typename Value>
Success answer(Result* result, Value value) {
  *result = value;
  return {};
}

}  // namespace tally::micro::null
