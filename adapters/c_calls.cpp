#include "adapters/c_calls.h"

#include "base/process_size.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace tally {
namespace {

thread_local Text last_error;

tally_status status_of(Errc code) {
  switch (code) {
    case Errc::kOutOfMemory:
      return TALLY_OUT_OF_MEMORY;
    case Errc::kInvalidArgument:
      return TALLY_INVALID_ARGUMENT;
    case Errc::kInvalidPointer:
      return TALLY_INVALID_POINTER;
    case Errc::kBadSetting:
      return TALLY_BAD_SETTING;
    case Errc::kCapturing:
      return TALLY_CAPTURING;
    case Errc::kNoDevice:
      return TALLY_NO_DEVICE;
    case Errc::kForked:
      return TALLY_FORKED;
    case Errc::kDriver:
      break;
  }
  return TALLY_DRIVER_ERROR;
}

tally_figures figures_of(const Tally& it) {
  return {it.requested,
          it.allocated,
          it.pending,
          it.reserved,
          it.peak_requested,
          it.peak_allocated,
          it.peak_reserved,
          it.freed_since_release,
          it.allocated_ever,
          it.freed_ever,
          it.returned_ever,
          it.allocations,
          it.frees,
          it.releases,
          it.releases_deferred,
          it.releases_skipped,
          it.pages_moved,
          it.out_of_memory_errors,
          it.paused,
          it.overflowed,
          it.peak_overflowed};
}

}  // namespace

const char* keep(Text& text, std::string_view value) {
  text[value.copy(text.data(), text.size() - 1)] = '\0';
  return text.data();
}

tally_status note_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    keep(last_error, error.what());
    return status_of(error.code());
  } catch (const std::bad_alloc&) {
    keep(last_error, out_of_mappings()
                         ? "the process has used up its memory mappings (vm.max_map_count)"
                         : "the host is out of memory for tallyalloc's own bookkeeping");
    return TALLY_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    keep(last_error, error.what());
    return TALLY_DRIVER_ERROR;
  }
}

void suspect_pinned_as_type(int type, const Error& error) {
  static_assert(int{TALLY_PINNED} == int{TALLY_HIP});
  if (type != TALLY_HIP || error.code() != Errc::kNoDevice) return;
  throw Error(error.code(),
              "the type is TALLY_HIP, or TALLY_PINNED, which has the same number. For pinned "
              "memory, pass TALLY_CPU as the type and TALLY_PINNED as the index. For HIP: ",
              error.what());
}

void reject_null(const char* name) {
  throw Error(Errc::kInvalidArgument, name, " is null");
}

void reject_type(int type) {
  throw Error(Errc::kInvalidArgument, type,
              " is no device type: use TALLY_CUDA, TALLY_HIP or TALLY_CPU");
}

Selection selection_of(int type, int index) {
  if (type == TALLY_ALL && index == TALLY_ALL) return {};
  if (index == TALLY_ALL) return type_of(type);
  if (index < 0) throw Error(Errc::kInvalidArgument, index, " is no device index");
  return Device{type_of(type), index};
}

void copy_figures(const Tally& tally, tally_figures* figures, std::size_t size) {
  const tally_figures known = figures_of(tally);
  std::memcpy(not_null(figures, "figures"), &known, std::min(size, sizeof known));
}

}  // namespace tally

const char* tally_last_error() {
  return tally::last_error.data();
}
