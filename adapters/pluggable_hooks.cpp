#include "adapters/pluggable_hooks.h"

#include <tallyalloc/tallyalloc.h>

#include <functional>

#include "process/host/torch_streams.h"
#include "process/process_allocator.h"

// Under ROCm the hooks are called with a hipStream_t, which is passed in the same way.
struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to

namespace tally {
namespace {

using MempoolId = std::pair<unsigned long long, unsigned long long>;

void start(int /*devices*/) {
  note_torch_starting();
}

void empty_cache() {
  process_allocator().release(process_gpu_type().value_or(DeviceType::kCuda));
}

void set_fraction(double fraction, int device) {
  process_allocator().configuration.set_fraction(process_gpu(device), fraction);
}

void* base_allocation(void* pointer, std::size_t* size) {
  const Placement segment = process_allocator().segment_of(reinterpret_cast<Address>(pointer));
  if (size != nullptr) *size = segment.span;
  return reinterpret_cast<void*>(segment.base);
}

// Graph captures are all that this route has pools for. It is not told which stream will capture.
void begin_pool(int index, MempoolId id, std::function<bool(CUstream_st*)> filter) {
  const Device device = process_gpu(index);
  NamedPools& pools = process_named_pools();
  prepare_for_capture(process_allocator(), device);
  pools.begin(device, id, [accepts = std::move(filter)](Stream stream) {
    return accepts(reinterpret_cast<CUstream_st*>(stream));
  });
  process_allocator().device(device).captures.begin(Stream::kDefault, pools.life(device, id), id);
}

void end_pool(int index, MempoolId id) {
  process_named_pools().end(process_gpu(index), id);
  process_allocator().device(process_gpu(index)).captures.end(id);
}

void release_pool(int index, MempoolId id) {
  process_allocator().device(process_gpu(index)).captures.end(id);
  process_named_pools().release(process_gpu(index), id);
}

}  // namespace

PluggableHooks pluggable_hooks() {
  serve_torch_streams();
  const auto address = [](auto* function) { return reinterpret_cast<std::uintptr_t>(function); };
  return {{"set_init_fn", address(start)},
          {"set_reset_fn", address(empty_cache)},
          {"set_memory_fraction_fn", address(set_fraction)},
          {"set_base_alloc_fn", address(base_allocation)},
          {"set_record_stream_fn", address(tally_record_stream)},
          {"set_begin_allocate_to_pool", address(begin_pool)},
          {"set_end_allocate_to_pool_fn", address(end_pool)},
          {"set_release_pool", address(release_pool)}};
}

}  // namespace tally
