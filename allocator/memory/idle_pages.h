// Gives idle pages, old mappings and empty address reservations back to the driver, in the two
// steps that reclaim/reclaimer.h describes. Locks: the device lock and the mapping lock.
#pragma once

#include "allocator/memory/leaving.h"
#include "allocator/memory/memory.h"
#include "allocator/streams/streams.h"

namespace tally {

/// Marks whole idle pages outside the pools as leaving, and says how many bytes.
Bytes mark_idle_pages(Memory& memory, Streams& streams, Quota quota) TALLY_BOTH_LOCKS;
/// Makes as many leaving pages free again as the request could use.
void take_back_pages(Memory& memory, const Search& search) TALLY_BOTH_LOCKS;
/// Unmaps the stale and leaving ranges that may go, and releases the pages that are then unmapped.
void return_pages(Memory& memory, Clearance clearance, Slice& slice) TALLY_BOTH_LOCKS;

// These give back the address reservations that are one hole.
/// All but those of the pools in use.
void drop_empty_extents(Memory& memory) TALLY_BOTH_LOCKS;
void drop_empty_extents(Memory& memory, std::span<const Pool* const> pools) TALLY_BOTH_LOCKS;
void drop_empty_host_extents(Memory& memory) TALLY_BOTH_LOCKS;

}  // namespace tally
