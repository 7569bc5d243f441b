#include "base/host_memory.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace tally {
namespace {

namespace fs = std::filesystem;

/// Nothing for "max", too.
std::optional<Bytes> number_in(const fs::path& path) {
  Bytes number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

/// In a file whose lines each begin with a name and a number.
std::optional<Bytes> number_in(const fs::path& path, std::string_view wanted) {
  std::ifstream file(path);
  std::string name;
  for (Bytes number = 0; file >> name >> number;) {
    if (name == wanted) return number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return {};
}

struct Group {
  fs::path folder;
  bool is_v2 = false;
};

/// What one control group may still take. The kernel drops its page cache before it kills.
Bytes room_in(const Group& given) {
  const auto& [group, is_v2] = given;
  const fs::path stat = group / "memory.stat";
  // Past memory.high a job is not killed, but all but stopped. Version 1's figure covers the groups
  // above, which a container does not see.
  const Bytes most =
      is_v2 ? std::min(number_in(group / "memory.max").value_or(kUnlimited),
                       number_in(group / "memory.high").value_or(kUnlimited))
            : std::min(number_in(group / "memory.limit_in_bytes").value_or(kUnlimited),
                       number_in(stat, "hierarchical_memory_limit").value_or(kUnlimited));
  // Version 1 says "no limit" with a number near 2^63.
  if (most > kUnlimited / 4) return kUnlimited;
  Bytes used = number_in(group / (is_v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used = excess(used, number_in(stat, is_v2 ? cache : "total_" + cache).value_or(0));
  }
  return excess(most, used);
}

bool names_memory(const std::string& list) {
  return ("," + list + ",").find(",memory,") != std::string::npos;
}

/// The process's group in one version's hierarchy. A line is NUMBER:CONTROLLERS:PATH.
std::optional<fs::path> own_group(const fs::path& root, bool is_v2) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(file, number, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (is_v2 ? controllers.empty() : names_memory(controllers)) return path;
  }
  return {};
}

/// The process's groups, and all above them. A mount may show only a part of the
/// hierarchy: its line has that part, then where it is mounted, and last its type, source and
/// options.
std::vector<Group> groups_of_process(const fs::path& root) {
  std::vector<Group> groups;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" - cgroup") == line.npos) continue;
    std::istringstream words(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !names_memory(fields.back()))) continue;
    fs::path group = root / fs::path(fields[4]).relative_path();
    groups.push_back({group, is_v2});
    for (const fs::path& name :
         own_group(root, is_v2).value_or(fields[3]).lexically_relative(fields[3])) {
      if (name == "..") break;
      if (name != ".") groups.push_back({group /= name, is_v2});
    }
  }
  return groups;
}

Bytes room_in(const fs::path& root, const std::vector<Group>& groups) {
  const std::optional<Bytes> kib = number_in(root / "proc/meminfo", "MemAvailable:");
  Bytes room = kib ? *kib * kKiB : host_memory().free;
  for (const Group& it : groups) room = std::min(room, room_in(it));
  return room;
}

}  // namespace

Bytes available_host_memory(const fs::path& root) {
  return room_in(root, groups_of_process(root));
}

// A scheduler puts a process in its groups before it starts.
Bytes available_host_memory() {
  static const auto* const groups = new auto(groups_of_process("/"));
  return room_in("/", *groups);
}

}  // namespace tally
