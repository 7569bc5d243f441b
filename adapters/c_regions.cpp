// The C ABI for regions, pauses and overflow.
#include "adapters/c_instance.h"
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

template <typename... Arguments>
tally_status on_process_allocator(tally_status (*call)(tally_allocator*, Arguments...),
                                  Arguments... arguments) {
  tally_allocator* allocator = nullptr;
  const tally_status status = tally_process_allocator(&allocator);
  return status == TALLY_OK ? call(allocator, arguments...) : status;
}

}  // namespace

tally_status tally_allocator_push_region(tally_allocator* allocator, const char* name) {
  return guarded([&] {
    allocator_of(allocator).check_regions();
    push_region(not_null(name, "name"));
  });
}

tally_status tally_allocator_pause(tally_allocator* allocator, const char* region, int keep,
                                   uint64_t* moved) {
  return guarded_move(moved, [&] {
    const Paused paused = allocator_of(allocator).pause(region_or_all(region), keep != 0);
    if (!paused.warning.empty()) tell_user(paused.warning);
    return paused.moved;
  });
}

tally_status tally_allocator_resume(tally_allocator* allocator, const char* region,
                                    uint64_t* moved) {
  return guarded_move(moved, [&] { return allocator_of(allocator).resume(region_or_all(region)); });
}

tally_status tally_allocator_bring_back(tally_allocator* allocator, uint64_t* moved) {
  return guarded_move(moved, [&] { return allocator_of(allocator).bring_back(); });
}

tally_status tally_push_region(const char* name) {
  return on_process_allocator(tally_allocator_push_region, name);
}

tally_status tally_pause(const char* region, int keep, uint64_t* moved) {
  return on_process_allocator(tally_allocator_pause, region, keep, moved);
}

tally_status tally_resume(const char* region, uint64_t* moved) {
  return on_process_allocator(tally_allocator_resume, region, moved);
}

tally_status tally_bring_back(uint64_t* moved) {
  return on_process_allocator(tally_allocator_bring_back, moved);
}
