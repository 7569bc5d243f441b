#include "base/job.h"

#include <unistd.h>

#include <cstdlib>
#include <functional>

#include "base/text.h"

namespace tally {
namespace {

std::string_view value_of(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

// torchrun comes first, as SLURM or MPI may have started one of it for each host.
std::optional<std::uint64_t> job_rank() noexcept {
  for (const char* const name :
       {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"}) {
    if (const auto number = parse_number<std::uint64_t>(value_of(name))) return number;
  }
  return {};
}

std::array<char, 256> host_name() noexcept {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name;
}

std::string job_mark() {
  std::string all;
  for (const char* const name :
       {"SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"}) {
    all += concat(value_of(name), " ");
  }
  constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << 32;
  return hex(std::hash<std::string>()(all) % kLeadingOne + kLeadingOne).substr(3);
}

}  // namespace tally
