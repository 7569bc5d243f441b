// Modules from PTX text. The one kernel that can be launched is that of `tallyalloc doctor`, whose
// effect is written out here; tests/command/test_doctor.py holds the PTX itself to the same.
// STAND_IN_MODULES names a folder that gets a copy of each module.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <span>

#include "tests/stand_in/work.h"

using namespace stand_in::detail;

namespace {

bool waits_for_its_predecessor(const Module& module) {
  return module.text.find("\n  griddepcontrol.wait;") != std::string::npos;
}

template <class Value>
Value argument(void** arguments, int index) {
  return *static_cast<const Value*>((&deref(arguments))[index]);
}

Effect count_from(std::uint32_t seed) {
  return [seed](const Buffers& buffers) {
    state().memory.write(
        buffers[0], [seed](std::uint64_t at, std::uint8_t* data, std::size_t size) {
          for (std::size_t done = 0; done < size; done += sizeof seed) {
            const auto word = static_cast<std::uint32_t>(seed + ((at + done) >> 20));
            std::memcpy(data + done, &word, sizeof word);
          }
        });
  };
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return enter(__func__, Needs::kGpu, [&] {
    const Module loaded{current_device(), &deref(static_cast<const char*>(image))};
    forbid_by_capture_mode();
    const bool for_hopper = loaded.text.find("\n.target sm_90") != std::string::npos;
    refuse_if(for_hopper && state().config.compute_major < 9, CUDA_ERROR_INVALID_PTX);
    deref(module) = fresh_handle<CUmodule>();
    state().modules[*module] = loaded;
    if (const char* const folder = std::getenv("STAND_IN_MODULES")) {
      const std::size_t hash = std::hash<std::string>()(loaded.text);
      std::ofstream(std::string(folder) + "/" + std::to_string(hash) + ".ptx") << loaded.text;
    }
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return enter(__func__, Needs::kGpu, [&] {
    const std::string entry = std::string(".entry ") + &deref(name) + "(";
    refuse_if(live(state().modules, hmod).text.find(entry) == std::string::npos,
              CUDA_ERROR_NOT_FOUND);
    refuse_if(std::string_view(name) != "tally_write", CUDA_ERROR_NOT_SUPPORTED);
    deref(hfunc) = reinterpret_cast<CUfunction>(hmod);
  });
}

// The arguments are: to, from or 0, a count of words, a seed, and a delay that is ignored.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** kernelParams, void**) {
  return enter(__func__, Needs::kGpu, [&] {
    const Module& module = live(state().modules, reinterpret_cast<CUmodule>(f));
    Stream& stream = use_stream(deref(config).hStream);
    const int device = current_device();
    require(module.device == device && stream.device == device, "context",
            "the kernel or the stream is not of the current context", CUDA_ERROR_INVALID_HANDLE);
    bool overlaps = false;
    for (const CUlaunchAttribute& it : std::span(config->attrs, config->numAttrs)) {
      refuse_if(it.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                CUDA_ERROR_NOT_SUPPORTED);
      overlaps = it.value.programmaticStreamSerializationAllowed != 0;
    }
    require(!overlaps || waits_for_its_predecessor(module), "race",
            "the kernel may overlap the one before it, and does not wait for it");
    const auto from = argument<CUdeviceptr>(kernelParams, 1);
    const std::uint64_t size = std::uint64_t{4} * argument<std::uint32_t>(kernelParams, 2);
    const Claim to{device, argument<CUdeviceptr>(kernelParams, 0), size, true};
    const Launch kind = overlaps ? Launch::kOverlapping : Launch::kKernel;
    if (from == 0) {
      launch(stream, {to}, count_from(argument<std::uint32_t>(kernelParams, 3)), kind);
    } else {
      launch(stream, {{device, from, size, false}, to}, copy_first_to_second, kind);
    }
  });
}
