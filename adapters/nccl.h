// Keeps pages away from a fault of NCCL 2.11 to 2.27.
//
// When a collective is captured in a CUDA graph, NCCL registers its buffers with the peers. Those
// releases map only the one allocation under the buffer's address, so for a block of several pages
// the peers read and write the wrong memory. NCCL 2.28.3 checks the buffer's length.
#pragma once

#include <string>

namespace tally {

/// The version, as ncclGetVersion gives it, of an NCCL that is linked into another library.
void assume_nccl_version(int version);

/// For HostProgram::object_to_pages. With such an NCCL in the process, switches graph registration
/// off, unless the user has switched it on: then that is the reason against pages. Says either
/// once.
std::string nccl_objection_to_pages();

/// The same when pages are in use already, for an NCCL that has been loaded since.
void review_nccl_before_capture();

}  // namespace tally
