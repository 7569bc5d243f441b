// What every function of the C ABI needs: its arguments as C++ values, and exceptions as statuses.
#pragma once

#include <tallyalloc/tallyalloc.h>

#include <array>
#include <string_view>

#include "accounting/ledger.h"
#include "backends/backend.h"
#include "base/text.h"

namespace tally {

/// Text that C may point to. It has no destructor, so a thread-local one still works in the
/// destructors of other thread-local and static objects.
using Text = std::array<char, 4608>;
const char* keep(Text& text, std::string_view value);

/// Inside a handler: keeps the exception's message for tally_last_error, and gives its status.
tally_status note_failure() noexcept;

template <typename Call>
tally_status guarded(Call call) noexcept {
  try {
    call();
    return TALLY_OK;
  } catch (const std::exception&) {
    return note_failure();
  }
}

/// If `error` may come of passing TALLY_PINNED as a device type, throws one that says so.
void suspect_pinned_as_type(int type, const Error& error);

/// For a call that opens a device of `type`.
template <typename Call>
tally_status guarded_on(int type, Call call) noexcept {
  return guarded([&] {
    try {
      call();
    } catch (const Error& error) {
      suspect_pinned_as_type(type, error);
      throw;
    }
  });
}

[[noreturn]] void reject_null(const char* name);

template <typename Pointer>
Pointer not_null(Pointer pointer, const char* name) {
  if (pointer == nullptr) reject_null(name);
  return pointer;
}

[[noreturn]] void reject_type(int type);

inline DeviceType type_of(int type) {
  static_assert(static_cast<int>(DeviceType::kCuda) == TALLY_CUDA &&
                static_cast<int>(DeviceType::kHip) == TALLY_HIP &&
                static_cast<int>(DeviceType::kCpu) == TALLY_CPU);
  if (type < TALLY_CUDA || type > TALLY_CPU) reject_type(type);
  return static_cast<DeviceType>(type);
}

Selection selection_of(int type, int index);

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

inline Stream stream_of(void* stream) {
  return Stream{reinterpret_cast<std::uintptr_t>(stream)};
}

/// Fills a caller's tally_figures of `size` bytes, which a binding such as ctypes may declare in
/// part.
void copy_figures(const Tally& tally, tally_figures* figures, std::size_t size);

}  // namespace tally
