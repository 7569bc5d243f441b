// Keeps NCCL from registering pages.
//
// When a collective is captured in a CUDA graph, NCCL by default registers its buffers with the
// peers, if they are pages. It never does so for cudaMalloc's. Releases up to 2.28.2 then map only
// the first page of a block, later ones can hang on a block of several, and all look a registration
// up by its address after other pages have come there.
#pragma once

#include <string>

namespace tally {

/// For HostProgram::object_to_pages. Switches graph registration off, whether NCCL has been loaded
/// yet or not, unless the user has switched it on: then that is the reason against pages.
std::string nccl_objection_to_pages();

/// Before a capture on a GPU that has pages. Says once what has been done, if the job may use NCCL.
/// False if the user has switched registration on since.
bool review_nccl_before_capture();

}  // namespace tally
