// What this process holds of the host.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "accounting/bytes.h"

namespace tally::test {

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

inline std::uint64_t process_mappings() {
  std::ifstream maps("/proc/self/maps");
  return static_cast<std::uint64_t>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
}

}  // namespace tally::test
