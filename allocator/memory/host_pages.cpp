#include "allocator/memory/host_pages.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "allocator/memory/relocation.h"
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

std::string HostPages::run_trial(const DevicePass& pass) {
  std::string fault;
  {
    const DeviceUnlock trying(mutex_);
    fault = backend_.try_host_pages(pass, device_);
  }
  trusted_ |= fault.empty();
  return fault;
}

Range* HostPages::allocate(const Miss& miss) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  Range* room = find_room_beside_small_blocks(miss);
  if (room != nullptr) {
    ++room->extent->host_users;
  } else {
    const Bytes size = round_up(miss.size, pager_.granule());
    if (const Bytes held = pager_.table().held_on_host(); size > excess(limit_, held)) {
      throw Error(Errc::kOutOfMemory, concat("only ", format_bytes(excess(limit_, held)),
                                             " of its ", format_bytes(limit_), " is left"));
    }
    {
      const DeviceUnlock asking(mutex_);
      if (const Bytes available = backend_.available_on_host(); size > available) {
        throw Error(Errc::kOutOfMemory,
                    concat("the host has only ", format_bytes(available), " available"));
      }
    }
    room = add_pages(miss.free_list, size, miss.alignment, true);
  }
  absl::Cleanup undo = [this, &extent = *room->extent]()
                           TALLY_REQUIRES(device_lock) { heap_.remove_host_user(extent); };
  Range* const block = heap_.carve(room, miss.size, miss.alignment);
  std::move(undo).Cancel();
  block->place = Place::kOverflowed;
  journal_.count_relocation(Place::kDevice, Place::kOverflowed, block->size);
  return block;
}

// As on the device, a stream may reuse at once what it has freed itself.
Range* HostPages::find_room_beside_small_blocks(const Miss& miss) {
  if (miss.free_list.band != kSmallBand) return nullptr;
  for (Range* const range : heap_.set_aside()) {
    const bool moving = move_ && (range->extent == move_->extent || range == move_->scratch);
    if (range->extent->on_host && !moving && range->free_list == &miss.free_list &&
        range->fits(miss.size, miss.alignment)) {
      return range;
    }
  }
  return nullptr;
}

Range* HostPages::add_pages(FreeList& free_list, Bytes size, Bytes alignment, bool on_host) {
  PageTable& table = pager_.table();
  const Bytes granule = pager_.granule();
  Heap::Detached extent = heap_.make_extent({.size = size + std::max(alignment, granule),
                                             .band = free_list.band,
                                             .paged = true,
                                             .holes = &heap_.host_holes(),
                                             .device = device_,
                                             .stream = free_list.stream->handle(),
                                             .region = free_list.region,
                                             .on_host = true});
  {
    const DeviceUnlock calling(mutex_);
    extent->base = table.reserve(extent->size);
  }
  Range* const whole = heap_.add_extent(std::move(extent), granule);
  heap_.make_hole(whole);
  Range* const range = heap_.carve(whole, size, alignment);

  const Bytes largest = on_host                        ? round_up(kLargestHostPage, granule)
                        : free_list.band == kSmallBand ? granule
                                                       : page_size_for_refill(size, granule);
  const Nanos start = backend_.now();
  try {
    const Budget::InFlight in_flight(budget_, on_host ? 0 : size);
    const DeviceUnlock calling(mutex_);
    for (Bytes done = 0; done < size; done += largest) {
      const Bytes page = std::min(largest, size - done);
      on_host ? table.map_new_on_host(range->address + done, page)
              : table.map_new(range->address + done, page);
    }
    table.grant(range->address, size);
  } catch (...) {
    pager_.discard(range);
    throw;
  }
  pager_.count_held(start);
  range->free_list = &free_list;
  range->extent->host_users = 1;
  heap_.list(range, Range::State::kSetAside);
  return range;
}

std::vector<Address> HostPages::reservations() {
  std::vector<Address> bases;
  for (const auto& [base, extent] : heap_.extents()) {
    if (extent.on_host && extent.host_users > 0 && !extent.held_on_host) bases.push_back(base);
  }
  const auto& extents = heap_.extents();
  std::ranges::sort(bases, {},
                    [&](Address base) { return std::pair(extents.at(base).size, base); });
  return bases;
}

Bytes HostPages::bring_back(const DevicePass& pass, Address base) {
  Span span;
  Address scratch = 0;
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    const auto found = heap_.extents().find(base);
    if (found == heap_.extents().end() || found->second.host_users == 0) return 0;
    Extent& extent = found->second;
    span = pages_of(extent);
    if (span.size() > budget_.room()) throw Error(Errc::kOutOfMemory, "above the limit");
    ++extent.host_users;
    move_ = {&extent, span};
    absl::Cleanup undo = [&]() TALLY_REQUIRES(device_lock) {
      move_.reset();
      heap_.remove_host_user(extent);
    };
    move_->scratch = add_pages(*heap_.range_at(span.from)->free_list, span.size(), 1, false);
    scratch = move_->scratch->address;
    std::move(undo).Cancel();
  }
  try {
    const DeviceUnlock copying(mutex_);
    backend_.copy(pass, device_, scratch, span.from, span.size(), Direction::kFromHostPages);
    backend_.synchronize(pass, device_);
  } catch (...) {
    attempt([&]() TALLY_REQUIRES(device_lock) { finish_move(pass); });
    throw;
  }
  move_->filled = true;
  Bytes live = 0;
  if (attempt([&]() TALLY_REQUIRES(device_lock) { live = finish_move(pass); })) return live;
  return finish_move(pass);
}

Bytes HostPages::finish_move(const DevicePass& pass) {
  if (!move_) return 0;
  const Move move = *move_;
  if (!move.filled) {
    const DeviceUnlock waiting(mutex_);
    backend_.synchronize(pass, device_);
  }
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  Bytes live = 0;
  if (move.filled) {
    try {
      const DeviceUnlock calling(mutex_);
      swap_pages(move);
    } catch (const std::exception& error) {
      throw Error(Errc::kDriver,
                  concat("the memory at ", hex(move.span.from),
                         " is between the host and the "
                         "device, and must not be used until it has been brought back: ",
                         error.what()));
    }
    move.extent->on_host = false;
    move.extent->host_users = 0;
    live = put_on_device(*heap_.range_at(move.span.from), move.span, heap_, journal_, streams_,
                         budget_);
  } else {
    heap_.remove_host_user(*move.extent);
  }
  move_.reset();
  move.scratch->extent->host_users = 0;
  heap_.unlist(move.scratch);
  pager_.discard(move.scratch);
  return live;
}

// Each step is left out if an earlier try has done it.
void HostPages::swap_pages(const Move& move) {
  PageTable& table = pager_.table();
  const Span span = move.span;
  if (const PageTable::Page* const first = table.find(span.from); first && first->on_host) {
    table.unmap_or_throw(span.from, span.to);
  }
  for (Address at = span.from; at < span.to; at += table.page_at(at).size) {
    if (table.find(at) == nullptr) table.map_again(at, move.scratch->address + (at - span.from));
  }
  table.grant(span.from, span.size());
}

}  // namespace tally
