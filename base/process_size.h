// What this process holds of the host, and the limits on that other than memory itself.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "base/bytes.h"

namespace tally {

/// Zeros where /proc cannot be read.
struct ProcessSize {
  Bytes addresses = 0;
  Bytes resident = 0;
};

inline ProcessSize process_size() {
  Bytes addresses = 0;
  Bytes resident = 0;
  std::ifstream("/proc/self/statm") >> addresses >> resident;
  const auto page = static_cast<Bytes>(sysconf(_SC_PAGESIZE));
  return {addresses * page, resident * page};
}

inline Bytes address_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 ? limit.rlim_cur : kUnlimited;
}

inline std::uint64_t process_mappings() {
  std::ifstream maps("/proc/self/maps");
  return static_cast<std::uint64_t>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
}

inline std::uint64_t mapping_limit() {
  std::uint64_t limit = kUnlimited;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  return limit;
}

}  // namespace tally
