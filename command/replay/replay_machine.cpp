#include "command/replay/replay_machine.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/hip/hip_backend.h"
#include "base/text.h"

namespace tally {

ReplayMachine::ReplayMachine(const std::string& backend, int devices, Bytes memory,
                             const Timing& timing, bool mapped, bool with_many_streams)
    : destroys_streams(with_many_streams), devices_(devices) {
  const bool cpu = backend == "cpu";
  if (backend == "sim") {
    backend_ = sim_ = std::make_shared<SimBackend>(SimOptions{
        .devices = devices, .memory = memory, .work_time = timing.lag, .prices = timing.prices});
  } else if (cpu || backend == "cuda" || backend == "hip") {
    const bool hip = backend == "hip";
    backend_ = real_ = std::make_shared<MeteredBackend>(cpu   ? make_cpu_backend()
                                                        : hip ? make_hip_backend()
                                                              : make_cuda_backend());
    executor_ = cpu ? make_cpu_executor() : hip ? make_hip_executor() : make_cuda_executor();
    if (const int count = backend_->device_count(); !cpu && count < devices) {
      throw Error(Errc::kNoDevice, "the trace has ", devices, " devices, and this machine shows ",
                  count);
    }
  } else {
    throw Error(Errc::kNoDevice, "this build has no ", quote(backend),
                " back end; it has sim, cpu, cuda and hip");
  }
  if (mapped) backend_ = mapping_ = std::make_shared<MappingBackend>(backend_);
}

}  // namespace tally
