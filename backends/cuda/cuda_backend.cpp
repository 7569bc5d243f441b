#include "backends/cuda/cuda_backend.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cuda/cuda_sharing.h"
#include "backends/cuda/driver.h"
#include "backends/cuda/graphs.h"
#include "backends/cuda/host_pages.h"
#include "backends/cuda/nvml.h"
#include "backends/gpu/replaced_malloc.h"
#include "backends/gpu/trial_range.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace cuda {
namespace {

using InContext = Driver::InContext;
using Relaxed = Driver::Relaxed;

CUevent event_of(Event event) {
  return reinterpret_cast<CUevent>(event);
}

CUmemGenericAllocationHandle handle_of(PageHandle page) {
  return static_cast<CUmemGenericAllocationHandle>(page);
}

/// end_overlap() fills one of these. Streams take them in turn, so that no two write the same one.
constexpr std::size_t kScratchWords = 16384;

class CudaBackend final : public Backend {
 public:
  CudaBackend() : Backend(Gate::of_process(DeviceType::kCuda)) {}

  ~CudaBackend() override {
    for (int device = 0; device < driver_.device_count(); ++device) {
      const Leftovers& left = leftovers_[static_cast<std::size_t>(device)];
      if (left.scratch == 0 && left.decoy == 0) continue;
      attempt([&] {
        driver_.check_context(device);
        const std::optional<WaitPass> pass = gate()->to_wait(*this, device);
        if (!pass || !CudaBackend::wait_like_free(*pass, device) || left.scratch == 0) return;
        CudaBackend::free_pinned(*pass, device, left.scratch);
      });
    }
  }

  DeviceType type() const override { return DeviceType::kCuda; }
  int device_count() override { return driver_.device_count(); }

  DeviceInfo describe(int device) override {
    std::size_t memory = 0;
    driver_.call(&Api::device_memory, &memory, driver_.handle(device));
    std::array<char, 256> name{"CUDA device"};
    attempt([&] { driver_.call(&Api::device_name, name.data(), 255, driver_.handle(device)); });
    return {name.data(), memory, uuid_of(device), has(device, CU_DEVICE_ATTRIBUTE_INTEGRATED)};
  }

  int current_device() override {
    CUcontext current = nullptr;
    driver_.call(&Api::current_context, &current);
    if (current != nullptr) return driver_.device_of(current);
    for (int device = 0; device < device_count(); ++device) {
      if (driver_.has_context(device)) return device;
    }
    for (int device = 0; device < device_count(); ++device) {
      if (driver_.is_in_use(device)) return device;
    }
    return 0;
  }

