// PyTorch has no call that lists its streams. But a stream's id says where in the pool it lies, and
// CUDAStream::stream() looks a handle up by id, with no other effect. That function is found at run
// time, so that the route with no compiled adapter has it too.
#include "process/host/torch_streams.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>

#include "base/text.h"

namespace tally {
namespace {

/// The layout of c10::cuda::CUDAStream.
struct TorchStream {
  std::int8_t device_type = 1;
  std::int8_t device = 0;
  std::int64_t id = 0;
};
using LookUp = void* (*)(const TorchStream*);

constexpr int kStreamsPerPriority = 32;
constexpr int kMostPriorities = 4;
constexpr int kMostTorchDevices = 16;

// Until PyTorch has used a GPU, each look-up throws, which takes tens of microseconds. So in a
// process that has only loaded it, the look-ups are spaced out.
using Clock = std::chrono::steady_clock;
constexpr auto kBetweenVainLooks = std::chrono::milliseconds(10);
std::atomic<bool> torch_started = false;
std::atomic<Clock::time_point> next_look;

class TorchStreams final : public StreamDirectory {
 public:
  /// With no `look_up`, all of PyTorch's streams are strangers.
  explicit TorchStreams(LookUp look_up) : look_up_(look_up), strangers_(look_up == nullptr) {}

  std::vector<Stream> streams_of(int device) override {
    if (look_up_ == nullptr || device >= kMostTorchDevices) return {};
    if (!torch_started && Clock::now() < next_look.load()) return {};
    std::vector<Stream> streams;
    for (int priority = 1; priority <= kMostPriorities; ++priority) {
      for (int index = 0; index < kStreamsPerPriority; ++index) {
        const TorchStream named{.device = static_cast<std::int8_t>(device),
                                .id = index << 5 | priority << 1 | 1};
        void* handle = nullptr;
        try {
          handle = look_up_(&named);
        } catch (const std::exception&) {
          if (streams.empty()) next_look = Clock::now() + kBetweenVainLooks;
          return streams;  // The device has fewer priorities.
        }
        // None is handed out before the last has been made.
        if (handle == nullptr) return {};
        streams.push_back(Stream{reinterpret_cast<std::uintptr_t>(handle)});
      }
    }
    return streams;
  }

  void meet(Stream stream, int device_count) override {
    if (strangers_) return;
    for (int device = 0; device < device_count; ++device) {
      if (std::ranges::count(streams_of(device), stream) > 0) return;
    }
    if (strangers_.exchange(true)) return;
    tell_user(
        "the job uses a stream that is not PyTorch's, and its work cannot be followed. So freed "
        "memory now stays where it is until the cache is emptied, as under PyTorch. Set "
        "streams=durable if no stream is ever destroyed");
  }

  bool has_strangers() const override { return strangers_; }

 private:
  const LookUp look_up_;
  std::atomic<bool> strangers_;
};

TorchStreams* make() {
  if (void* const library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
    void* const found = dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv");
    return new TorchStreams(reinterpret_cast<LookUp>(found));
  }
  // Under ROCm the look-up would create each stream, and every one takes a hardware queue.
  const bool rocm = dlopen("libc10_hip.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  return rocm ? new TorchStreams(nullptr) : nullptr;
}

}  // namespace

void note_torch_starting() {
  torch_started = true;
}

StreamDirectory* find_torch_streams() {
  static std::atomic<TorchStreams*> known = nullptr;
  if (TorchStreams* first = nullptr; known == nullptr) {
    TorchStreams* const made = make();
    if (!known.compare_exchange_strong(first, made)) delete made;
  }
  return known;
}

}  // namespace tally
