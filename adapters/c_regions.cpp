// The C ABI for regions, pauses and overflow.
#include "adapters/c_instance.h"
#include "allocator/pausing.h"
#include "process/attribution.h"

using namespace tally;

namespace {

Region region_or_all(const char* name) {
  return name != nullptr ? find_region(name) : nullptr;
}

template <typename Move>
tally_status guarded_move(uint64_t* moved, Move move) {
  Bytes bytes = 0;
  const tally_status status = guarded([&] { bytes = move(); });
  if (moved != nullptr) *moved = bytes;
  return status;
}

}  // namespace

tally_status tally_allocator_push_region(tally_allocator* allocator, const char* name) {
  return guarded([&] {
    check_regions(allocator_of(allocator));
    push_region(not_null(name, "name"));
  });
}

tally_status tally_allocator_pause(tally_allocator* allocator, const char* region, int keep,
                                   uint64_t* moved) {
  return guarded_move(moved, [&] {
    const Paused paused = pause(allocator_of(allocator), region_or_all(region), keep != 0);
    if (!paused.warning.empty()) tell_user(paused.warning);
    return paused.moved;
  });
}

tally_status tally_allocator_resume(tally_allocator* allocator, const char* region,
                                    uint64_t* moved) {
  return guarded_move(moved,
                      [&] { return resume(allocator_of(allocator), region_or_all(region)); });
}

tally_status tally_allocator_bring_back(tally_allocator* allocator, uint64_t* moved) {
  return guarded_move(moved, [&] { return bring_back(allocator_of(allocator)); });
}

tally_status tally_push_region(const char* name) {
  return on_process(tally_allocator_push_region, name);
}

tally_status tally_pause(const char* region, int keep, uint64_t* moved) {
  return on_process(tally_allocator_pause, region, keep, moved);
}

tally_status tally_resume(const char* region, uint64_t* moved) {
  return on_process(tally_allocator_resume, region, moved);
}

tally_status tally_bring_back(uint64_t* moved) {
  return on_process(tally_allocator_bring_back, moved);
}
