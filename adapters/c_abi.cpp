#include <tallyalloc/tallyalloc.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "accounting/summary.h"
#include "adapters/c_instance.h"
#include "allocator/peers.h"
#include "base/text.h"
#include "process/attribution.h"
#include "process/process_allocator.h"

namespace tally {
namespace {

/// For the functions whose result PyTorch throws away.
tally_status printed(tally_status status) {
  if (status != TALLY_OK) tell_user(tally_last_error());
  return status;
}

/// tally_malloc and tally_free have the signatures of PyTorch's pluggable allocator.
bool called_by_torch() {
  static const bool under_torch = serve_torch_streams() != nullptr;
  return under_torch;
}

/// The allocator also tells a tag's lines apart.
std::vector<tally_holder> holders_by_tag(DeviceCache& cache) {
  const Device device = cache.device();
  std::vector<tally_holder> holders;
  std::map<std::string_view, std::size_t> places;
  for (const Holder& it : cache.views.holders()) {
    const char* const tag = it.tag != nullptr ? it.tag->path.c_str() : "";
    const auto [place, added] = places.try_emplace(tag, holders.size());
    if (added) holders.push_back({static_cast<int>(device.type), device.index, tag});
    holders[place->second].requested += it.requested;
    holders[place->second].blocks += it.blocks;
  }
  std::ranges::sort(holders, std::greater(), &tally_holder::requested);
  return holders;
}

}  // namespace
}  // namespace tally

using namespace tally;

void* tally_malloc(size_t size, int device, void* stream) {
  try {
    if (size == 0) return nullptr;
    called_by_torch();
    Request request{size, process_gpu(device), stream_of(stream)};
    attribute(request);
    return reinterpret_cast<void*>(process_named_pools().allocate(request));
  } catch (const std::exception&) {
    note_failure();
    throw;
  }
}

// PyTorch names the stream that the block was allocated on, whether that still exists or not.
void tally_free(void* pointer, size_t /*size*/, int device, void* stream) {
  if (pointer == nullptr) return;
  const Device gpu{process_gpu_type().value_or(DeviceType::kCuda), device};
  printed(guarded([&] {
    process_allocator().deallocate(address_of(pointer), stream_of(stream), gpu,
                                   stream != nullptr && called_by_torch());
  }));
}

// The same for the Python package, which knows that PyTorch is the caller.
extern "C" TALLY_API void tally_private_free(void* pointer, size_t /*size*/, int device,
                                             void* /*stream*/) {
  if (pointer == nullptr) return;
  const Device gpu{process_gpu_type().value_or(DeviceType::kCuda), device};
  printed(guarded([&] { process_allocator().deallocate(address_of(pointer), kNoStream, gpu); }));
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
  if (pointer != nullptr) *pointer = nullptr;
  return on_process(tally_allocator_allocate, pointer, size, alignment, type, index, stream);
}

tally_status tally_deallocate(void* pointer, void* stream) {
  if (pointer == nullptr) return TALLY_OK;
  return on_process(tally_allocator_deallocate, pointer, TALLY_ALL, TALLY_ALL, stream);
}

tally_status tally_release_device(int type, int index) {
  return on_process(tally_allocator_release, type, index);
}

tally_status tally_enable_peer(int device, int peer) {
  return guarded([&] { enable_peer(process_allocator(), process_gpu(device), process_gpu(peer)); });
}

tally_status tally_enable_peer_access(int type, int device, int peer) {
  return on_process(tally_allocator_enable_peer, type, device, peer);
}

tally_status tally_configure(const char* settings) {
  return on_process(tally_allocator_configure, settings);
}

const char* tally_settings() {
  thread_local Text text;
  const char* result = nullptr;
  guarded([&] { result = keep(text, process_allocator().configuration.settings().text()); });
  return result;
}

const char* tally_mode(int type, int index) {
  thread_local Text text;
  const char* result = nullptr;
  guarded_on(type, [&] {
    result = keep(text, process_allocator().device({type_of(type), index}).views.mode().text());
  });
  return result;
}

tally_status tally_get_figures(int type, int index, tally_figures* figures, size_t size) {
  return on_process(tally_allocator_get_figures, type, index, figures, size);
}

tally_status tally_reset_peaks(int type, int index) {
  return guarded([&] { process_allocator().ledger.reset_peaks(selection_of(type, index)); });
}

tally_status tally_reset_totals(int type, int index) {
  return guarded([&] { process_allocator().ledger.reset_totals(selection_of(type, index)); });
}

tally_status tally_print_summary(FILE* file) {
  return guarded([&] {
    const bool colour = wants_colour(not_null(file, "file"));
    const std::string table = format_summary(process_allocator().ledger.snapshot(), colour);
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
    for (const auto& [device, tally] : process_allocator().ledger.snapshot().devices) {
      DeviceCache* const cache = process_allocator().devices.find(device);
      if (cache == nullptr || !selection.contains(device)) continue;
      for (const tally_holder& it : holders_by_tag(*cache)) visit(&it, context);
    }
  });
}

tally_status tally_add_release_callback(tally_release_callback callback, void* context,
                                        uint64_t* id) {
  return guarded([&] {
    not_null(callback, "callback");
    const ListenerId added = process_allocator().listeners.add([=](const Release& it) {
      const tally_release_report report{static_cast<int>(it.device.type), it.device.index,
                                        it.returned, it.reserved};
      callback(&report, context);
    });
    if (id != nullptr) *id = static_cast<std::uint64_t>(added);
  });
}

tally_status tally_remove_release_callback(uint64_t id) {
  return guarded([&] {
    if (process_allocator().listeners.remove(ListenerId{id})) return;
    throw Error(Errc::kInvalidArgument, "there is no release callback ", id);
  });
}

const char* tally_version() {
  return TALLY_VERSION;
}
