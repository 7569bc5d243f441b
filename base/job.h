// Where this process stands in a distributed job, as torchrun, SLURM or MPI tell it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace tally {

// These two need no memory from the heap.
std::optional<std::uint64_t> job_rank() noexcept;
/// Ends with a null.
std::array<char, 256> host_name() noexcept;

/// Eight hexadecimal digits that are the same for all ranks of a job. A job that is started by hand
/// may get those of an earlier one.
std::string job_mark();

}  // namespace tally
