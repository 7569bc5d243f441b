// CUB's CachingDeviceAllocator, compiled from its own header and linked to the Runtime.
#include <cuda_runtime_api.h>

#include <cmath>
#include <cub/util_allocator.cuh>

#include "base/text.h"
#include "command/peers/peers.h"
#include "command/peers/runtime.h"

namespace tally {
namespace {

using Cache = cub::CachingDeviceAllocator;

struct Bins {
  unsigned growth = 2;
  unsigned least = 9;
  unsigned most = Cache::INVALID_BIN;
  Bytes cached = Cache::INVALID_SIZE;
};

class Cub final : public ReplayAllocator {
 public:
  Cub(ReplayMachine& machine, Bytes limit, const Bins& bins)
      : runtime_(machine, limit), cache_(bins.growth, bins.least, bins.most, bins.cached) {}

  Address allocate(const Block& block, PoolId /*pool*/) override {
    void* pointer = nullptr;
    const cudaError_t status = cache_.DeviceAllocate(block.device, &pointer, block.size,
                                                     reinterpret_cast<cudaStream_t>(block.stream));
    if (status == cudaErrorMemoryAllocation) {
      throw Error(Errc::kOutOfMemory, "out of memory: a request for ", format_bytes(block.size),
                  " failed");
    }
    check(status);
    return reinterpret_cast<Address>(pointer);
  }

  void free(const Block& block) override {
    check(cache_.DeviceFree(block.device, reinterpret_cast<void*>(block.address)));
  }

  void release(int /*device*/) override {
    check(cache_.FreeAllCached());
    ++releases_;
  }

  Bytes occupied(const Block& block) const override {
    return cache_.live_blocks.find({reinterpret_cast<void*>(block.address), block.device})->bytes;
  }

  void amend(Meter& meter) const override { runtime_.amend(meter); }
  Counts counts() override { return {.releases = releases_, .flushes = runtime_.refusals()}; }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw Error(Errc::kDriver, "cub: CUDA error ", int{status});
  }

  Runtime runtime_;
  Cache cache_;
  std::uint64_t releases_ = 0;
};

}  // namespace

AllocatorFactory cub_allocator(PeerSettings& settings) {
  Bins bins;
  const auto take = [&](std::string_view key, unsigned least, unsigned most, unsigned otherwise) {
    return static_cast<unsigned>(settings.take_count(key, least, most).value_or(otherwise));
  };
  bins.growth = take("bin_growth", 2, 16, bins.growth);
  // CUB works out the smallest bin's size in 32 bits.
  const double bits = std::log2(bins.growth);
  bins.least = take("min_bin", 0, static_cast<unsigned>(31 / bits),
                    static_cast<unsigned>(std::ceil(9 / bits)));
  bins.most = take("max_bin", bins.least, 64, bins.most);
  bins.cached = settings.take_size("max_cached_bytes").value_or(bins.cached);
  return [bins](ReplayMachine& machine, Bytes limit) {
    return std::make_unique<Cub>(machine, limit, bins);
  };
}

}  // namespace tally
