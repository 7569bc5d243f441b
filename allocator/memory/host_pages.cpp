#include "allocator/memory/host_pages.h"

#include <algorithm>

#include "allocator/memory/page_plan.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

/// Host pages are never shared between large blocks, so a large one strands nothing.
constexpr Bytes kLargestHostPage = 256 * kMiB;

/// The addresses of a reservation on the host that have pages.
Span pages_of(const Extent& extent) {
  const Range* const first = is_hole(extent.first) ? extent.first->after : extent.first;
  const Range* last = first;
  while (last->after != nullptr && !is_hole(last->after)) last = last->after;
  return {first->address, last->end()};
}

}  // namespace

std::string HostPages::find_fault() {
  if (memory_.driver.info.integrated)
    return "this GPU shares the host's memory, so that would free nothing";
  if (trusted_) return "";
  const std::optional<DevicePass> pass = streams_.captures.to_stop();
  if (!pass) return "host pages cannot be tried while a graph is being captured";
  DeviceDriver& driver = memory_.driver;
  std::string fault =
      driver.transact([&] { return driver.backend.try_host_pages(*pass, driver.device.index); });
  trusted_ |= fault.empty();
  return fault;
}

Range* HostPages::allocate(const Miss& miss) {
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  Range* room = find_room_beside_small_blocks(miss);
  if (room != nullptr) {
    ++room->extent->host_users;
  } else {
    const Bytes size = round_up(miss.size, memory_.granule);
    const Bytes limit = memory_.tuning.overflow;
    if (const Bytes left = excess(limit, memory_.table.held_on_host()); size > left) {
      throw Error(Errc::kOutOfMemory, "only ", format_bytes(left), " of its ", format_bytes(limit),
                  " is left");
    }
    const auto ask = [this] { return memory_.driver.backend.available_on_host(); };
    if (const Bytes available = memory_.driver.transact_pages(ask); size > available) {
      throw Error(Errc::kOutOfMemory, "the host has only ", format_bytes(available), " available");
    }
    room = add_pages(miss.free_list, size, miss.alignment, true);
  }
  absl::Cleanup undo = [this, &extent = *room->extent]()
                           TALLY_REQUIRES(device_lock) { memory_.heap.remove_host_user(extent); };
  Range* const block = memory_.heap.carve(room, miss.size, miss.alignment);
  std::move(undo).Cancel();
  block->place = Place::kOverflowed;
  memory_.journal.count_relocation(Place::kDevice, Place::kOverflowed, block->size);
  return block;
}

// As on the device, a stream may reuse at once what it has freed itself.
Range* HostPages::find_room_beside_small_blocks(const Miss& miss) {
  if (miss.free_list.band != kSmallBand) return nullptr;
  for (Range* const range : memory_.heap.all(RangeState::kSetAside)) {
    const bool moving = move_ && (range->extent == move_->extent || range == move_->scratch);
    if (range->extent->on_host && !moving && range->free_list == &miss.free_list &&
        range->fits(miss.size, miss.alignment)) {
      return range;
    }
  }
  return nullptr;
}

Range* HostPages::add_pages(FreeList& free_list, Bytes size, Bytes alignment, bool on_host) {
  const Bytes granule = memory_.granule;
  Range* const whole = memory_.add_addresses({.size = size + std::max(alignment, granule),
                                              .band = free_list.band,
                                              .holes = &memory_.heap.host_holes,
                                              .stream = free_list.stream->handle(),
                                              .region = free_list.region,
                                              .on_host = true});
  Range* const range = memory_.heap.carve(whole, size, alignment);

  const Bytes largest = on_host                        ? round_up(kLargestHostPage, granule)
                        : free_list.band == kSmallBand ? granule
                                                       : page_size_for_refill(size, granule);
  const auto call = [&]() TALLY_REQUIRES(mapping_lock) {
    for (Bytes done = 0; done < size; done += largest) {
      memory_.table.map_new(range->address + done, std::min(largest, size - done), on_host);
    }
    memory_.table.grant(range->address, size);
  };
  memory_.map_pages(on_host ? 0 : size, call, [&]() TALLY_BOTH_LOCKS { memory_.discard(range); });
  range->free_list = &free_list;
  range->extent->host_users = 1;
  memory_.heap.list(range, RangeState::kSetAside);
  return range;
}

