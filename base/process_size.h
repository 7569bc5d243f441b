// What this process holds of the host, and the limits on that other than memory itself.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "base/bytes.h"
#include "base/descriptor.h"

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

// These take nothing from the heap, which cannot grow once the mappings have run out.

inline std::uint64_t process_mappings() {
  const Descriptor maps(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
  std::array<char, 4096> text{};
  std::int64_t lines = 0;
  for (ssize_t size = 0; (size = read(maps.number(), text.data(), text.size())) > 0;) {
    lines += std::count(text.begin(), text.begin() + size, '\n');
  }
  return static_cast<std::uint64_t>(lines);
}

inline std::uint64_t mapping_limit() {
  const Descriptor file(open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC));
  std::array<char, 32> text{};
  const bool known = read(file.number(), text.data(), text.size() - 1) > 0;
  return known ? std::strtoull(text.data(), nullptr, 10) : kUnlimited;
}

inline bool out_of_mappings() {
  return process_mappings() + 8 >= mapping_limit();
}

}  // namespace tally
