#include "adapters/host/host_program.h"

#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>

#include "adapters/host/torch_conf.h"
#include "base/text.h"

namespace tally {
namespace {

/// In lower case, and without spaces.
std::string environment(const char* name) {
  const char* const value = std::getenv(name);
  std::string text = lower(value != nullptr ? value : "");
  std::erase(text, ' ');
  return text;
}

/// The serving engine that a path or a module name belongs to.
std::string engine_in(std::string_view name) {
  const std::string path = concat("/", lower(name), "/");
  const auto has = [&](std::string_view word) {
    return path.find(concat("/", word, "/")) != path.npos ||
           path.starts_with(concat("/", word, ".")) || path.starts_with(concat("/", word, "::"));
  };
  if (has("vllm")) return "vLLM";
  return has("sglang") || has("sgl_kernel") ? "SGLang" : "";
}

GpuGuess guess_from_libraries() {
  const std::vector<std::string> paths = loaded_libraries();
  const auto loaded = [&](std::string_view name) {
    return std::ranges::any_of(paths, [&](std::string_view path) {
      return path.substr(path.rfind('/') + 1).starts_with(name);
    });
  };
  if (loaded("libc10_hip")) return {DeviceType::kHip, true};
  if (loaded("libc10_cuda")) return {DeviceType::kCuda, true};
  const bool hip = loaded("libamdhip64") && !loaded("libcuda.so") && !loaded("libcudart");
  return {hip ? DeviceType::kHip : DeviceType::kCuda};
}

std::string find_engine() {
  std::string engine;
  std::ifstream command("/proc/self/cmdline");
  std::string word;
  for (int i = 0; i < 3 && engine.empty() && std::getline(command, word, '\0'); ++i) {
    engine = engine_of_argument(word);
  }
  for (const std::string& path : loaded_libraries()) {
    if (engine.empty()) engine = engine_of_library(path);
  }
  return engine;
}

}  // namespace

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

std::string engine_of_argument(std::string_view argument) {
  return engine_in(argument.substr(argument.rfind('/') + 1));
}

// Only a file directly in the engine's package counts: a folder further up may be no more than the
// name of a virtual environment.
std::string engine_of_library(std::string_view path) {
  const std::size_t packages = path.rfind("-packages/");
  return packages == path.npos ? "" : engine_in(path.substr(packages));
}

std::string find_exporter(std::optional<bool> expandable) {
  if (!expandable) expandable = expandable_segments(torch_conf_of_environment());
  if (expandable) return *expandable ? "" : "a program run with expandable_segments:False";
  for (const char* name : {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
                           "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
    const std::string value = environment(name);
    if (value == "1" || value.starts_with('t') || value.starts_with('y')) {
      return concat("NCCL, under ", name);
    }
  }
  return find_engine();
}

// The first answer stands, because opening either back end loads a library.
GpuGuess guess_gpu() {
  constexpr GpuGuess kUndecided{DeviceType::kCpu};
  static std::atomic<GpuGuess> known = kUndecided;
  if (GpuGuess expected = kUndecided; known.load().type == kUndecided.type) {
    known.compare_exchange_strong(expected, guess_from_libraries());
  }
  return known;
}

}  // namespace tally