std::vector<Address> HostPages::reservations() {
  std::vector<Address> bases;
  for (const auto& [base, extent] : memory_.heap.extents) {
    if (extent.on_host && extent.host_users > 0 && !extent.held_on_host) bases.push_back(base);
  }
  const auto& extents = memory_.heap.extents;
  std::ranges::sort(bases, {},
                    [&](Address base) { return std::pair(extents.at(base).size, base); });
  return bases;
}

Bytes HostPages::bring_back(const DevicePass& pass, Address base) {
  Span span;
  Address scratch = 0;
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    const auto found = memory_.heap.extents.find(base);
    if (found == memory_.heap.extents.end() || found->second.host_users == 0) return 0;
    Extent& extent = found->second;
    span = pages_of(extent);
    if (span.size() > memory_.room()) throw Error(Errc::kOutOfMemory, "above the limit");
    ++extent.host_users;
    move_ = {&extent, span};
    absl::Cleanup undo = [&]() TALLY_REQUIRES(device_lock) {
      move_.reset();
      memory_.heap.remove_host_user(extent);
    };
    move_->scratch = add_pages(*memory_.heap.range_at(span.from)->free_list, span.size(), 1, false);
    scratch = move_->scratch->address;
    std::move(undo).Cancel();
  }
  DeviceDriver& driver = memory_.driver;
  const auto copy = [&] {
    const int device = driver.device.index;
    driver.backend.copy(pass, device, scratch, span.from, span.size(), Direction::kFromHostPages);
    driver.backend.synchronize(pass, device);
  };
  driver.transact(copy, [&] { attempt([&]() TALLY_REQUIRES(device_lock) { finish_move(pass); }); });
  move_->filled = true;
  Bytes live = 0;
  if (attempt([&]() TALLY_REQUIRES(device_lock) { live = finish_move(pass); })) return live;
  return finish_move(pass);
}

Bytes HostPages::finish_move(const DevicePass& pass) {
  if (!move_) return 0;
  const Move move = *move_;
  DeviceDriver& driver = memory_.driver;
  if (!move.filled) driver.transact([&] { driver.backend.synchronize(pass, driver.device.index); });
  const MappingLock mapping(driver.mapping.lock_in_order());
  Bytes live = 0;
  if (move.filled) {
    try {
      driver.transact_pages([&]() TALLY_REQUIRES(mapping_lock) { swap_pages(move); });
    } catch (const std::exception& error) {
      throw Error(Errc::kDriver, "the memory at ", hex(move.span.from),
                  " is between the host and the device, and must not be used "
                  "until it has been brought back: ",
                  error.what());
    }
    move.extent->on_host = false;
    move.extent->host_users = 0;
    live = memory_.put_on_device(move.span, streams_.table);
  } else {
    memory_.heap.remove_host_user(*move.extent);
  }
  move_.reset();
  move.scratch->extent->host_users = 0;
  memory_.heap.unlist(move.scratch);
  memory_.discard(move.scratch);
  return live;
}

// Each step is left out if an earlier try has done it.
void HostPages::swap_pages(const Move& move) {
  PageTable& table = memory_.table;
  const Span span = move.span;
  if (const PageTable::Page* const first = table.find(span.from); first && first->on_host) {
    table.unmap_or_throw(span.from, span.to);
  }
  for (Address at = span.from; at < span.to; at = table.span_at(at).to) {
    if (table.find(at) == nullptr) table.map_again(at, move.scratch->address + (at - span.from));
  }
  table.grant(span.from, span.size());
}

}  // namespace tally
