#include "backends/cuda/nvml.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "backends/gpu/library.h"
#include "base/attempt.h"

namespace tally::cuda {
namespace nvml {
namespace {

// From nvml.h, which not every toolkit has. A result of 0 is success.
struct ProcessInfo {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};
constexpr int kInsufficientSize = 7;
constexpr unsigned long long kNotAvailable = ~0ULL;

using Usage = std::map<std::uint64_t, Bytes>;  // by process id

template <typename... Arguments>
int call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto function =
      library != nullptr ? gpu::find_function<int(Arguments...)>(library, name).call : nullptr;
  return function != nullptr ? function(arguments...) : -1;
}

/// Null if there is none.
void* handle_of(const std::string& uuid) {
  static const bool started = call("nvmlInit_v2") == 0;
  for (const char* const kind : {"GPU-", "MIG-"}) {
    void* handle = nullptr;
    if (started && call("nvmlDeviceGetHandleByUUID", (kind + uuid).c_str(), &handle) == 0)
      return handle;
  }
  return nullptr;
}

Usage usage_of(void* handle) {
  Usage usage;
  for (const char* const list :
       {"nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3"}) {
    unsigned count = 0;
    if (call(list, handle, &count, static_cast<ProcessInfo*>(nullptr)) != kInsufficientSize)
      continue;
    // More may start meanwhile.
    std::vector<ProcessInfo> processes(count += 16);
    if (call(list, handle, &count, processes.data()) != 0) continue;
    for (const ProcessInfo& it : std::span(processes).first(count)) {
      if (it.bytes != kNotAvailable) raise_to(usage[it.pid], it.bytes);
    }
  }
  return usage;
}

std::string name_of(std::uint64_t pid) {
  std::array<char, 4096> name{};
  call("nvmlSystemGetProcessName", static_cast<unsigned>(pid), name.data(),
       unsigned{name.size() - 1});
  return std::filesystem::path(name.data()).filename();
}

/// The one process for which `holds` is true, or 0.
std::uint64_t only(const Usage& usage, auto holds) {
  return std::ranges::count_if(usage, holds) == 1 ? std::ranges::find_if(usage, holds)->first : 0;
}

}  // namespace
}  // namespace nvml

std::optional<DeviceUsers> UserFinder::find(const std::string& uuid, Bytes held, Trial trial) {
  void* const handle = nvml::handle_of(uuid);
  if (handle == nullptr) return {};
  nvml::Usage usage = nvml::usage_of(handle);
  const auto is_large_enough = [held](const auto& it) { return it.second >= held; };
  const auto listed = usage.find(static_cast<std::uint64_t>(getpid()));
  const bool same_ids = listed != usage.end() && is_large_enough(*listed);

  std::uint64_t own = same_ids ? listed->first : own_pid_.load();
  if (own == 0 && !usage.empty()) {
    nvml::Usage during;
    Bytes taken = 0;
    attempt([&] { taken = trial([&] { during = nvml::usage_of(handle); }); });
    own = own_pid_ = nvml::only(
        usage, [&](const auto& it) { return taken > 0 && during[it.first] == it.second + taken; });
    if (own == 0) own = nvml::only(usage, is_large_enough);
  }
  const auto mine = usage.extract(own);
  if (!mine) return {};

  DeviceUsers users{mine.mapped()};
  // The host's id would name some other process here.
  for (const auto& [pid, bytes] : usage)
    users.others.push_back({pid, same_ids ? nvml::name_of(pid) : "", bytes});
  return users;
}

}  // namespace tally::cuda
