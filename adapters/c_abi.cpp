#include <tallyalloc/tallyalloc.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

#include "accounting/summary.h"
#include "accounting/text.h"
#include "adapters/attribution.h"
#include "adapters/process_allocator.h"

namespace tally {
namespace {

// No destructor, so that it still works in the destructors of other thread-local and static
// objects.
using Text = std::array<char, 4608>;
thread_local Text last_error;

const char* keep(Text& text, std::string_view value) {
  text[value.copy(text.data(), text.size() - 1)] = '\0';
  return text.data();
}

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

template <typename Call>
tally_status guarded(Call call) noexcept {
  try {
    call();
    return TALLY_OK;
  } catch (const Error& error) {
    keep(last_error, error.what());
    return status_of(error.code());
  } catch (const std::bad_alloc&) {
    keep(last_error, "the host is out of memory for tallyalloc's own bookkeeping");
    return TALLY_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    keep(last_error, error.what());
    return TALLY_DRIVER_ERROR;
  }
}

/// For the functions whose result PyTorch throws away.
tally_status printed(tally_status status) {
  if (status != TALLY_OK) std::fprintf(stderr, "tallyalloc: %s\n", last_error.data());
  return status;
}

template <typename Pointer>
Pointer not_null(Pointer pointer, const char* name) {
  if (pointer == nullptr) throw Error(Errc::kInvalidArgument, concat(name, " is null"));
  return pointer;
}

static_assert(static_cast<int>(DeviceType::kCuda) == TALLY_CUDA &&
              static_cast<int>(DeviceType::kCpu) == TALLY_CPU);

DeviceType type_of(int type) {
  if (type == TALLY_CUDA) return DeviceType::kCuda;
  if (type == TALLY_CPU) return DeviceType::kCpu;
  throw Error(Errc::kInvalidArgument,
              concat(type, " is no device type: use TALLY_CUDA or TALLY_CPU"));
}

Selection selection_of(int type, int index) {
  if (type == TALLY_ALL && index == TALLY_ALL) return {};
  if (index == TALLY_ALL) return type_of(type);
  if (index < 0) throw Error(Errc::kInvalidArgument, concat(index, " is no device index"));
  return Device{type_of(type), index};
}

Address address_of(void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

Stream stream_of(void* stream) {
  return Stream{reinterpret_cast<std::uintptr_t>(stream)};
}

void* allocate(Request&& request) {
  attribute(request);
  return reinterpret_cast<void*>(process_router().allocate(request));
}

tally_status deallocate(void* pointer, void* stream, std::optional<Device> hint) {
  if (pointer == nullptr) return TALLY_OK;
  return guarded(
      [&] { process_allocator().deallocate(address_of(pointer), stream_of(stream), hint); });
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
          it.out_of_memory_errors};
}

}  // namespace
}  // namespace tally

using namespace tally;

void* tally_malloc(size_t size, int device, void* stream) {
  try {
    return allocate({size, {DeviceType::kCuda, device}, stream_of(stream)});
  } catch (const std::exception& error) {
    keep(last_error, error.what());
    throw;
  }
}

void tally_free(void* pointer, size_t /*size*/, int device, void* stream) {
  printed(deallocate(pointer, stream, Device{DeviceType::kCuda, device}));
}

tally_status tally_record_stream(void* pointer, void* stream) {
  if (pointer == nullptr) return TALLY_OK;
  return printed(
      guarded([&] { process_allocator().record_stream(address_of(pointer), stream_of(stream)); }));
}

tally_status tally_release() {
  return tally_release_device(TALLY_ALL, TALLY_ALL);
}

tally_status tally_allocate(void** pointer, size_t size, size_t alignment, int type, int index,
                            void* stream) {
  return guarded([&] {
    *not_null(pointer, "pointer") = nullptr;
    *pointer = allocate({size, {type_of(type), index}, stream_of(stream), alignment});
  });
}

tally_status tally_deallocate(void* pointer, void* stream) {
  return deallocate(pointer, stream, {});
}

tally_status tally_release_device(int type, int index) {
  return guarded([&] { process_allocator().release(selection_of(type, index)); });
}

tally_status tally_enable_peer(int device, int peer) {
  return guarded([&] {
    process_allocator().enable_peer({DeviceType::kCuda, device}, {DeviceType::kCuda, peer});
  });
}

tally_status tally_configure(const char* settings) {
  return guarded([&] { process_allocator().configure(not_null(settings, "settings")); });
}

const char* tally_settings() {
  thread_local Text text;
  const char* result = nullptr;
  guarded([&] { result = keep(text, process_allocator().settings().text()); });
  return result;
}

const char* tally_mode(int type, int index) {
  thread_local Text text;
  const char* result = nullptr;
  guarded([&] { result = keep(text, process_allocator().mode({type_of(type), index}).text()); });
  return result;
}

tally_status tally_get_figures(int type, int index, tally_figures* figures, size_t size) {
  return guarded([&] {
    const tally_figures known =
        figures_of(process_allocator().ledger().snapshot().sum(selection_of(type, index)));
    std::memset(not_null(figures, "figures"), 0, size);
    std::memcpy(figures, &known, std::min(size, sizeof known));
  });
}

tally_status tally_reset_peaks(int type, int index) {
  return guarded([&] { process_allocator().ledger().reset_peaks(selection_of(type, index)); });
}

tally_status tally_reset_totals(int type, int index) {
  return guarded([&] { process_allocator().ledger().reset_totals(selection_of(type, index)); });
}

tally_status tally_print_summary(FILE* file) {
  return guarded([&] {
    const bool colour = wants_colour(not_null(file, "file"));
    const std::string table = format_summary(process_allocator().ledger().snapshot(), colour);
    if (std::fputs(table.c_str(), file) < 0)
      throw Error(Errc::kInvalidArgument, "cannot write to the file");
  });
}

tally_status tally_push_tag(const char* name) {
  return guarded([&] { push_tag(not_null(name, "name")); });
}

tally_status tally_pop_tag() {
  return guarded(pop_tag);
}

tally_status tally_visit_holders(int type, int index, tally_holder_visitor visit, void* context) {
  return guarded([&] {
    not_null(visit, "visit");
    const Selection selection = selection_of(type, index);
    for (const auto& [device, tally] : process_allocator().ledger().snapshot().devices) {
      if (!selection.contains(device)) continue;
      for (const Holder& it : process_allocator().holders(device)) {
        const tally_holder holder{static_cast<int>(device.type), device.index,
                                  it.tag != nullptr ? it.tag->path.c_str() : "", it.requested,
                                  it.blocks};
        visit(&holder, context);
      }
    }
  });
}

tally_status tally_add_release_callback(tally_release_callback callback, void* context,
                                        uint64_t* id) {
  return guarded([&] {
    not_null(callback, "callback");
    const ListenerId added = process_allocator().add_release_listener([=](const Release& it) {
      const tally_release_report report{static_cast<int>(it.device.type), it.device.index,
                                        it.returned, it.reserved};
      callback(&report, context);
    });
    if (id != nullptr) *id = static_cast<std::uint64_t>(added);
  });
}

tally_status tally_remove_release_callback(uint64_t id) {
  return guarded([&] {
    if (process_allocator().remove_release_listener(ListenerId{id})) return;
    throw Error(Errc::kInvalidArgument, concat("there is no release callback ", id));
  });
}

const char* tally_last_error() {
  return last_error.data();
}

const char* tally_version() {
  return TALLY_VERSION;
}
