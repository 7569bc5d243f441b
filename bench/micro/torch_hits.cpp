// PyTorch's own allocator and tallyalloc's adapter, both through the CUDAAllocator interface.
#include <dlfcn.h>

#include <c10/cuda/CUDACachingAllocator.h>

#include "adapters/bridge.h"
#include "bench/micro/script.h"

namespace c10::cuda::_internal {  // NOLINT(readability-identifier-naming)
C10_CUDA_API void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}

namespace tally::micro {
namespace {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

/// Allocates as a tensor does: on the current stream, and with a DataPtr that frees.
class TorchPlayer {
 public:
  TorchPlayer(CUDAAllocator& allocator, std::uint32_t slots, std::uint32_t streams)
      : allocator_(allocator), blocks_(slots) {
    while (streams_.size() < streams) streams_.push_back(c10::cuda::getStreamFromPool());
    c10::cuda::setCurrentCUDAStream(streams_[0]);
  }

  void allocate(std::uint32_t slot, Bytes size, std::uint32_t stream) {
    if (stream != current_) c10::cuda::setCurrentCUDAStream(streams_[current_ = stream]);
    blocks_[slot] = allocator_.allocate(size);
  }
  void free(std::uint32_t slot) { blocks_[slot].clear(); }

  /// Another player may have changed the current stream.
  TorchPlayer& resumed() {
    c10::cuda::setCurrentCUDAStream(streams_[current_]);
    return *this;
  }

 private:
  CUDAAllocator& allocator_;
  std::vector<c10::DataPtr> blocks_;
  std::vector<c10::cuda::CUDAStream> streams_{c10::cuda::getDefaultCUDAStream()};
  std::uint32_t current_ = 0;
};

struct TorchAllocators {
  /// Loads the adapter that the Python package has compiled, and installs it as that does.
  explicit TorchAllocators(const std::string& adapter) {
    void* const library = dlopen(adapter.c_str(), RTLD_NOW);
    if (library == nullptr) throw std::runtime_error(dlerror());
    const auto serve =
        reinterpret_cast<const char* (*)(Bridge*)>(dlsym(library, "tally_torch_serve_cuda"));
    if (const char* const failure = serve(tally_private_bridge(TALLY_STAMP))) {
      throw std::runtime_error(failure);
    }
    ours = c10::cuda::CUDACachingAllocator::get();
    // As libtorch_cuda would, which is not loaded.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    native->init(1);
    ours->init(1);
  }

  CUDAAllocator* native = c10::cuda::CUDACachingAllocator::get();
  CUDAAllocator* ours = nullptr;
};

const TorchAllocators& emptied(const std::string& adapter) {
  static const TorchAllocators allocators(adapter);
  allocators.native->emptyCache();
  allocators.ours->emptyCache();
  return allocators;
}

void time_torch(benchmark::State& state, const Script* script, const std::string& adapter) {
  const TorchAllocators& allocators = emptied(adapter);
  TorchPlayer native(*allocators.native, script->slots, script->streams);
  TorchPlayer ours(*allocators.ours, script->slots, script->streams);
  while (state.KeepRunning()) {
    take_turn(state, "peer", *script, native.resumed());
    take_turn(state, "tallyalloc", *script, ours.resumed());
  }
}

void time_torch_in_crowd(benchmark::State& state, const Script* script,
                         const std::string& adapter) {
  CUDAAllocator& allocator = *emptied(adapter).ours;
  TorchPlayer player(allocator, script->slots, script->streams);
  while (state.KeepRunning()) take_turn(state, "alone", *script, player);
  TorchPlayer crowd(allocator, kCrowd, 1);
  gather_crowd(crowd);
  for (int turn = 0; turn < kTurns; ++turn) take_turn(state, "crowded", *script, player.resumed());
}

}  // namespace

void add_torch(const std::vector<Script>& scripts, const std::string& adapter) {
  for (const Script& script : scripts) {
    add("torch-native/" + script.name, kTurns, time_torch, &script, adapter);
    add("million-torch/" + script.name, kTurns, time_torch_in_crowd, &script, adapter);
  }
}

}  // namespace tally::micro
