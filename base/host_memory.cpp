#include "base/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace tally {
namespace {

std::optional<Bytes> number_in(const char* path) {
  Bytes number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

/// In a file whose lines each begin with a name and a number.
std::optional<Bytes> number_in(const char* path, std::string_view wanted) {
  std::ifstream file(path);
  std::string name;
  for (Bytes number = 0; file >> name >> number;) {
    if (name == wanted) return number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return {};
}

}  // namespace

Bytes available_host_memory() {
  const std::optional<Bytes> kib = number_in("/proc/meminfo", "MemAvailable:");
  const Bytes in_machine = kib ? *kib * kKiB : host_memory().free;
  const std::optional<Bytes> most = number_in("/sys/fs/cgroup/memory.max");
  if (!most) return in_machine;
  Bytes used = number_in("/sys/fs/cgroup/memory.current").value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used = excess(used, number_in("/sys/fs/cgroup/memory.stat", cache).value_or(0));
  }
  return std::min(in_machine, excess(*most, used));
}

}  // namespace tally
