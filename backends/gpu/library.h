// A vendor's library, opened at run time, and the rules for calling it that CUDA and HIP share: not
// in a forked child, not once the process is exiting, and not after an error that ends its use.
// Lock: none, so that a fork cannot leave one held.
#pragma once

#include <atomic>

#include "backends/backend.h"

namespace tally::gpu {

/// A function that the library lacks is null, and an error only when it is called.
template <typename Pointer>
struct Function {
  const char* name;
  Pointer call;
};

void* find_symbol(void* library, const char* name);

/// For a function that the oldest supported headers do not declare.
template <typename Signature>
Function<Signature*> find_function(void* library, const char* name) {
  return {name, reinterpret_cast<Signature*>(find_symbol(library, name))};
}

enum class Process : std::uint8_t { kRunning, kForked, kExiting };

/// Whether one vendor's library may still be called.
class Lifespan {
 public:
  explicit Lifespan(DeviceType vendor);

  /// The library has started in this process.
  void begin() const;
  void end(int error) { error_ = error; }
  bool ended() const { return error_ != 0; }
  /// Throws, with the reason, if it may not.
  void check() const {
    if (process_ != Process::kRunning || ended()) refuse();
  }

 private:
  [[noreturn, gnu::noinline]] void refuse() const;

  const DeviceType vendor_;
  const std::atomic<Process>& process_;
  std::atomic<int> error_ = 0;
};

/// `Vendor` derives from this, and says what to do about a missing function, an answer and a
/// failure. A `Result` of zero is success.
template <typename Vendor, typename Api, typename Result>
class Library {
 public:
  /// Calls a function and throws unless it succeeds.
  template <typename Pointer, typename... Args>
  void call(Function<Pointer> const Api::* function, Args... args) {
    call_unless(Result{}, function, args...);
  }

  /// The same, where one other result is an answer and no failure. False for that result.
  template <typename Pointer, typename... Args>
  bool call_unless(Result answer, Function<Pointer> const Api::* function, Args... args) {
    const auto& [name, pointer] = api_.*function;
    lifespan_.check();
    auto& vendor = static_cast<Vendor&>(*this);
    if (pointer == nullptr) vendor.fail_as_missing(name);
    const Result result = pointer(args...);
    if (result == Result{}) return true;
    if (result != answer) vendor.fail(name, result);
    vendor.answered(result);
    return false;
  }

  template <typename Pointer>
  bool has(Function<Pointer> const Api::* function) const {
    return (api_.*function).call != nullptr;
  }

  /// Whether an error has ended this process's use of the library.
  bool lost() const { return lifespan_.ended(); }

 private:
  friend Vendor;
  Library(DeviceType vendor, void* library) : api_{library}, lifespan_(vendor) {}
  ~Library() = default;

  const Api api_;
  Lifespan lifespan_;
};

/// Both vendors use 0 and 1 for the legacy stream and 2 for the per-thread one. A caller compiled
/// with per-thread default streams has to say so, by passing the latter.
inline StreamKind kind_of(Stream stream) {
  if (stream <= Stream{1}) return StreamKind::kDefault;
  return stream == Stream{2} ? StreamKind::kPerThread : StreamKind::kCreated;
}

}  // namespace tally::gpu
