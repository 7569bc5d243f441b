#include "adapters/nccl.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "adapters/host/host_program.h"
#include "base/text.h"

namespace tally {
namespace {

constexpr int kFirstWithGraphRegistration = 2'11'00;
constexpr int kFirstThatChecksLengths = 2'28'03;
constexpr const char* kRegister = "NCCL_GRAPH_REGISTER";

std::atomic<int> assumed_nccl_version = 0;
std::atomic_flag told_of_nccl;

/// 0 if there is no NCCL.
int nccl_version() {
  for (const std::string& path : loaded_libraries()) {
    const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
    if (!name.starts_with("libnccl") && !name.starts_with("librccl")) continue;
    void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const auto ask = reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"));
    int version = 0;
    const bool answered = ask != nullptr && ask(&version) == 0;
    dlclose(library);
    if (answered) return version;
  }
  return assumed_nccl_version;
}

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

/// Gives the reason against pages, if any. `consequence` is what the user is then told.
std::string guard_against_nccl(std::string_view consequence) {
  const int version = nccl_version();
  if (version < kFirstWithGraphRegistration || version >= kFirstThatChecksLengths) return {};
  const std::optional<bool> wanted = users_choice();
  if (wanted == false) return {};
  const std::string fault =
      concat("NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100,
             " can corrupt a collective that is captured in a graph, if it registers a buffer made "
             "of pages");
  if (!wanted) setenv(kRegister, "0", 1);
  if (!told_of_nccl.test_and_set()) {
    tell_user(concat(fault, ". ", kRegister, wanted ? " is on, " : " has been set to 0",
                     wanted ? consequence : "", ". NCCL 2.28.3 has no such fault"));
  }
  return wanted ? concat(fault, ", and ", kRegister, " is on") : "";
}

}  // namespace

void assume_nccl_version(int version) {
  assumed_nccl_version = version;
}

std::string nccl_objection_to_pages() {
  return guard_against_nccl("so segments are used");
}

void review_nccl_before_capture() {
  if (!told_of_nccl.test()) guard_against_nccl("and pages are in use already: set mode=segments");
}

}  // namespace tally