  // What a page may later be exported as is fixed when it is created, so pages get every ability
  // that the device advertises. Some systems advertise more than works, hence the trials.
  Paging open(int device) override {
    const InContext scope(driver_, device);
    if (!has(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
      return {.note = "the device has no virtual memory management"};
    }
    Abilities wanted{
        .rdma = has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
        .exportable = has(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)};
    std::string note;
    for (;;) {
      abilities_[static_cast<std::size_t>(device)] = wanted;
      try {
        return {.granularity = try_page(device), .note = note};
      } catch (const PagesRefused& error) {
        return {.note = concat("the driver refuses pages: ", error.what())};
      } catch (const Error& error) {
        if (error.code() != Errc::kDriver || driver_.lost()) throw;
        if (!wanted.rdma && !wanted.exportable) {
          return {.note = concat("virtual memory does not work: ", error.what())};
        }
        (wanted.rdma ? wanted.rdma : wanted.exportable) = false;
        note = concat("pages are not usable for ", wanted.exportable ? "RDMA" : "RDMA or export",
                      ": ", error.what());
      }
    }
  }

  Bytes free_memory(int device) override {
    const Relaxed scope(driver_, device);
    std::size_t free = 0;
    std::size_t total = 0;
    driver_.call(&Api::memory_info, &free, &total);
    return free;
  }

  std::optional<DeviceUsers> users(int device, Bytes held) override {
    const auto trial = [&](absl::FunctionRef<void()> meanwhile) {
      const Bytes size = granularity();
      gpu::TrialRange range(*this, device, size);
      range.map(0, range.create(size));
      meanwhile();
      return size;
    };
    return user_finders_[static_cast<std::size_t>(device)].find(uuid_of(device), held, trial);
  }

  void enable_peer(int device, int peer) override {
    int possible = 0;
    driver_.call(&Api::can_access_peer, &possible, driver_.handle(device), driver_.handle(peer));
    if (possible == 0) {
      throw Error(Errc::kInvalidArgument, "cuda:", device, " has no peer access to cuda:", peer);
    }
    const Relaxed scope(driver_, device);
    driver_.call_unless(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, &Api::enable_peer,
                        driver_.context(peer), 0U);
  }

  std::uint64_t peers_in_use(int device) override {
    std::uint64_t peers = 0;
    for (int other = 0; other < std::min(device_count(), kMostDevices); ++other) {
      if (other == device || !driver_.is_in_use(other)) continue;
      int possible = 0;
      driver_.call(&Api::can_access_peer, &possible, driver_.handle(other), driver_.handle(device));
      if (possible == 0 || !has(other, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
        continue;
      peers |= std::uint64_t{1} << other;
    }
    return peers;
  }

  void check_context(int device) override { driver_.check_context(device); }

  std::string malloc_replaced_by() const override { return replaced_ ? replaced_->library() : ""; }

  Address allocate_segment(int device, Bytes size) override {
    const Relaxed scope(driver_, device);
    if (replaced_) return replaced_->allocate(size);
    CUdeviceptr base = 0;
    driver_.call(&Api::allocate, &base, size);
    return base;
  }

  void free_segment(const WaitPass& /*pass*/, int device, Address base) override {
    const Relaxed scope(driver_, device);
    if (replaced_) return replaced_->free(base);
    driver_.call(&Api::free, base);
  }

  Address allocate_pinned(int device, Bytes size) override {
    const Relaxed scope(driver_, device);
    void* base = nullptr;
    driver_.call(&Api::allocate_host, &base, size, unsigned{CU_MEMHOSTALLOC_PORTABLE});
    return reinterpret_cast<Address>(base);
  }

  void free_pinned(const WaitPass& /*pass*/, int device, Address base) override {
    const Relaxed scope(driver_, device);
    driver_.call(&Api::free_host, reinterpret_cast<void*>(base));
  }

  Address reserve(int device, Bytes size) override {
    const InContext scope(driver_, device);
    CUdeviceptr base = 0;
    driver_.call(&Api::reserve, &base, size, granularity(), 0ULL, 0ULL);
    return base;
  }

  void unreserve(int device, Address base, Bytes size) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::unreserve, base, size);
  }

  PageHandle create_page(int device, Bytes size) override {
    const InContext scope(driver_, device);
    const CUmemAllocationProp wanted = properties(device);
    CUmemGenericAllocationHandle handle = 0;
    driver_.call(&Api::create, &handle, size, &wanted, 0ULL);
    return PageHandle{handle};
  }

  void release_page(int device, PageHandle page) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::release, handle_of(page));
  }

