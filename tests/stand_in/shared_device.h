// Lets processes that name the same file in STAND_IN_SHARED_DEVICE share their devices' memory.
// Each has a slot there with what it holds, and a lock on that, which the kernel drops at its
// death. Lock: the caller holds the stand-in's lock.
#pragma once

#include <cstdint>
#include <map>

namespace stand_in::detail {

/// The same in all processes that share, and otherwise random.
std::uint64_t machine_id();

/// By process id, what the others hold.
std::map<int, std::uint64_t> held_by_others(int device);

/// Says that this process now holds `bytes`, unless all would then hold more than `most`.
bool publish_held(int device, std::uint64_t bytes, std::uint64_t most = UINT64_MAX);

}  // namespace stand_in::detail
