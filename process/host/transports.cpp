#include "process/host/transports.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <ranges>

#include "base/text.h"
#include "process/host/host_program.h"

namespace tally {
namespace {

/// How a library's name begins. UCX loads its part for CUDA only as it starts, while some builds of
/// PyTorch are linked to its other parts whether they use it or not.
constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kTransports{{
    {"libuct_cuda", "UCX"},
    {"libuct_rocm", "UCX"},
    {"libucxx", "UCX"},
    {"libnixl", "NIXL"},
    {"libtransfer_engine", "Mooncake"},
    {"libmooncake", "Mooncake"},
    {"libtent_", "Mooncake"},
}};

std::atomic<bool> pages_in_use = false;

/// `list` is a value of UCX_TLS: the transports to use, or after a ^ those not to.
std::string without_cuda_ipc(std::string_view list) {
  if (list.empty() || list == "all") return "^cuda_ipc";
  std::string rest;
  for (const auto part : std::views::split(list, ',')) {
    const std::string_view name(part.begin(), part.end());
    if (name == "cuda_ipc" && !list.starts_with('^')) continue;
    if (name == "cuda_ipc" || name == "^cuda_ipc") return std::string(list);
    const bool stands_for_it = name == "cuda" && !list.starts_with('^');
    rest += concat(rest.empty() ? "" : ",", stands_for_it ? "cuda_copy" : name);
  }
  return list.starts_with('^') ? rest + ",cuda_ipc" : rest;
}

}  // namespace

std::string find_transport() {
  for (const std::string& path : loaded_libraries()) {
    for (const auto& [prefix, name] : kTransports) {
      if (file_name_of(path).starts_with(prefix)) return std::string(name);
    }
    // Its Python modules have the engine linked into them.
    if (path.find("-packages/mooncake/") != path.npos) return "Mooncake";
  }
  return "";
}

void expect_ucx() {
  static std::atomic_flag done;
  if (!pages_in_use || done.test_and_set()) return;
  const char* const transports = std::getenv("UCX_TLS");
  setenv("UCX_TLS", without_cuda_ipc(transports != nullptr ? transports : "").c_str(), 1);
  setenv("UCX_CUDA_COPY_REG_WHOLE_ALLOC", "off", 1);
}

void note_pages_for_transports() {
  pages_in_use = true;
  if (is_loaded("libucs")) expect_ucx();
}

std::uint64_t review_transports() {
  static std::atomic<std::uint64_t> reviewed_loads = 0;
  static std::atomic<bool> found = false;
  const std::uint64_t loads = library_loads();
  if (found || reviewed_loads.exchange(loads) == loads) return found ? 1 : 0;
  const std::string name = find_transport();
  if (is_loaded("libucs") || (!name.empty() && name != "Mooncake")) expect_ucx();
  if (name.empty()) return 0;
  if (!found.exchange(true) && pages_in_use) {
    tell_user(
        concat(name,
               " has been loaded after the first allocation on a GPU. It would misread the "
               "blocks made so far, so UCX's cuda_ipc is switched off, and registering such a "
               "block may fail. Load it first, or set mode=segments"));
  }
  return 1;
}

}  // namespace tally
