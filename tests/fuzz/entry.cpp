// libFuzzer's entry points. One program holds all targets, and --target=NAME picks one.
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "tests/fuzz/targets.h"

namespace tally::fuzz {
namespace {

using Target = void (*)(std::string_view);

constexpr std::array<std::pair<std::string_view, Target>, 6> kTargets{{
    {"trace", any_trace},
    {"minimalloc", minimalloc_problem},
    {"rmm_log", rmm_log_file},
    {"snapshot", snapshot_pickle},
    {"chrome", chrome_json},
    {"settings", settings_text},
}};

Target chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (const char* argument : std::span(*arguments, static_cast<std::size_t>(*count))) {
    for (const auto& [name, target] : kTargets) {
      if (argument == concat("--target=", name)) chosen = target;
    }
  }
  if (chosen != nullptr) return 0;
  std::string names;
  for (const auto& [name, target] : kTargets) names += concat(" ", name);
  std::fprintf(stderr, "give --target=NAME, with one of:%s\n", names.c_str());
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace tally::fuzz
