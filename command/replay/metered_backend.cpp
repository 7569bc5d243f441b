#include "command/replay/metered_backend.h"

#include <absl/cleanup/cleanup.h>

namespace tally {
namespace {

using Guard = std::lock_guard<std::mutex>;

}  // namespace

template <typename Operation>
auto MeteredBackend::metered(Call call, Operation operation) {
  before(call);
  const absl::Cleanup count = [this, call, start = now()] {
    const Nanos took = now() - start;
    const Guard guard(mutex_);
    meter_.add(call, call == Call::kEventWait ? Nanos{} : took);
    if (call == Call::kEventWait) meter_.waited += took;
  };
  return operation();
}

Meter MeteredBackend::meter() const {
  const Guard guard(mutex_);
  return meter_;
}

Address MeteredBackend::allocate_segment(int device, Bytes size) {
  const Address base =
      metered(Call::kMalloc, [&] { return inner_->allocate_segment(device, size); });
  const Guard guard(mutex_);
  segments_.emplace(base, size);
  meter_.hold(size);
  return base;
}

void MeteredBackend::free_segment(const WaitPass& pass, int device, Address base) {
  metered(Call::kFree, [&] { inner_->free_segment(pass, device, base); });
  const Guard guard(mutex_);
  meter_.held -= segments_.extract(base).mapped();
}

Address MeteredBackend::allocate_pinned(int device, Bytes size) {
  return metered(Call::kMalloc, [&] { return inner_->allocate_pinned(device, size); });
}

void MeteredBackend::free_pinned(const WaitPass& pass, int device, Address base) {
  metered(Call::kFree, [&] { inner_->free_pinned(pass, device, base); });
}

Address MeteredBackend::reserve(int device, Bytes size) {
  return metered(Call::kReserve, [&] { return inner_->reserve(device, size); });
}

void MeteredBackend::unreserve(int device, Address base, Bytes size) {
  metered(Call::kUnreserve, [&] { inner_->unreserve(device, base, size); });
}

PageHandle MeteredBackend::create_page(int device, Bytes size) {
  const PageHandle page = metered(Call::kCreate, [&] { return inner_->create_page(device, size); });
  const Guard guard(mutex_);
  pages_.emplace(page, Page{size});
  meter_.hold(size);
  return page;
}

PageHandle MeteredBackend::create_host_page(int device, Bytes size) {
  const PageHandle page =
      metered(Call::kCreate, [&] { return inner_->create_host_page(device, size); });
  const Guard guard(mutex_);
  pages_.emplace(page, Page{size, true});
  meter_.hold_on_host(size);
  return page;
}

void MeteredBackend::release_page(int device, PageHandle page) {
  metered(Call::kRelease, [&] { inner_->release_page(device, page); });
  const Guard guard(mutex_);
  const Page released = pages_.extract(page).mapped();
  (released.on_host ? meter_.on_host : meter_.held) -= released.size;
}

void MeteredBackend::map(int device, Address address, Bytes size, PageHandle page) {
  metered(Call::kMap, [&] { inner_->map(device, address, size, page); });
}

void MeteredBackend::grant(int device, Address address, Bytes size,
                           std::span<const int> accessors) {
  metered(Call::kSetAccess, [&] { inner_->grant(device, address, size, accessors); });
}

void MeteredBackend::unmap(int device, Address address, Bytes size, PageHandle page) {
  metered(Call::kUnmap, [&] { inner_->unmap(device, address, size, page); });
}

bool MeteredBackend::is_capturing(int device, Stream stream) {
  return metered(Call::kStreamIdentify, [&] { return inner_->is_capturing(device, stream); });
}

StreamInfo MeteredBackend::describe_stream(const StreamPass& pass, int device, Stream stream) {
  return metered(Call::kStreamIdentify,
                 [&] { return inner_->describe_stream(pass, device, stream); });
}

bool MeteredBackend::is_idle(const StreamPass& pass, int device, Stream stream) {
  return metered(Call::kStreamQuery, [&] { return inner_->is_idle(pass, device, stream); });
}

void MeteredBackend::record(int device, Event event, Stream stream) {
  metered(Call::kEventRecord, [&] { inner_->record(device, event, stream); });
}

bool MeteredBackend::is_done(int device, Event event) {
  return metered(Call::kEventQuery, [&] { return inner_->is_done(device, event); });
}

void MeteredBackend::wait(const WaitPass& pass, int device, Event event) {
  metered(Call::kEventWait, [&] { inner_->wait(pass, device, event); });
}

void MeteredBackend::synchronize(const DevicePass& pass, int device) {
  metered(Call::kEventWait, [&] { inner_->synchronize(pass, device); });
}

bool MeteredBackend::wait_like_free(const WaitPass& pass, int device) {
  return metered(Call::kEventWait, [&] { return inner_->wait_like_free(pass, device); });
}

void MeteredBackend::record_device(const DevicePass& pass, int device, Event event) {
  metered(Call::kEventRecord, [&] { inner_->record_device(pass, device, event); });
}

void MeteredBackend::sleep(Nanos duration) {
  inner_->sleep(duration);
  const Guard guard(mutex_);
  meter_.waited += duration;
}

}  // namespace tally
