#include <cstdlib>

#include "tests/stand_in/hip/layer.h"

namespace stand_in::hip {
namespace {

constexpr std::uint64_t kGranularity = 4096;

std::uint64_t granularity() {
  return std::max(kGranularity, detail::host_page());
}

}  // namespace

Layer& layer() {
  static Layer* const instance = [] {
    auto* const made = new Layer;
    if (const char* text = std::getenv("STAND_IN_HIP_VERSION"))
      made->config.version = std::stoi(text);
    detail::state().config.granularity = granularity();
    return made;
  }();
  return *instance;
}

ThreadState& my_thread() {
  return layer().threads[&detail::this_thread()];
}

stand_in_hip::Config config() {
  const auto held = detail::lock(__func__);
  return layer().config;
}

// Before 7.0 every call overwrites the last error. Since then only a failure does.
hipError_t report(CUresult result) {
  const auto held = detail::lock(__func__);
  const auto error = static_cast<hipError_t>(result);
  if (layer().config.version < 700 || (error != hipSuccess && error != hipErrorNotReady)) {
    my_thread().last_error = error;
  }
  return error;
}

CUresult bind_device() {
  int device = 0;
  locked(__func__, [&] { device = my_thread().device; })();
  CUcontext context = nullptr;
  const CUresult result = runtime_support::primary_context(device, context);
  return result != CUDA_SUCCESS ? result : cuCtxSetCurrent(context);
}

}  // namespace stand_in::hip

namespace stand_in_hip {

using stand_in::hip::bind_device;
using stand_in::hip::driver;

void reset(const Config& config) {
  stand_in::reset({.devices = config.devices,
                   .memory = config.memory,
                   .granularity = stand_in::hip::granularity(),
                   .virtual_memory = config.virtual_memory,
                   .peers = config.peers,
                   .kernels_overlap = false});
  const auto held = stand_in::detail::lock(__func__);
  stand_in::hip::layer() = {.config = config};
}

void launch_fill(hipStream_t stream, std::uint64_t address, std::size_t bytes, std::uint8_t value) {
  bind_device();
  stand_in::launch_fill(driver(stream), address, bytes, value);
}

void launch_check(hipStream_t stream, std::uint64_t address, std::size_t bytes,
                  std::uint8_t value) {
  bind_device();
  stand_in::launch_check(driver(stream), address, bytes, value);
}

void launch_touch(hipStream_t stream, std::uint64_t address, std::size_t bytes) {
  bind_device();
  stand_in::launch_touch(driver(stream), address, bytes);
}

void finish(hipStream_t stream) {
  bind_device();
  stand_in::finish(driver(stream));
}

void finish_all() {
  stand_in::finish_all();
}

bool has_finished(hipEvent_t event) {
  return stand_in::has_finished(driver(event));
}

void set_waits_block(bool block) {
  stand_in::set_waits_block(block);
}

int blocked_threads() {
  return stand_in::blocked_threads();
}

bool is_coherent(std::uint64_t base) {
  const auto held = stand_in::detail::lock(__func__);
  return !stand_in::hip::layer().incoherent.contains(base);
}

void fail_call(std::string_view name, int nth, hipError_t error) {
  stand_in::fail_call(name, nth, static_cast<CUresult>(error));
}

bool failure_armed() {
  return stand_in::failure_armed();
}
void poison(hipError_t error) {
  stand_in::poison(static_cast<CUresult>(error));
}
std::uint64_t calls(std::string_view name) {
  return stand_in::calls(name);
}
std::uint64_t held_bytes(int device) {
  return stand_in::held_bytes(device);
}
std::uint64_t pinned_bytes() {
  return stand_in::pinned_bytes();
}
bool ever_used(int device) {
  return stand_in::ever_had_context(device);
}
stand_in::Outstanding outstanding() {
  return stand_in::outstanding();
}
std::vector<std::string> take_violations() {
  return stand_in::take_violations();
}

}  // namespace stand_in_hip
