// Passes every operation on to another back end, counting and timing the calls and the bytes held.
// Lock: one mutex around the meter, not held during a call.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "backends/backend.h"
#include "backends/meter.h"

namespace tally {

class MeteredBackend : public Backend {
 public:
  explicit MeteredBackend(std::shared_ptr<Backend> inner)
      : Backend(inner->gate()), inner_(std::move(inner)) {}

  /// Pinned memory is not counted as held.
  Meter meter() const;

  DeviceType type() const override { return inner_->type(); }
  int device_count() override { return inner_->device_count(); }
  DeviceInfo describe(int device) override { return inner_->describe(device); }
  int current_device() override { return inner_->current_device(); }
  Paging open(int device) override { return inner_->open(device); }
  Bytes free_memory(int device) override { return inner_->free_memory(device); }
  std::optional<DeviceUsers> users(int device, Bytes held) override {
    return inner_->users(device, held);
  }
  void enable_peer(int device, int peer) override { inner_->enable_peer(device, peer); }
  std::uint64_t peers_in_use(int device) override { return inner_->peers_in_use(device); }
  void check_context(int device) override { inner_->check_context(device); }
  std::string malloc_replaced_by() const override { return inner_->malloc_replaced_by(); }
  Address allocate_segment(int device, Bytes size) override;
  void free_segment(const WaitPass& pass, int device, Address base) override;
  Address allocate_pinned(int device, Bytes size) override;
  void free_pinned(const WaitPass& pass, int device, Address base) override;
  Address reserve(int device, Bytes size) override;
  void unreserve(int device, Address base, Bytes size) override;
  PageHandle create_page(int device, Bytes size) override;
  void release_page(int device, PageHandle page) override;
  void map(int device, Address address, Bytes size, PageHandle page) override;
  void grant(int device, Address address, Bytes size, std::span<const int> accessors) override;
  void unmap(int device, Address address, Bytes size, PageHandle page) override;
  std::string try_host_pages(const DevicePass& pass, int device) override {
    return inner_->try_host_pages(pass, device);
  }
  PageHandle create_host_page(int device, Bytes size) override;
  Bytes available_on_host() override { return inner_->available_on_host(); }
  void copy(const DevicePass& pass, int device, Address to, Address from, Bytes size,
            Direction direction) override {
    inner_->copy(pass, device, to, from, size, direction);
  }
  StreamKind stream_kind(Stream stream) const noexcept override {
    return inner_->stream_kind(stream);
  }
  bool is_capturing(int device, Stream stream) override;
  StreamInfo describe_stream(const StreamPass& pass, int device, Stream stream) override;
  int stream_device(int device, Stream stream) override {
    return inner_->stream_device(device, stream);
  }
  bool is_idle(const StreamPass& pass, int device, Stream stream) override;
  void end_overlap(int device, Stream stream) override { inner_->end_overlap(device, stream); }
  Event create_event(int device) override { return inner_->create_event(device); }
  void destroy_event(int device, Event event) override { inner_->destroy_event(device, event); }
  void record(int device, Event event, Stream stream) override;
  bool is_done(int device, Event event) override;
  void wait(const WaitPass& pass, int device, Event event) override;
  void synchronize(const DevicePass& pass, int device) override;
  bool wait_like_free(const WaitPass& pass, int device) override;
  std::uint64_t capture_id(int device, Stream stream) override {
    return inner_->capture_id(device, stream);
  }
  bool tie_to_graph(int device, Stream stream, const std::shared_ptr<void>& token) override {
    return inner_->tie_to_graph(device, stream, token);
  }
  bool needs_device_event(int device, Stream stream) override {
    return inner_->needs_device_event(device, stream);
  }
  void record_device(const DevicePass& pass, int device, Event event) override;
  bool in_green_context(int device) override { return inner_->in_green_context(device); }
  bool has_green_contexts(int device) const noexcept override {
    return inner_->has_green_contexts(device);
  }
  std::optional<CaptureTail> capture_tail(int device, Stream stream) override {
    return inner_->capture_tail(device, stream);
  }
  std::vector<GraphNode> dependencies_of(int device, GraphNode node) override {
    return inner_->dependencies_of(device, node);
  }
  Nanos now() override { return inner_->now(); }
  Nanos stopwatch() override { return inner_->stopwatch(); }
  void sleep(Nanos duration) override;

 protected:
  /// Runs before each metered call, and may throw in its place.
  virtual void before(Call /*call*/) {}

 private:
  template <typename Operation>
  auto metered(Call call, Operation operation);

  const std::shared_ptr<Backend> inner_;
  mutable std::mutex mutex_;
  Meter meter_;
  // Another thread may be given a handle before its last holder has been struck off here.
  std::multimap<Address, Bytes> segments_;
  struct Page {
    Bytes size = 0;
    bool on_host = false;
  };
  std::multimap<PageHandle, Page> pages_;
};

}  // namespace tally
