// A stand-in libnvidia-ml.so.1 that lists the processes on the stand-in's devices. It is compiled
// against NVIDIA's header. With STAND_IN_CONTAINER=1 the process ids are those of a host outside.
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "tests/stand_in/control.h"

namespace {

std::atomic<bool> started = false;

unsigned pid_offset() {
  return std::getenv("STAND_IN_CONTAINER") != nullptr ? 5'000'000 : 0;
}

nvmlReturn_t list(const std::map<int, std::uint64_t>& held, unsigned* count,
                  nvmlProcessInfo_t* infos) {
  if (!started) return NVML_ERROR_UNINITIALIZED;
  if (count == nullptr || (*count > 0 && infos == nullptr)) return NVML_ERROR_INVALID_ARGUMENT;
  const bool fits = held.size() <= *count;
  *count = static_cast<unsigned>(held.size());
  if (!fits) return NVML_ERROR_INSUFFICIENT_SIZE;
  for (const auto& [pid, bytes] : held)
    *infos++ = {static_cast<unsigned>(pid) + pid_offset(), bytes, ~0U, ~0U};
  return NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  started = true;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  if (!started) return NVML_ERROR_UNINITIALIZED;
  if (uuid == nullptr || device == nullptr) return NVML_ERROR_INVALID_ARGUMENT;
  for (int ordinal = 0; ordinal < 16; ++ordinal) {
    std::string text = "GPU";
    int at = 0;
    for (const char byte : stand_in::uuid_of(ordinal).bytes) {
      std::array<char, 4> digits{};
      const bool dash = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
      std::snprintf(digits.data(), digits.size(), dash ? "-%02x" : "%02x",
                    static_cast<unsigned char>(byte));
      text += digits.data();
      ++at;
    }
    if (text != uuid) continue;
    *device = reinterpret_cast<nvmlDevice_t>(static_cast<std::uintptr_t>(ordinal) + 1);
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* infoCount,
                                                     nvmlProcessInfo_t* infos) {
  return list(
      stand_in::held_by_process(static_cast<int>(reinterpret_cast<std::uintptr_t>(device)) - 1),
      infoCount, infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t /*device*/, unsigned* infoCount,
                                                      nvmlProcessInfo_t* infos) {
  return list({}, infoCount, infos);
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char* name, unsigned length) {
  if (!started) return NVML_ERROR_UNINITIALIZED;
  if (name == nullptr || length == 0) return NVML_ERROR_INVALID_ARGUMENT;
  std::ifstream file("/proc/" + std::to_string(pid) + "/cmdline");
  std::string program;
  if (!std::getline(file, program, '\0')) return NVML_ERROR_NOT_FOUND;
  std::snprintf(name, length, "%s", program.c_str());
  return NVML_SUCCESS;
}
