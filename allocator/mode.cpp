#include "allocator/mode.h"

#include <link.h>

#include <cstdlib>
#include <fstream>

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

std::string find_engine() {
  std::string engine;
  std::ifstream command("/proc/self/cmdline");
  std::string word;
  for (int i = 0; i < 3 && engine.empty() && std::getline(command, word, '\0'); ++i) {
    engine = engine_of_argument(word);
  }
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        auto& name = *static_cast<std::string*>(found);
        if (name.empty()) name = engine_of_library(library->dlpi_name);
        return 0;
      },
      &engine);
  return engine;
}

}  // namespace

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

ModeChoice choose_mode(Backend& backend, Device device, Mode wanted, const Route& route) {
  if (device == kPinnedHost) return {.reason = "pinned memory has no pages"};
  if (wanted == Mode::kSegments) return {.reason = "set by mode=segments"};
  if (wanted == Mode::kAuto && device.is_gpu()) {
    if (!route.exporter.empty()) {
      return {.reason = concat("buffers may be exported or registered by ", route.exporter)};
    }
    if (!route.reports_peer_access && backend.device_count() > 1) {
      return {.reason =
                  "several GPUs are visible and this route does not report peer access; set "
                  "mode=pages if the job uses one GPU or calls tally_enable_peer"};
    }
  }
  const Paging paging = backend.open(device.index);
  if (paging.granularity == 0 || (wanted == Mode::kAuto && !paging.advised)) {
    return {.reason = paging.note};
  }
  return {paging, concat(wanted == Mode::kPages ? "set by mode=pages" : "virtual memory works",
                         paging.note.empty() ? "" : "; ", paging.note)};
}

}  // namespace tally
