#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "base/attempt.h"
#include "base/text.h"

namespace tally::cuda {
namespace {

void* require_library() {
  std::string why_not;
  void* const library = open_library(why_not);
  if (library == nullptr) throw Error(Errc::kNoDevice, "no CUDA driver: ", why_not);
  return library;
}

[[noreturn]] void refuse_after_reset(int device) {
  throw Error(Errc::kDriver, "cuda:", device,
              " has been reset, which destroyed its cached memory. To go on "
              "after cudaDeviceReset, use an allocator of your own, and destroy it first");
}

bool ends_cuda(CUresult result) {
  // Not every supported cuda.h names these: an error contained by the GPU's interconnect, a leak of
  // tensor memory, a client ended by MPS, and an error of an external device.
  constexpr std::array kNewer{226, 721, 810, 911};
  if (std::ranges::count(kNewer, static_cast<int>(result)) > 0) return true;
  switch (result) {
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
      return true;
    default:
      return false;
  }
}

}  // namespace

void* open_library(std::string& why_not) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) why_not = dlerror();
  return library;
}

Driver::Driver() : Library(DeviceType::kCuda, require_library()) {
  int count = 0;
  try {
    if (!call_unless(CUDA_ERROR_NOT_INITIALIZED, &Api::init, 0U)) {
      throw Error(Errc::kForked,
                  "cuInit failed with CUDA_ERROR_NOT_INITIALIZED, as it does after a fork from a "
                  "process that had started CUDA");
    }
    lifespan_.begin();
    call(&Api::device_count, &count);
  } catch (const Error& error) {
    throw Error(error.code() == Errc::kForked ? Errc::kForked : Errc::kNoDevice, error.what());
  }
  contexts_ = std::vector<std::atomic<CUcontext>>(static_cast<std::size_t>(count));
  green_ = std::vector<std::atomic<bool>>(contexts_.size());
  context_ids_ = std::vector<std::atomic<unsigned long long>>(contexts_.size());
  was_reset_ = std::vector<std::atomic<bool>>(contexts_.size());
}

Driver::~Driver() {
  for (int device = 0; device < device_count(); ++device) {
    if (has_context(device)) attempt([&] { call(&Api::release_context, handle(device)); });
  }
}

CUdevice Driver::handle(int device) {
  CUdevice result = 0;
  call(&Api::device, &result, device);
  return result;
}

CUcontext Driver::retain_context(int device) {
  const auto index = static_cast<std::size_t>(device);
  if (was_reset_.at(index).load(std::memory_order_relaxed)) refuse_after_reset(device);
  CUcontext result = nullptr;
  call(&Api::retain_context, &result, handle(device));
  attempt([&] {
    unsigned long long id = 0;
    call(&Api::context_id, result, &id);
    context_ids_[index] = id;
  });
  if (contexts_[index].exchange(result) != nullptr) call(&Api::release_context, handle(device));
  return result;
}

bool Driver::is_in_use(int device) {
  unsigned flags = 0;
  int active = 0;
  call(&Api::context_state, handle(device), &flags, &active);
  return active != 0;
}

void Driver::check_context(int device) {
  const auto index = static_cast<std::size_t>(device);
  const unsigned long long known = context_ids_.at(index);
  if (known == 0) return;
  unsigned long long id = 0;
  if (is_in_use(device)) call(&Api::context_id, context(device), &id);
  if (id == known) return;
  was_reset_[index] = true;
  refuse_after_reset(device);
}

bool Driver::has_context(int device) const {
  return contexts_.at(static_cast<std::size_t>(device)) != nullptr;
}

int Driver::device_of(CUcontext context) {
  const InContext scope(*this, context);
  CUdevice owner = 0;
  call(&Api::context_device, &owner);
  return ordinal_of(owner);
}

int Driver::ordinal_of(CUdevice device) {
  for (int ordinal = 0; ordinal < device_count(); ++ordinal) {
    if (handle(ordinal) == device) return ordinal;
  }
  throw Error(Errc::kNoDevice, "a CUDA context belongs to no visible device");
}

bool Driver::is_green(CUstream stream) {
  CUgreenCtx_st* green = nullptr;
  if (has(&Api::stream_green_context)) call(&Api::stream_green_context, stream, &green);
  return green != nullptr;
}

bool Driver::in_green_context(int device) {
  CUcontext current = nullptr;
  call(&Api::current_context, &current);
  if (current == nullptr || std::count(contexts_.begin(), contexts_.end(), current) > 0)
    return false;
  CUdevice owner = 0;
  const bool alive = call_unless(CUDA_ERROR_CONTEXT_IS_DESTROYED, &Api::context_device, &owner);
  if (!alive || owner != handle(device) || current == context(device) || !is_green(nullptr)) {
    return false;
  }
  note_green_context(device);
  return true;
}

void Driver::fail_as_missing(const char* name) {
  throw Error(Errc::kDriver, "the CUDA driver has no ", name,
              "; one for CUDA 12 or later is needed");
}

void Driver::fail(const char* name, CUresult result) {
  if (ends_cuda(result)) lifespan_.end(result);
  const char* text = nullptr;
  if (result == CUDA_ERROR_DEINITIALIZED) {
    text = "CUDA_ERROR_DEINITIALIZED";
  } else if (api_.error_name.call != nullptr) {
    api_.error_name.call(result, &text);
  }
  const std::string message = concat(name, " failed with ", text != nullptr ? text : "error", " (",
                                     static_cast<int>(result), ")");
  if (name == api_.is_capturing.name &&
      (result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_CONTEXT_IS_DESTROYED)) {
    throw DestroyedStream(message);
  }
  // WSL2 answers so when it cannot make a page resident, even with some memory shown as free.
  if (name == api_.set_access.name && result == CUDA_ERROR_NOT_READY) throw PagesRefused(message);
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? Errc::kOutOfMemory : Errc::kDriver, message);
}

void Driver::InContext::push(CUcontext context, std::optional<int> may_be_green) {
  if (may_be_green) driver_.in_green_context(*may_be_green);
  driver_.call(&Api::push_context, context);
  pushed_ = true;
}

Driver::Relaxed::Relaxed(Driver& driver, int device) : driver_(driver), context_(driver, device) {
  driver.call(&Api::exchange_capture_mode, &mode_);
}

Driver::Relaxed::~Relaxed() {
  driver_.api_.exchange_capture_mode.call(&mode_);
}

}  // namespace tally::cuda
