#include "backends/hip/runtime.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "base/descriptor.h"
#include "base/text.h"

namespace tally::hip {
namespace {

constexpr std::array kLibraries{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
constexpr int kFirstUnknown = release(8, 0);

void* require_library() {
  std::string why_not;
  void* const library = open_library(why_not);
  if (library == nullptr) throw Error(Errc::kNoDevice, "no HIP runtime: ", why_not);
  return library;
}

bool ends_hip(hipError_t result) {
  switch (result) {
    case hipErrorDeinitialized:
    case hipErrorECCNotCorrectable:
    case hipErrorIllegalAddress:
    case hipErrorLaunchTimeOut:
    case hipErrorAssert:
    case hipErrorLaunchFailure:
      return true;
    default:
      return false;
  }
}

}  // namespace

void* open_library(std::string& why_not) {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
  for (const char* name : kLibraries) {
    if (void* const library = dlopen(name, kFlags | RTLD_NOLOAD)) return library;
  }
  // Some of PyTorch's wheels bring a copy under this name.
  if (void* const library = dlopen("libamdhip64.so", kFlags | RTLD_NOLOAD)) return library;

  const char* const root = std::getenv("ROCM_PATH");
  const std::string rocm = concat(root != nullptr && *root != '\0' ? root : "/opt/rocm", "/lib/");
  for (const char* name : kLibraries) {
    for (const std::string& path : {std::string(name), rocm + name}) {
      if (void* const library = dlopen(path.c_str(), kFlags)) return library;
      // A library that is there and does not load says more than one that is not there.
      const std::string_view error = dlerror();
      const bool absent = error.starts_with(path + ": cannot open shared object file");
      if (!absent && why_not.empty()) why_not = error;
    }
  }
  if (why_not.empty()) {
    why_not = concat("libamdhip64.so.7, .6 or .5 is neither on the library path nor in ", rocm);
  }
  return nullptr;
}

std::string version_text(int version) {
  return concat(version / release(1, 0), ".", version % release(1, 0) / release(0, 1));
}

Runtime::Runtime() : Library(DeviceType::kHip, require_library()) {
  try {
    const bool found = call_unless(hipErrorNoDevice, &Api::device_count, &device_count_);
    if (!found || device_count_ == 0) throw Error(Errc::kNoDevice, "HIP finds no device");
    lifespan_.begin();
    call(&Api::version, &version_);
  } catch (const Error& error) {
    throw Error(error.code() == Errc::kForked ? Errc::kForked : Errc::kNoDevice, error.what());
  }
  if (version_ < kOldest || version_ >= kFirstUnknown) {
    throw Error(Errc::kNoDevice, "the HIP runtime is version ", version_text(version_),
                ", and tallyalloc needs one from 5.2 to 7.x");
  }
}

int Runtime::current_device() {
  int device = 0;
  call(&Api::get_device, &device);
  return device;
}

// This function alone returns its answer, and no error code.
int Runtime::device_of(Stream stream) {
  lifespan_.check();
  const auto& [name, ask] = api_.stream_device;
  if (ask == nullptr) fail_as_missing(name);
  const int device = ask(native(stream));
  if (device < 0 || device >= device_count_) fail(name, hipErrorInvalidHandle);
  return device;
}

bool Runtime::has_stream_ids() const {
  return version_ >= kFirstWithStreamIds && api_.stream_id.call != nullptr;
}

// HIP's pinned memory is always portable. hipHostMallocPortable would only switch coherence off,
// which the default flags, as PyTorch passes them, have on.
void* Runtime::allocate_pinned(int device, Bytes size) {
  const Relaxed scope(*this, device);
  void* base = nullptr;
  call(&Api::allocate_host, &base, size, unsigned{hipHostMallocDefault});
  return base;
}

void Runtime::free_pinned(int device, void* base) {
  const Relaxed scope(*this, device);
  call(&Api::free_host, base);
}

void Runtime::fail_as_missing(const char* name) {
  throw Error(Errc::kDriver, "the HIP runtime has no ", name);
}

void Runtime::fail(const char* name, hipError_t result) {
  if (ends_hip(result)) lifespan_.end(result);
  const char* text = nullptr;
  if (result == hipErrorDeinitialized) {
    text = "hipErrorDeinitialized";
  } else {
    answered(result);
    if (api_.error_name.call != nullptr) text = api_.error_name.call(result);
  }
  const Errc code = result == hipErrorOutOfMemory                ? Errc::kOutOfMemory
                    : result == hipErrorStreamCaptureUnsupported ? Errc::kCapturing
                                                                 : Errc::kDriver;
  const std::string message = concat(name, " failed with ", text != nullptr ? text : "error", " (",
                                     static_cast<int>(result), ")");
  if (name == api_.is_capturing.name &&
      (result == hipErrorInvalidHandle || result == hipErrorContextIsDestroyed)) {
    throw DestroyedStream(message);
  }
  // ROCm 7.14 takes a descriptor for each page, and calls a lack of them "out of memory".
  if (name == api_.create.name && code == Errc::kOutOfMemory && out_of_descriptors()) {
    throw PagesRefused(concat(
        message, ", because each page takes a file descriptor and none is left (ulimit -n)"));
  }
  throw Error(code, message);
}

// Left in the thread's last error, a result of ours would pass for the failure of the program's
// next kernel launch. An earlier error of the program's own stays.
void Runtime::answered(hipError_t result) {
  if (api_.peek_error.call == nullptr || api_.take_error.call == nullptr) return;
  if (api_.peek_error.call() == result) static_cast<void>(api_.take_error.call());
}

Runtime::OnDevice::OnDevice(Runtime& runtime, int device)
    : runtime_(runtime), before_(runtime.current_device()), changed_(before_ != device) {
  if (changed_) runtime.call(&Api::set_device, device);
}

// The two destructors restore the thread's state even after an error that has ended HIP.
Runtime::OnDevice::~OnDevice() {
  if (changed_) static_cast<void>(runtime_.api_.set_device.call(before_));
}

Runtime::Relaxed::Relaxed(Runtime& runtime, int device)
    : runtime_(runtime), device_(runtime, device) {
  runtime.call(&Api::exchange_capture_mode, &mode_);
}

Runtime::Relaxed::~Relaxed() {
  static_cast<void>(runtime_.api_.exchange_capture_mode.call(&mode_));
}

}  // namespace tally::hip
