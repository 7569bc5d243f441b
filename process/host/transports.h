// Keeps pages away from the network libraries that take a block for one allocation of the driver.
//
// UCX (under MPI, UCC and NIXL) and Mooncake ask the driver for the allocation under a buffer's
// first byte, and export or register that. For a block of several pages this is its first page. So
// a process that has loaded one of them gets segments.
//
// Blocks from before such a library came stay pages. Mooncake's registration of those fails with an
// error. UCX is told, through its environment variables, to use neither of the two features.
#pragma once

#include <cstdint>
#include <string>

namespace tally {

/// The one that is loaded and works on GPU memory, or nothing.
std::string find_transport();

/// A GPU is about to get pages.
void note_pages_for_transports();
/// UCX may be about to start.
void expect_ucx();
/// Acts on the libraries that have been loaded since the last call, if any. Gives a number that
/// changes when find_transport()'s answer does.
std::uint64_t review_transports();

}  // namespace tally
