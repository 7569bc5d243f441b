#include "allocator/mode.h"

#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "accounting/text.h"
#include "allocator/torch_conf.h"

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

struct alignas(2) GpuGuess {
  DeviceType type = DeviceType::kCpu;
  bool certain = false;  ///< PyTorch can use no other kind of GPU than it was built for.
};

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

// The first answer stands, as opening either back end loads a library.
GpuGuess guess_gpu() {
  static std::atomic<GpuGuess> known = GpuGuess{};
  if (GpuGuess none; known.load().type == none.type) {
    known.compare_exchange_strong(none, guess_from_libraries());
  }
  return known;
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

DeviceType choose_gpu_type(const std::function<void(DeviceType)>& open) {
  const auto [likely, certain] = guess_gpu();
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

ModeChoice choose_mode(Backend& backend, Device device, Mode wanted, const Route& route,
                       const std::optional<Paging>& known) {
  if (device == kPinnedHost) return {.reason = "pinned memory has no pages"};
  if (wanted == Mode::kSegments) return {.reason = "set by mode=segments"};
  if (wanted == Mode::kAuto && device.is_gpu()) {
    // Not even the trial of pages is risked unasked.
    if (device.type == DeviceType::kHip) {
      return {.reason = "the default on HIP, whose virtual memory is in beta"};
    }
    if (!route.exporter.empty()) {
      return {.reason = concat("buffers may be exported or registered by ", route.exporter)};
    }
    if (!route.reports_peer_access && backend.device_count() > 1) {
      return {.reason =
                  "several GPUs are visible and this route does not report peer access; set "
                  "mode=pages if the job uses one GPU or calls tally_enable_peer"};
    }
  }
  const Paging paging = known ? *known : backend.open(device.index);
  if (paging.granularity == 0 || (wanted == Mode::kAuto && !paging.advised)) {
    return {.reason = paging.note};
  }
  if (device.is_gpu() && route.object_to_pages != nullptr) {
    if (std::string reason = route.object_to_pages(); !reason.empty()) return {.reason = reason};
  }
  return {paging, concat(wanted == Mode::kPages ? "set by mode=pages" : "virtual memory works",
                         paging.note.empty() ? "" : "; ", paging.note)};
}

}  // namespace tally
