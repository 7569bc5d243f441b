// Lets one user's allocators on one GPU ask each other for idle memory.
//
// Each process listens on a socket for each GPU, named by its UUID, in the folder that only that
// user can enter (see watch/board_folder.h). A thread of its own answers, so an asker holds up
// nothing that it waits for, and two may ask each other at once.
// Lock: its own, which comes after the configuration's mutex and before a device's.
#pragma once

#include <string>

#include "allocator/allocator.h"

namespace tally {

/// From now on the cache answers. A failure is told to the user, once.
void join_neighbours(const Allocator& allocator, const DeviceCache& cache);
/// Waits for an answer that is under way.
void leave_neighbours(const Allocator& allocator);

/// For Hosting::ask_neighbours.
bool ask_neighbours(const Allocator& asker, const std::string& uuid, Bytes wanted, Nanos patience);

}  // namespace tally
