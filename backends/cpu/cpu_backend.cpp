#include "backends/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/host_memory.h"
#include "base/text.h"

namespace tally {
namespace {

// The granularity, so that the kernel may back each of our pages with huge ones and can move it by
// changing a table entry for each.
constexpr Bytes kHugePage = 2 * kMiB;
constexpr Bytes kHeader = 4 * kKiB;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

void* pointer(Address address) {
  return reinterpret_cast<void*>(address);
}

[[noreturn]] void fail(std::string_view call) {
  const int error = errno;
  throw Error(error == ENOMEM ? Errc::kOutOfMemory : Errc::kDriver,
              concat(call, " failed: ", std::generic_category().message(error)));
}

/// At `address` if it is not 0. Private, so that a forked child gets a copy.
Address map_anonymous(Address address, Bytes size, int rights) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address != 0 ? MAP_FIXED : 0);
  void* const result = mmap(pointer(address), size, rights, flags, -1, 0);
  if (result == MAP_FAILED) fail("mmap");
  // Only a wish. Tensors are written whole, and huge pages save most faults and TLB misses.
  if (rights != PROT_NONE) madvise(result, size, MADV_HUGEPAGE);
  return reinterpret_cast<Address>(result);
}

/// Keeps no table and no lock, so a fork at any moment leaves it usable.
class CpuBackend final : public Backend {
 public:
  DeviceType type() const override { return DeviceType::kCpu; }
  int device_count() override { return 1; }
  DeviceInfo describe(int /*device*/) override { return {"host memory", memory_}; }
  int current_device() override { return 0; }
  Paging open(int /*device*/) override { return {.granularity = kHugePage}; }

  Bytes free_memory(int /*device*/) override { return host_memory().free; }
  void enable_peer(int /*device*/, int /*peer*/) override {}

  // A segment's size stands in a header before it.
  Address allocate_segment(int /*device*/, Bytes size) override {
    charge(size);
    absl::Cleanup refund = [&] { held_ -= size; };
    const Address header = map_anonymous(0, kHeader + size, kReadWrite);
    std::move(refund).Cancel();
    std::memcpy(pointer(header), &size, sizeof size);
    return header + kHeader;
  }

  void free_segment(const WaitPass& /*pass*/, int /*device*/, Address base) override {
    Bytes size = 0;
    std::memcpy(&size, pointer(base - kHeader), sizeof size);
    if (munmap(pointer(base - kHeader), kHeader + size) != 0) fail("munmap");
    held_ -= size;
  }

  Address allocate_pinned(int device, Bytes size) override {
    return allocate_segment(device, size);
  }
  void free_pinned(const WaitPass& pass, int device, Address base) override {
    free_segment(pass, device, base);
  }

  Address reserve(int /*device*/, Bytes size) override {
    const Address rough = map_anonymous(0, size + kHugePage, PROT_NONE);
    const Address base = round_up(rough, kHugePage);
    if (base > rough) munmap(pointer(rough), base - rough);
    munmap(pointer(base + size), rough + kHugePage - base);
    return base;
  }

  void unreserve(int /*device*/, Address base, Bytes size) override {
    if (munmap(pointer(base), size) != 0) fail("munmap");
  }

  PageHandle create_page(int /*device*/, Bytes size) override {
    auto page = std::make_unique<Page>(Page{size});
    charge(size);
    return PageHandle{reinterpret_cast<std::uintptr_t>(page.release())};
  }

  void release_page(int /*device*/, PageHandle handle) override {
    const std::unique_ptr<Page> page(&page_of(handle));
    held_ -= page->size;
  }

  // Private memory cannot have two addresses, and with no queued work it needs none. The frames go
  // to the new address, which saves faulting them in again, and the old one is left empty. It stays
  // mapped, or another thread's mmap could land inside our reservation.
  void map(int /*device*/, Address address, Bytes size, PageHandle handle) override {
    Page& page = page_of(handle);
    if (page.home == 0 || !move_frames(page.home, address, size)) {
      map_anonymous(address, size, kReadWrite);
    }
    page.home = address;
  }

  void grant(int /*device*/, Address /*address*/, Bytes /*size*/,
             std::span<const int> /*accessors*/) override {}

  void unmap(int /*device*/, Address address, Bytes size, PageHandle handle) override {
    map_anonymous(address, size, PROT_NONE);
    Page& page = page_of(handle);
    if (page.home == address) page.home = 0;
  }

  void copy(const DevicePass& /*pass*/, int /*device*/, Address to, Address from, Bytes size,
            Direction /*direction*/) override {
    std::memcpy(pointer(to), pointer(from), size);
  }

  StreamKind stream_kind(Stream /*stream*/) const noexcept override { return StreamKind::kDefault; }
  bool is_capturing(int /*device*/, Stream /*stream*/) override { return false; }
  StreamInfo describe_stream(const StreamPass& /*pass*/, int /*device*/,
                             Stream /*stream*/) override {
    return {};
  }
  int stream_device(int device, Stream /*stream*/) override { return device; }
  bool is_idle(const StreamPass& /*pass*/, int /*device*/, Stream /*stream*/) override {
    return true;
  }
  Event create_event(int /*device*/) override { return {}; }
  void destroy_event(int /*device*/, Event /*event*/) override {}
  void record(int /*device*/, Event /*event*/, Stream /*stream*/) override {}
  bool is_done(int /*device*/, Event /*event*/) override { return true; }
  void wait(const WaitPass& /*pass*/, int /*device*/, Event /*event*/) override {}
  bool wait_like_free(const WaitPass& /*pass*/, int /*device*/) override { return true; }
  void synchronize(const DevicePass& /*pass*/, int /*device*/) override {}

 private:
  struct Page {
    Bytes size = 0;
    Address home = 0;  // the mapping that has the frames
  };

  static Page& page_of(PageHandle handle) { return *reinterpret_cast<Page*>(handle); }

  /// Fails before Linux 5.7.
  static bool move_frames(Address from, Address to, Bytes size) {
    return mremap(pointer(from), size, size, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
                  pointer(to)) != MAP_FAILED;
  }

  /// The kernel would promise any amount and kill the process later. An error is kinder.
  void charge(Bytes size) {
    Bytes held = held_;
    do {
      if (size > memory_ - held) {
        throw Error(Errc::kOutOfMemory, "more than the host's memory and swap");
      }
    } while (!held_.compare_exchange_weak(held, held + size));
  }

  const Bytes memory_ = host_memory().total;
  std::atomic<Bytes> held_ = 0;
};

class CpuExecutor final : public Executor {
 public:
  Stream create_stream(int /*device*/) override { return Stream::kDefault; }

  void fill(int /*device*/, Stream /*stream*/, Address address, Bytes size,
            std::uint32_t word) override {
    std::fill_n(static_cast<std::uint32_t*>(pointer(address)), size / sizeof word, word);
  }

  void copy_out(int /*device*/, Stream /*stream*/, Address from, Bytes size, Address to) override {
    std::memcpy(pointer(to), pointer(from), size);
  }

  void synchronize(int /*device*/, Stream /*stream*/) override {}
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() {
  return std::make_unique<CpuBackend>();
}

std::unique_ptr<Executor> make_cpu_executor() {
  return std::make_unique<CpuExecutor>();
}

}  // namespace tally
