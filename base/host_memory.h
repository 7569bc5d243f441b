// How much memory the host has, swap included.
#pragma once

#include <sys/sysinfo.h>

#include <filesystem>

#include "base/bytes.h"

namespace tally {

struct HostMemory {
  Bytes total = 0;
  Bytes free = 0;  ///< Not counting the page cache.
};

inline HostMemory host_memory() {
  struct sysinfo info{};
  sysinfo(&info);
  return {Bytes{info.totalram + info.totalswap} * info.mem_unit,
          Bytes{info.freeram + info.bufferram + info.freeswap} * info.mem_unit};
}

/// What the process could take without swapping, and without passing the limit of its control
/// group or of one above that. The kernel would grant more, and then kill the process.
Bytes available_host_memory();
/// The same, from a copy of the kernel's files.
Bytes available_host_memory(const std::filesystem::path& root);

}  // namespace tally
