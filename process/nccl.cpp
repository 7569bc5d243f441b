#include "process/nccl.h"

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "base/text.h"
#include "process/host/host_program.h"
#include "process/watch/board.h"

namespace tally {
namespace {

constexpr const char* kRegister = "NCCL_GRAPH_REGISTER";

/// By us, and the user has not been told yet.
std::atomic<bool> switched_off = false;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Looks where NCCL does: in the environment, then in the user's file, then in the system's.
std::optional<bool> users_choice() {
  std::string value = variable(kRegister);
  const std::string named = variable("NCCL_CONF_FILE");
  const std::string key = concat(kRegister, "=");
  for (const std::string& path :
       {named.empty() ? variable("HOME") + "/.nccl.conf" : named, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; value.empty() && std::getline(file, line);) {
      if (line.starts_with(key)) value = line.substr(key.size());
    }
  }
  if (value.empty()) return {};
  return std::strtoll(value.c_str(), nullptr, 0) != 0;
}

}  // namespace

std::string nccl_objection_to_pages() {
  const std::optional<bool> wanted = users_choice();
  if (!wanted) {
    setenv(kRegister, "0", 1);
    switched_off = true;
  }
  if (wanted != true) return {};
  const std::string reason =
      concat(kRegister, " is on, and NCCL can corrupt or hang a captured collective on pages");
  static std::atomic_flag told;
  tell_once(told, reason, ". So segments are used from now on");
  return reason;
}

bool review_nccl_before_capture() {
  if (std::strtoll(variable(kRegister).c_str(), nullptr, 0) != 0) return false;
  const bool may_use_nccl =
      switched_off && !own_role().rank.empty() && (is_loaded("libnccl") || is_loaded("librccl"));
  if (may_use_nccl && switched_off.exchange(false)) {
    tell_user(concat(
        kRegister, " has been set to 0, so that NCCL treats pages as it does cudaMalloc's memory"));
  }
  return true;
}

}  // namespace tally
