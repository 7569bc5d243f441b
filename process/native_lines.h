// The setting `lines` in a program without Python: finds the C or C++ function that is allocating.
// Lock: its own, taken with no other held.
#pragma once

namespace tally {

/// For Hosting::on_lines. All blocks of the process get lines while any allocator wants them.
void want_native_lines(bool on);

}  // namespace tally
