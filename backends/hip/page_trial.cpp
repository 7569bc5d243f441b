#include "backends/hip/page_trial.h"

#include <algorithm>

#include "backends/gpu/trial_range.h"
#include "backends/hip/hip_backend.h"

namespace tally::hip {

std::string find_page_fault(Backend& backend, int device, Bytes granularity) {
  const Bytes unit = std::max(granularity, 2 * kMiB);
  const std::unique_ptr<Executor> executor = make_hip_executor();
  const Stream stream = executor->create_stream(device);
  gpu::TrialRange range(backend, device, 4 * unit);

  std::uint32_t written = 0x7A110000;
  const auto reads_back = [&](Address written_at, Address read_at) {
    std::uint32_t read = 0;
    executor->fill(device, stream, written_at, sizeof written, ++written);
    executor->synchronize(device, stream);
    executor->copy_out(device, stream, read_at, sizeof read, reinterpret_cast<Address>(&read));
    executor->synchronize(device, stream);
    return read == written;
  };

  // Pages of two sizes, each granted by itself; a page with two addresses; an address used again.
  const PageHandle small = range.create(unit);
  const PageHandle large = range.create(2 * unit);
  const Address first = range.map(0, small);
  const Address second = range.map(unit, large);
  if (!reads_back(first, first) || !reads_back(second, second)) {
    return "a new mapping does not keep what is written to it";
  }
  const Address moved = range.map(3 * unit, small);
  if (!reads_back(first, moved)) return "two mappings of one page disagree";
  range.unmap(first);
  range.unmap(second);
  const Address again = range.map(0, large);
  if (!reads_back(again, again)) return "a new mapping does not keep what is written to it";

  // Another process may take memory meanwhile, which errs on the side of segments.
  const Bytes free = backend.free_memory(device);
  range.unmap(again);
  range.release(large);
  if (backend.free_memory(device) < free + unit) return "a released page does not become free";
  return {};
}

}  // namespace tally::hip
