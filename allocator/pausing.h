// Regions, pauses and overflow across an allocator's devices. See docs/pausing.md. If a GPU is in
// use, these leave the host's memory alone.
#pragma once

#include "allocator/allocator.h"

namespace tally {

/// Throws, with the reason, if a region could not have pages on `device`, which it opens. With no
/// device, it checks those that are open.
void check_regions(Allocator& allocator, std::optional<Device> device = {});
// If one of these two throws, it has changed nothing on any device.
Paused pause(Allocator& allocator, const PauseTarget& target, const Keeping& keeping);
/// Throws OutOfMemory if it does not fit.
Bytes resume(Allocator& allocator, const PauseTarget& target);
Bytes bring_back(Allocator& allocator);

}  // namespace tally
