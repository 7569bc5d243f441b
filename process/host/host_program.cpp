#include "process/host/host_program.h"

#include <link.h>

#include <absl/functional/function_ref.h>
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>

#include "base/mutex.h"
#include "base/text.h"
#include "process/host/torch_conf.h"
#include "process/host/transports.h"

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

/// For as long as `visit` says true. Our mutex keeps a fork from leaving the loader's own locked.
void visit_libraries(absl::FunctionRef<bool(const dl_phdr_info&)> visit) {
  static auto* const mutex = new Mutex;
  const MutexLock lock(*mutex);
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* given) {
        return (*static_cast<decltype(visit)*>(given))(*library) ? 0 : 1;
      },
      &visit);
}

GpuGuess guess_from_libraries() {
  if (is_loaded("libc10_hip")) return {DeviceType::kHip, true};
  if (is_loaded("libc10_cuda")) return {DeviceType::kCuda, true};
  const bool hip = is_loaded("libamdhip64") && !is_loaded("libcuda.so") && !is_loaded("libcudart");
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
  visit_libraries([&](const dl_phdr_info& it) {
    paths.emplace_back(it.dlpi_name);
    return true;
  });
  return paths;
}

bool is_loaded(std::string_view prefix) {
  bool found = false;
  visit_libraries([&](const dl_phdr_info& it) {
    return !(found = file_name_of(it.dlpi_name).starts_with(prefix));
  });
  return found;
}

std::uint64_t library_loads() {
  std::uint64_t loads = 0;
  visit_libraries([&](const dl_phdr_info& it) {
    loads = it.dlpi_adds;
    return false;
  });
  return loads;
}

std::string engine_of_argument(std::string_view argument) {
  return engine_in(file_name_of(argument));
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
  const std::string engine = find_engine();
  return engine.empty() ? find_transport() : engine;
}

DeviceType choose_gpu_type(GpuGuess guess, const std::function<void(DeviceType)>& open) {
  const auto [likely, certain] = guess;
  const DeviceType other = likely == DeviceType::kCuda ? DeviceType::kHip : DeviceType::kCuda;
  std::string reasons;
  for (const DeviceType type : {likely, other}) {
    try {
      open(type);
      return type;
    } catch (const Error& error) {
      if (error.code() != Errc::kNoDevice || certain) throw;
      reasons += concat(reasons.empty() ? "" : "; ", error.what());
    }
  }
  throw Error(Errc::kNoDevice, reasons);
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