  void map(int device, Address address, Bytes size, PageHandle page) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::map, address, size, std::size_t{0}, handle_of(page), 0ULL);
  }

  void grant(int device, Address address, Bytes size, std::span<const int> accessors) override {
    std::vector<CUmemAccessDesc> rights;
    for (const int accessor : accessors) {
      rights.push_back({location(accessor), CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    }
    const InContext scope(driver_, device);
    driver_.call(&Api::set_access, address, size, rights.data(), rights.size());
  }

  void unmap(int device, Address address, Bytes size, PageHandle /*page*/) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::unmap, address, size);
  }

  std::string try_host_pages(const DevicePass& pass, int device) override {
    return find_host_page_fault(pass, *this, driver_, device, granularity());
  }

  PageHandle create_host_page(int device, Bytes size) override {
    const InContext scope(driver_, device);
    return create_page_on_host(driver_, device, size);
  }

  void copy(const DevicePass& /*pass*/, int device, Address to, Address from, Bytes size,
            Direction /*direction*/) override {
    const Relaxed scope(driver_, device);
    driver_.call(&Api::copy, to, from, size, nullptr);
  }

  StreamKind stream_kind(Stream stream) const noexcept override { return gpu::kind_of(stream); }

  // A hit on a created stream makes up to three of these calls, hence the attributes.
  [[gnu::flatten]] bool is_capturing(int device, Stream stream) override {
    const InContext scope(driver_, device);
    return captures(stream);
  }

  [[gnu::flatten]] StreamInfo describe_stream(const StreamPass& /*pass*/, int device,
                                              Stream stream) override {
    const InContext scope(driver_, device);
    StreamInfo info{.capturing = captures(stream)};
    // Asking a capturing stream for its id would invalidate the capture.
    if (stream_kind(stream) != StreamKind::kDefault && !info.capturing) {
      unsigned long long id = 0;
      driver_.call(&Api::stream_id, native(stream), &id);
      info.id = id;
    }
    return info;
  }

  int stream_device(int device, Stream stream) override {
    if (stream_kind(stream) != StreamKind::kCreated) return device;
    const InContext scope(driver_, device);
    CUcontext context = nullptr;
    driver_.call(&Api::stream_context, native(stream), &context);
    if (context == driver_.context(device)) return device;
    // A green context can be current on one thread only, so it is never made current here.
    if (driver_.is_green(native(stream))) {
      if (!driver_.has(&Api::stream_device)) {
        throw Error(Errc::kInvalidArgument,
                    "a green context's stream needs a driver for CUDA 12.8");
      }
      CUdevice handle = 0;
      driver_.call(&Api::stream_device, native(stream), &handle);
      const int owner = driver_.ordinal_of(handle);
      driver_.note_green_context(owner);
      return owner;
    }
    const int owner = driver_.device_of(context);
    if (context != driver_.context(owner)) {
      throw Error(Errc::kInvalidArgument,
                  "the stream is in neither its device's primary context nor a green context");
    }
    return owner;
  }

  bool is_idle(const StreamPass& /*pass*/, int device, Stream stream) override {
    const Relaxed scope(driver_, device);
    return driver_.call_unless(CUDA_ERROR_NOT_READY, &Api::query_stream, native(stream));
  }

  // A kernel may overlap only the kernel just before it, and a fill starts when that has ended. The
  // word is ours, as the program may already be writing its new block on another stream.
  void end_overlap(int device, Stream stream) override {
    int major = 0;
    driver_.call(&Api::attribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 driver_.handle(device));
    if (major < 9) return;
    const Address word = scratch_of(device) + 4 * (fills_++ % kScratchWords);
    const InContext scope(driver_, device);
    driver_.call(&Api::fill, word, 0U, std::size_t{1}, native(stream));
  }

  Event create_event(int device) override {
    const InContext scope(driver_, device);
    CUevent event = nullptr;
    driver_.call(&Api::create_event, &event, unsigned{CU_EVENT_DISABLE_TIMING});
    return Event{reinterpret_cast<std::uintptr_t>(event)};
  }

  void destroy_event(int device, Event event) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::destroy_event, event_of(event));
  }

  [[gnu::flatten]] void record(int device, Event event, Stream stream) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::record_event, event_of(event), native(stream));
  }

  bool is_done(int device, Event event) override {
    const Relaxed scope(driver_, device);
    return driver_.call_unless(CUDA_ERROR_NOT_READY, &Api::query_event, event_of(event));
  }

  void wait(const WaitPass& /*pass*/, int device, Event event) override {
    const Relaxed scope(driver_, device);
    driver_.call(&Api::synchronize_event, event_of(event));
  }

  void synchronize(const DevicePass& /*pass*/, int device) override {
    const Relaxed scope(driver_, device);
    driver_.call(&Api::synchronize_context);
  }

  // Unlike cuCtxSynchronize, this leaves alone a capture that nobody knows of.
  bool wait_like_free(const WaitPass& /*pass*/, int device) override {
    const Relaxed scope(driver_, device);
    std::atomic<CUdeviceptr>& left = leftovers_[static_cast<std::size_t>(device)].decoy;
    CUdeviceptr decoy = left.exchange(0);
    if (decoy == 0 &&
        !driver_.call_unless(CUDA_ERROR_OUT_OF_MEMORY, &Api::allocate, &decoy, std::size_t{1})) {
      return false;
    }
    absl::Cleanup keep = [&] { left = decoy; };
    driver_.call(&Api::free, decoy);
    std::move(keep).Cancel();
    return true;
  }

  std::uint64_t capture_id(int device, Stream stream) override {
    return cuda::capture_id(driver_, device, stream);
  }
  bool tie_to_graph(int device, Stream stream, const std::shared_ptr<void>& token) override {
    return cuda::tie_to_graph(driver_, device, stream, token);
  }
  std::optional<CaptureTail> capture_tail(int device, Stream stream) override {
    return cuda::capture_tail(driver_, device, stream);
  }
  std::vector<GraphNode> dependencies_of(int device, GraphNode node) override {
    return cuda::dependencies_of(driver_, device, node);
  }

  bool in_green_context(int device) override { return driver_.in_green_context(device); }
  bool has_green_contexts(int device) const noexcept override {
    return driver_.has_green_contexts(device);
  }

  bool needs_device_event(int device, Stream stream) override {
    if (!driver_.has_green_contexts(device)) return false;
    const InContext scope(driver_, device);
    return stream_kind(stream) != StreamKind::kCreated || driver_.is_green(native(stream));
  }

  // The primary context's activity includes that of all its green contexts.
  void record_device(const DevicePass& /*pass*/, int device, Event event) override {
    const InContext scope(driver_, device);
    driver_.call(&Api::record_context, driver_.context(device), event_of(event));
  }

  Sharing* sharing() override { return &sharing_; }

 private:
  struct Abilities {
    bool rdma = false;
    bool exportable = false;
  };

  /// What the back end has taken from the driver for itself.
  struct Leftovers {
    std::atomic<Address> scratch = 0;    // pinned
    std::atomic<CUdeviceptr> decoy = 0;  // that the driver has refused to free
  };

  std::string uuid_of(int device) {
    if (!driver_.has(&Api::device_uuid)) return {};
    CUuuid uuid{};
    driver_.call(&Api::device_uuid, &uuid, driver_.handle(device));
    std::string text;
    for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
      if (i >= 4 && i <= 10 && i % 2 == 0) text += '-';
      text += hex(0x100U + static_cast<unsigned char>(uuid.bytes[i])).substr(3);
    }
    return text;
  }

  bool captures(Stream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return !driver_.call_unless(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, &Api::is_capturing,
                                native(stream), &status) ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  Address scratch_of(int device) {
    const MutexLock lock(scratch_mutex_);
    std::atomic<Address>& scratch = leftovers_[static_cast<std::size_t>(device)].scratch;
    if (scratch == 0) scratch = allocate_pinned(device, 4 * kScratchWords);
    return scratch;
  }

  static CUmemLocation location(int device) {
    CUmemLocation result{};
    result.type = CU_MEM_LOCATION_TYPE_DEVICE;
    result.id = device;
    return result;
  }

  /// A driver that does not know the attribute does not have the ability.
  bool has(int device, CUdevice_attribute attribute) {
    int value = 0;
    return driver_.call_unless(CUDA_ERROR_INVALID_VALUE, &Api::attribute, &value, attribute,
                               driver_.handle(device)) &&
           value != 0;
  }

  CUmemAllocationProp properties(int device) const {
    const Abilities abilities = abilities_[static_cast<std::size_t>(device)];
    CUmemAllocationProp result{};
    result.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    result.location = location(device);
    result.allocFlags.gpuDirectRDMACapable = abilities.rdma ? 1 : 0;
    if (abilities.exportable)
      result.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return result;
  }

  /// The largest among the devices, as any of them may become a peer.
  Bytes granularity() {
    Bytes largest = 0;
    for (int other = 0; other < device_count(); ++other) {
      if (!has(other, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) continue;
      const CUmemAllocationProp wanted = properties(other);
      std::size_t size = 0;
      driver_.call(&Api::granularity, &size, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
      largest = std::max<Bytes>(largest, size);
    }
    return largest;
  }

  /// Takes one page through its whole life, and gives its size.
  Bytes try_page(int device) {
    const Bytes size = granularity();
    gpu::TrialRange range(*this, device, size);
    range.map(0, range.create(size));
    return size;
  }

  Driver driver_;
  CudaSharing sharing_{driver_};
  const std::optional<gpu::ReplacedMalloc> replaced_ =
      gpu::ReplacedMalloc::find("cuda", "libcudart");
  std::vector<Leftovers> leftovers_{static_cast<std::size_t>(driver_.device_count())};
  std::vector<UserFinder> user_finders_{static_cast<std::size_t>(driver_.device_count())};
  Mutex scratch_mutex_;
  std::atomic<std::size_t> fills_ = 0;
  std::vector<std::atomic<Abilities>> abilities_{static_cast<std::size_t>(driver_.device_count())};
};

std::string version_text(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend() {
  return std::make_unique<cuda::CudaBackend>();
}

VendorVersions cuda_versions() {
  VendorVersions versions{.built = cuda::version_text(CUDA_VERSION)};
  std::string why_not;
  if (void* const library = cuda::open_library(why_not)) {
    const auto ask = cuda::Api{library}.version.call;
    int version = 0;
    if (ask != nullptr && ask(&version) == CUDA_SUCCESS)
      versions.running = cuda::version_text(version);
  }
  return versions;
}

}  // namespace tally
