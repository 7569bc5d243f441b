// The driver's stream-ordered allocator, which is what cudaMallocAsync calls, with its release
// threshold at the maximum as PyTorch sets it.
#include "backends/cuda/driver.h"
#include "base/text.h"
#include "command/peers/outside_meter.h"
#include "command/peers/peers.h"

namespace tally {
namespace {

class MallocAsync final : public ReplayAllocator {
 public:
  explicit MallocAsync(Bytes threshold) : threshold_(threshold) {}

  Address allocate(const Block& block, PoolId /*pool*/) override {
    const cuda::Driver::InContext scope(driver_, block.device);
    CUmemoryPool from = pool(block.device);
    CUdeviceptr address = 0;
    CUresult result = CUDA_SUCCESS;
    meter_.time(Call::kMalloc, [&] {
      result = allocate_(&address, block.size, from, cuda::native(block.stream));
    });
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      throw Error(Errc::kOutOfMemory, "out of memory: a request for ", format_bytes(block.size),
                  " failed");
    }
    check(result, "cuMemAllocFromPoolAsync");
    sample(block.device);
    return address;
  }

  void free(const Block& block) override {
    const cuda::Driver::InContext scope(driver_, block.device);
    meter_.time(Call::kFree,
                [&] { check(free_(block.address, cuda::native(block.stream)), "cuMemFreeAsync"); });
  }

  void release(int device) override {
    const cuda::Driver::InContext scope(driver_, device);
    check(synchronize_(), "cuCtxSynchronize");
    check(trim_(pool(device), 0), "cuMemPoolTrimTo");
    sample(device);
    ++releases_;
  }

  void amend(Meter& meter) const override { meter = meter_.meter(); }
  Counts counts() override { return {.releases = releases_, .pages = true}; }

 private:
  template <typename Function>
  Function* find(const char* name) {
    std::string why_not;
    void* const function = gpu::find_symbol(cuda::open_library(why_not), name);
    if (function == nullptr) throw Error(Errc::kNoDevice, "the CUDA driver has no ", name);
    return reinterpret_cast<Function*>(function);
  }

  static void check(CUresult result, std::string_view call) {
    if (result == CUDA_SUCCESS) return;
    throw Error(result == CUDA_ERROR_NOT_SUPPORTED ? Errc::kNoDevice : Errc::kDriver,
                concat(call, " failed with CUDA error ", static_cast<int>(result)));
  }

  CUmemoryPool pool(int device) {
    CUmemoryPool& pool = pools_[device];
    if (pool != nullptr) return pool;
    check(default_pool_(&pool, driver_.handle(device)), "cuDeviceGetDefaultMemPool");
    cuuint64_t threshold = threshold_;
    check(set_(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold), "cuMemPoolSetAttribute");
    return pool;
  }

  void sample(int device) {
    cuuint64_t reserved = 0;
    check(get_(pool(device), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved),
          "cuMemPoolGetAttribute");
    meter_.set_held(device, reserved);
  }

  cuda::Driver driver_;
// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is the name being declared.
#define TALLY_FIND(member, name) decltype(name)* const member = find<decltype(name)>(#name)
  TALLY_FIND(default_pool_, cuDeviceGetDefaultMemPool);
  TALLY_FIND(set_, cuMemPoolSetAttribute);
  TALLY_FIND(get_, cuMemPoolGetAttribute);
  TALLY_FIND(trim_, cuMemPoolTrimTo);
  TALLY_FIND(allocate_, cuMemAllocFromPoolAsync);
  TALLY_FIND(free_, cuMemFreeAsync);
  TALLY_FIND(synchronize_, cuCtxSynchronize);
#undef TALLY_FIND
  const Bytes threshold_;
  std::map<int, CUmemoryPool> pools_;
  OutsideMeter meter_;
  std::uint64_t releases_ = 0;
};

}  // namespace

AllocatorFactory malloc_async(PeerSettings& settings) {
  const Bytes threshold = settings.take_size("release_threshold").value_or(kUnlimited);
  return [threshold](ReplayMachine& /*machine*/, Bytes /*limit*/) {
    return std::make_unique<MallocAsync>(threshold);
  };
}

}  // namespace tally
