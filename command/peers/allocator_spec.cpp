#include "command/peers/allocator_spec.h"

#include <algorithm>
#include <array>

#include "backends/cuda/cuda_backend.h"
#include "base/attempt.h"
#include "base/text.h"
#include "command/peers/peers.h"
#include "command/replay/isolate.h"

namespace tally {
namespace {

enum Kind : std::uint8_t {
  kOurs,
  kOurSegments,
  kNative,
  kExpandable,
  kCub,
  kAsync,
  kPlugin,
  kUnknown
};
constexpr std::array<std::string_view, kUnknown> kNames{
    "tallyalloc", "tallyalloc-segments", "torch-native", "torch-expandable",
    "cub",        "cuda-malloc-async",   "plugin"};

Kind kind_of(std::string_view name) {
  return static_cast<Kind>(std::ranges::find(kNames, lower(name.substr(0, name.find(':')))) -
                           kNames.begin());
}

/// Asked in another process, because one that has started CUDA cannot fork to run a plugin.
bool has_gpu() {
  static const bool found = attempt([] {
    isolate([] {
      if (make_cuda_backend()->device_count() == 0) throw Error(Errc::kNoDevice, "no GPU");
      return ReplayResult{};
    });
  });
  return found;
}

AllocatorFactory cub_if_built([[maybe_unused]] PeerSettings& settings) {
#ifdef TALLY_HAVE_CUB
  return cub_allocator(settings);
#else
  throw Error(Errc::kNoDevice, "cub is missing: this build was made without CUB's headers");
#endif
}

AllocatorFactory async_if_built([[maybe_unused]] PeerSettings& settings,
                                [[maybe_unused]] const SpecDefaults& defaults) {
#ifdef TALLY_HAVE_CUDA
  if (defaults.backend != "sim" && has_gpu()) return malloc_async(settings);
  throw Error(Errc::kNoDevice, "cuda-malloc-async is missing: it needs a GPU, and ",
              defaults.backend == "sim" ? "the back end is sim" : "none was found");
#else
  throw Error(Errc::kNoDevice, "cuda-malloc-async is missing: this build has no CUDA back end");
#endif
}

/// Takes what is before the first colon off `text`.
std::string_view take_part(std::string_view& text) {
  const std::string_view part = text.substr(0, text.find(':'));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

AllocatorSpec make_spec(const std::string& name, const SpecDefaults& defaults) {
  std::string_view rest = name;
  const std::string_view base = take_part(rest);
  const Kind kind = kind_of(base);
  if (kind == kUnknown) {
    std::string known;
    for (const std::string_view it : kNames) known += concat(known.empty() ? "" : ", ", it);
    throw Error(Errc::kInvalidArgument, "unknown allocator ", quote(base), "; there are ", known,
                ":lib.so");
  }
  AllocatorSpec spec{.name = name, .backend = defaults.backend.empty() ? "sim" : defaults.backend};
  if (kind == kOurs || kind == kOurSegments) {
    const Settings settings =
        defaults.settings.with(kind == kOurs ? "" : "mode=segments").with(rest);
    if (!settings.trace.empty()) {
      throw Error(Errc::kBadSetting, "trace= cannot be set in a comparison; use replay or convert");
    }
    spec.factory = tallyalloc_factory(settings);
    return spec;
  }
  const std::string path(kind == kPlugin ? take_part(rest) : "");
  PeerSettings settings(base, rest);
  if (kind == kAsync) {
    spec.factory = async_if_built(settings, defaults);
    spec.backend = "cuda";
  } else if (kind == kPlugin) {
    spec.factory = plugin(path, settings);
    spec.plugin = true;
    if (defaults.backend.empty() && has_gpu()) spec.backend = "cuda";
  } else {
    spec.factory =
        kind == kCub ? cub_if_built(settings) : torch_model(settings, kind == kExpandable);
    spec.model = kind != kCub;
    spec.monotonic = kind == kCub;
  }
  if (kind != kAsync && (kind != kPlugin || spec.backend == "sim")) {
    spec.limit = settings.take_size("limit").value_or(kUnlimited);
  }
  settings.finish();
  return spec;
}

}  // namespace

std::vector<AllocatorSpec> parse_specs(std::span<const std::string> lists,
                                       const SpecDefaults& defaults) {
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    bool open = false;  // the last name has settings, which the next part may go on with
    for (const std::string_view part : split_list(list)) {
      if (open && kind_of(part) == kUnknown && part.find_first_of("=:") != part.npos) {
        names.back() += concat(",", part);
      } else {
        names.emplace_back(part);
        open = part.find(':') != part.npos;
      }
    }
  }
  if (names.empty()) throw Error(Errc::kInvalidArgument, "--allocators names no allocator");
  std::vector<AllocatorSpec> specs;
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) {
      throw Error(Errc::kInvalidArgument, "the allocator ", quote(name), " is named twice");
    }
    specs.push_back(make_spec(name, defaults));
  }
  return specs;
}

std::vector<AllocatorSpec> default_specs(const SpecDefaults& defaults,
                                         std::vector<std::string>& absent) {
  std::vector<AllocatorSpec> specs;
  for (const std::string_view name : std::span(kNames).first(kPlugin)) {
    try {
      specs.push_back(make_spec(std::string(name), defaults));
      specs.back().optional = name == kNames[kAsync];
    } catch (const Error& error) {
      if (error.code() != Errc::kNoDevice) throw;
      absent.push_back(concat(error.what(), "."));
    }
  }
  return specs;
}

}  // namespace tally
