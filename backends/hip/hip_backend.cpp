#include "backends/hip/hip_backend.h"

#include <absl/cleanup/cleanup.h>
#include <algorithm>
#include <array>
#include <vector>

#include "backends/gpu/replaced_malloc.h"
#include "backends/hip/hip_events.h"
#include "backends/hip/hip_sharing.h"
#include "backends/hip/page_trial.h"
#include "backends/hip/runtime.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace hip {
namespace {

using OnDevice = Runtime::OnDevice;
using Relaxed = Runtime::Relaxed;

/// Unlike std::thread::id, never given to another thread.
std::uint64_t thread_serial() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t serial = ++threads;
  return serial;
}

hipMemLocation location_of(int device) {
  return {hipMemLocationTypeDevice, device};
}

class HipBackend final : public Backend {
 public:
  HipBackend() : Backend(Gate::of_process(DeviceType::kHip)) {}

  ~HipBackend() override {
    for (int device = 0; device < runtime_.device_count(); ++device) {
      if (decoys_[static_cast<std::size_t>(device)] == nullptr) continue;
      attempt([&] { gate()->wait_for_device(*this, device); });
    }
  }

  DeviceType type() const override { return DeviceType::kHip; }
  int device_count() override { return runtime_.device_count(); }
  int current_device() override { return runtime_.current_device(); }

  DeviceInfo describe(int device) override {
    std::size_t memory = 0;
    runtime_.call(&Api::device_memory, &memory, device);
    std::array<char, 256> name{};
    attempt([&] { runtime_.call(&Api::device_name, name.data(), 255, device); });
    return {name.front() != '\0' ? name.data() : "HIP device", memory};
  }

  Paging open(int device) override {
    if (runtime_.version() < kFirstWithPages) {
      return {.note = concat("pages need HIP 6, and this is ", version_text(runtime_.version()))};
    }
    std::string fault;
    try {
      const Bytes unit = granularity();
      const bool exportable = try_exportable(device, unit);
      fault = find_page_fault(*this, device, unit);
      if (fault.empty()) {
        return {.granularity = unit,
                .advised = false,
                .note = concat("HIP's virtual memory is in beta",
                               exportable ? "" : ", and its pages cannot be exported"),
                .risk =
                    "HIP maps and unmaps pages only once the default stream and all blocking "
                    "streams are idle. An allocation that needs new pages waits for them, and "
                    "other threads' such allocations wait behind it, which can hang a job whose "
                    "collectives wait for those threads"};
      }
    } catch (const Error& error) {
      if (error.code() != Errc::kDriver || runtime_.lost()) throw;
      fault = error.what();
    }
    return {.note = concat("virtual memory does not work: ", fault)};
  }

  Bytes free_memory(int device) override {
    const Relaxed scope(runtime_, device);
    std::size_t free = 0;
    std::size_t total = 0;
    runtime_.call(&Api::memory_info, &free, &total);
    return free;
  }

  void enable_peer(int device, int peer) override {
    int possible = 0;
    runtime_.call(&Api::can_access_peer, &possible, device, peer);
    if (possible == 0) {
      throw Error(Errc::kInvalidArgument, "hip:", device, " has no peer access to hip:", peer);
    }
    const Relaxed scope(runtime_, device);
    runtime_.call_unless(hipErrorPeerAccessAlreadyEnabled, &Api::enable_peer, peer, 0U);
  }

  std::string malloc_replaced_by() const override { return replaced_ ? replaced_->library() : ""; }

  Address allocate_segment(int device, Bytes size) override {
    const Relaxed scope(runtime_, device);
    if (replaced_) return replaced_->allocate(size);
    void* base = nullptr;
    runtime_.call(&Api::allocate, &base, size);
    return reinterpret_cast<Address>(base);
  }

  void free_segment(const WaitPass& /*pass*/, int device, Address base) override {
    const Relaxed scope(runtime_, device);
    if (replaced_) return replaced_->free(base);
    runtime_.call(&Api::free, pointer_to(base));
  }

  Address allocate_pinned(int device, Bytes size) override {
    return reinterpret_cast<Address>(runtime_.allocate_pinned(device, size));
  }

  void free_pinned(const WaitPass& /*pass*/, int device, Address base) override {
    runtime_.free_pinned(device, pointer_to(base));
  }

  // Unlike CUDA's, the calls for pages are not known to leave a capture alone, so all are relaxed.
  Address reserve(int device, Bytes size) override {
    const Relaxed scope(runtime_, device);
    void* base = nullptr;
    runtime_.call(&Api::reserve, &base, size, std::max(granularity(), 2 * kMiB), nullptr, 0ULL);
    return reinterpret_cast<Address>(base);
  }

