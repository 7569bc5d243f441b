// The Allocator's two entry points that every block passes through, with the hit path inlined.
#include "allocator/allocator.h"
#include "allocator/device/hit_path.h"

namespace tally {

[[gnu::flatten]] Address Allocator::allocate(const Request& request) {
  DeviceCache* const cache = devices.find(request.device);
  try {
    const Address block = cache != nullptr && request.is_plain() ? cache->allocate_plain(request)
                                                                 : check_and_allocate(request);
    if (block != 0) write_trace();
    return block;
  } catch (const OutOfMemory& error) {
    report_failure(request, error.shortage());
    throw;
  }
}

[[gnu::flatten]] bool Allocator::deallocate_if_ours(Address address, Stream stream, Device hint,
                                                    bool own_may_be_gone) {
  DeviceCache* const likely = hint.index >= 0 ? devices.find(hint) : last_found(hint.type).load();
  if (likely == nullptr || !likely->deallocate(address, stream, own_may_be_gone)) [[unlikely]] {
    return search_and_deallocate(address, stream, hint.type, own_may_be_gone);
  }
  write_trace();
  return true;
}

}  // namespace tally
