// Finds out what kind of program the library has been loaded into, from the environment, the
// command line and the loaded libraries.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "allocator/mode.h"

namespace tally {

/// The paths of the shared libraries in this process.
std::vector<std::string> loaded_libraries();
/// Whether the name of one begins so.
bool is_loaded(std::string_view prefix);
/// How many have ever been loaded. This is quick.
std::uint64_t library_loads();
inline std::string_view file_name_of(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

/// For HostProgram::exporter. If PyTorch's expandable_segments is set, that decides: `expandable`
/// is its value if the program has set it, and otherwise the environment's is used.
std::string find_exporter(std::optional<bool> expandable = {});

/// The serving engine that a word of the command line or a library's path belongs to, or nothing.
std::string engine_of_argument(std::string_view argument);
std::string engine_of_library(std::string_view path);

/// The kind of GPU that the program is likely to use.
struct alignas(2) GpuGuess {
  DeviceType type = DeviceType::kCuda;
  bool certain = false;  ///< It can use no other, as PyTorch uses only the kind it was built for.
};
/// The first type for which `open` does not throw Errc::kNoDevice, starting with the likely one.
DeviceType choose_gpu_type(GpuGuess guess, const std::function<void(DeviceType)>& open);
/// Goes by the libraries that were loaded at the process's first call.
GpuGuess guess_gpu();

}  // namespace tally
