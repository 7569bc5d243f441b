// Gives idle pages, old mappings and empty address reservations back to the driver, in the two
// steps that reclaim/reclaimer.h describes. Locks: the device lock and the mapping lock.
#pragma once

#include "allocator/memory/leaving.h"
#include "allocator/memory/memory.h"
#include "allocator/streams/streams.h"

namespace tally {

/// Marks whole idle pages outside the pools as leaving, and says how many bytes.
Bytes mark_idle_pages(Memory& memory, Streams& streams, Quota quota)
    TALLY_REQUIRES(device_lock, mapping_lock);
/// The same for all those of one pool, which are to wait for `epoch`.
Bytes mark_idle_pages(Memory& memory, Pool& pool, const GraphMemory* spared, Epoch epoch)
    TALLY_REQUIRES(device_lock, mapping_lock);
/// Makes as many leaving pages free again as the request could use.
void take_back_pages(Memory& memory, const Search& search)
    TALLY_REQUIRES(device_lock, mapping_lock);
/// Unmaps the stale and leaving ranges that may go, and releases the pages that are then unmapped.
void return_pages(Memory& memory, Clearance clearance, Slice& slice)
    TALLY_REQUIRES(device_lock, mapping_lock);

// These give back the address reservations that are one hole.
/// All but those of the pools in use.
void drop_empty_extents(Memory& memory) TALLY_REQUIRES(device_lock, mapping_lock);
void drop_empty_extents(Memory& memory, std::span<const Pool* const> pools)
    TALLY_REQUIRES(device_lock, mapping_lock);
void drop_empty_host_extents(Memory& memory) TALLY_REQUIRES(device_lock, mapping_lock);

}  // namespace tally
