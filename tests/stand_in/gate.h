// The way into the stand-in: its lock, the checks that every call passes, and how a call fails.
// Invariant: a call checks before it changes anything, so a refused call has no effect other than
// its violation and the captures it invalidates.
// Lock: enter() and lock() take the one lock. Everything else in stand_in::detail expects it held.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>

#include "tests/stand_in/control.h"

namespace stand_in::detail {

struct CallRecord {
  std::uint64_t count = 0;
  std::map<std::uint64_t, CUresult> failures;  // by the count at which each strikes
  std::function<void()> hook;
};

// Thrown to leave a call early; enter() turns it into the return value.
struct Refusal {
  CUresult result;
};

enum class Needs { kNothing, kInit, kGpu };  // only kGpu calls report a sticky error

inline thread_local int call_depth = 0;

CUresult run_call(std::string_view function, Needs needs, const std::function<CUresult()>& body);

// Runs the body of an exported function. One that returns nothing has succeeded.
template <class Body>
CUresult enter(std::string_view function, Needs needs, const Body& body) {
  return run_call(function, needs, [&body] {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUDA_SUCCESS;
    } else {
      return body();
    }
  });
}

// For control functions, which are neither counted nor refused.
[[nodiscard]] std::unique_lock<std::mutex> lock(std::string_view function);
void replace_state(const Config& config);
CallRecord& record_of(std::string_view function);

// Gives up the lock until `ready`. Refuses the call if the driver is reset or fails meanwhile.
void block_until(const std::function<bool()>& ready);
void wake_blocked();
// Refuses the call if the driver is reset meanwhile.
void without_lock(const std::function<void()>& body);
// Runs the application's code as a piece of work. The lock stays held, so that nothing overtakes
// it.
void run_host_function(const std::function<void()>& function);

void violation(std::string_view tag, std::string_view what);
[[noreturn]] void misuse(CUresult result, std::string_view tag, std::string_view what);

inline void require(bool holds, std::string_view tag, std::string_view what,
                    CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) misuse(result, tag, what);
}

// For the failures that a correct caller can meet too.
inline void refuse_if(bool refused, CUresult result) {
  if (refused) throw Refusal{result};
}

template <class T>
T& deref(T* pointer) {
  if (pointer == nullptr) misuse(CUDA_ERROR_INVALID_VALUE, "argument", "a pointer is null");
  return *pointer;
}

template <class Map>
auto& live(Map& map, typename Map::key_type handle) {
  const auto found = map.find(handle);
  require(found != map.end(), "dead-handle", "the handle is not alive", CUDA_ERROR_INVALID_HANDLE);
  return found->second;
}

template <class Map>
void destroy(Map& map, typename Map::key_type handle) {
  live(map, handle);
  map.erase(handle);
}

// Never repeats, even across a reset, so that a stale handle cannot pass for a live one.
std::uint64_t fresh_id();

template <class Handle>
Handle fresh_handle() {
  return reinterpret_cast<Handle>(fresh_id() * 16);  // clear of the special stream handles
}

std::string describe(CUdeviceptr address, std::uint64_t bytes);

}  // namespace stand_in::detail