  void unreserve(int device, Address base, Bytes size) override {
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::unreserve, pointer_to(base), size);
  }

  PageHandle create_page(int device, Bytes size) override {
    return create(device, size, exportable_[static_cast<std::size_t>(device)]);
  }

  void release_page(int device, PageHandle page) override {
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::release, native(page));
  }

  void map(int device, Address address, Bytes size, PageHandle page) override {
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::map, pointer_to(address), size, std::size_t{0}, native(page), 0ULL);
  }

  void grant(int device, Address address, Bytes size, std::span<const int> accessors) override {
    std::vector<hipMemAccessDesc> rights(accessors.size());
    std::ranges::transform(accessors, rights.begin(), [](int accessor) {
      return hipMemAccessDesc{location_of(accessor), hipMemAccessFlagsProtReadWrite};
    });
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::set_access, pointer_to(address), size, rights.data(), rights.size());
  }

  void unmap(int device, Address address, Bytes size, PageHandle /*page*/) override {
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::unmap, pointer_to(address), size);
  }

  void copy(const DevicePass& /*pass*/, int device, Address to, Address from, Bytes size,
            Direction direction) override {
    const Relaxed scope(runtime_, device);
    if (direction == Direction::kToPinned) {
      runtime_.call(&Api::copy_to_host, pointer_to(to), pointer_to(from), size, nullptr);
    } else {
      runtime_.call(&Api::copy_to_device, pointer_to(to), pointer_to(from), size, nullptr);
    }
  }

  StreamKind stream_kind(Stream stream) const noexcept override { return gpu::kind_of(stream); }

  bool is_capturing(int device, Stream stream) override {
    const OnDevice scope(runtime_, device);
    return captures(stream);
  }

  StreamInfo describe_stream(const StreamPass& /*pass*/, int device, Stream stream) override {
    const OnDevice scope(runtime_, device);
    if (captures(stream)) return {.capturing = true};
    const StreamKind kind = stream_kind(stream);
    if (kind == StreamKind::kDefault) return {};
    if (runtime_.has_stream_ids()) {
      unsigned long long id = 0;
      runtime_.call(&Api::stream_id, native(stream), &id);
      return {.id = id};
    }
    if (kind == StreamKind::kPerThread) return {.id = thread_serial()};
    // Its device is all that can tell it from an earlier stream with this handle.
    return {.id = static_cast<std::uint64_t>(runtime_.device_of(stream)) + 1, .anonymous = true};
  }

  int stream_device(int device, Stream stream) override {
    return stream_kind(stream) == StreamKind::kCreated ? runtime_.device_of(stream) : device;
  }

  bool is_idle(const StreamPass& /*pass*/, int device, Stream stream) override {
    return runtime_.has_ended(device, &Api::query_stream, native(stream));
  }

  Event create_event(int device) override { return events_.create(device); }
  void destroy_event(int device, Event event) override { events_.destroy(device, event); }
  void record(int device, Event event, Stream stream) override {
    events_.record(device, event, stream);
  }
  bool is_done(int device, Event event) override { return events_.is_done(device, event); }
  void wait(const WaitPass& /*pass*/, int device, Event event) override {
    events_.wait(device, event);
  }

  void synchronize(const DevicePass& /*pass*/, int device) override {
    const Relaxed scope(runtime_, device);
    runtime_.call(&Api::synchronize_device);
  }

  // Unlike hipDeviceSynchronize, this leaves alone a capture that nobody knows of.
  bool wait_like_free(const WaitPass& /*pass*/, int device) override {
    const Relaxed scope(runtime_, device);
    std::atomic<void*>& left = decoys_[static_cast<std::size_t>(device)];
    void* decoy = left.exchange(nullptr);
    if (decoy == nullptr &&
        !runtime_.call_unless(hipErrorOutOfMemory, &Api::allocate, &decoy, std::size_t{1})) {
      return false;
    }
    absl::Cleanup keep = [&] { left = decoy; };
    runtime_.call(&Api::free, decoy);
    std::move(keep).Cancel();
    return true;
  }

  Sharing* sharing() override { return &sharing_; }

 private:
  bool captures(Stream stream) {
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    return !runtime_.call_unless(hipErrorStreamCaptureImplicit, &Api::is_capturing, native(stream),
                                 &status) ||
           status != hipStreamCaptureStatusNone;
  }

  PageHandle create(int device, Bytes size, bool exportable) {
    const Relaxed scope(runtime_, device);
    const PageProperties wanted{
        .handle_type = exportable ? hipMemHandleTypePosixFileDescriptor : hipMemHandleTypeNone,
        .location = location_of(device)};
    hipMemGenericAllocationHandle_t page = nullptr;
    runtime_.call(&Api::create, &page, size, wanted.native(), 0ULL);
    return PageHandle{reinterpret_cast<std::uintptr_t>(page)};
  }

  /// Whether a page may later be exported is fixed when it is created.
  bool try_exportable(int device, Bytes size) {
    return exportable_[static_cast<std::size_t>(device)] =
               attempt([&] { release_page(device, create(device, size, true)); });
  }

  /// The largest among the devices, as any of them may become a peer.
  Bytes granularity() {
    Bytes largest = 0;
    for (int device = 0; device < device_count(); ++device) {
      const PageProperties wanted{.location = location_of(device)};
      std::size_t size = 0;
      runtime_.call(&Api::granularity, &size, wanted.native(), hipMemAllocationGranularityMinimum);
      largest = std::max<Bytes>(largest, size);
    }
    if (largest == 0) throw Error(Errc::kDriver, "the device has no virtual memory management");
    return largest;
  }

  Runtime runtime_;
  HipEvents events_{runtime_};
  HipSharing sharing_{runtime_};
  const std::optional<gpu::ReplacedMalloc> replaced_ =
      gpu::ReplacedMalloc::find("hip", "libamdhip64");
  // Those that the runtime has refused to free.
  std::vector<std::atomic<void*>> decoys_{static_cast<std::size_t>(runtime_.device_count())};
  std::vector<std::atomic<bool>> exportable_ =
      std::vector<std::atomic<bool>>(static_cast<std::size_t>(runtime_.device_count()));
};

}  // namespace
}  // namespace hip

std::unique_ptr<Backend> make_hip_backend() {
  return std::make_unique<hip::HipBackend>();
}

VendorVersions hip_versions() {
  VendorVersions versions{.built = hip::version_text(HIP_VERSION)};
  std::string why_not;
  if (void* const library = hip::open_library(why_not)) {
    const auto ask = hip::Api{library}.version.call;
    int version = 0;
    if (ask != nullptr && ask(&version) == hipSuccess)
      versions.running = hip::version_text(version);
  }
  return versions;
}

}  // namespace tally
