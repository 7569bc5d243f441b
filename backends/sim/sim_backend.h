// GPUs that exist only as numbers. They count their own memory and calls, charge a driver's prices,
// and refuse what a real driver would refuse.
// Any number is a stream handle; Stream::kDefault is each device's default stream.
// Lock: one mutex around every operation.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backends/backend.h"
#include "backends/meter.h"
#include "backends/sim/prices.h"
#include "base/mutex.h"

namespace tally {

struct SimOptions {
  DeviceType type = DeviceType::kCuda;
  int devices = 1;
  Bytes memory = 80 * kGiB;  ///< Of each device.
  Nanos work_time = std::chrono::milliseconds(100);
  /// As some HIP releases do: a released page stays held until its reservation is given back.
  bool pages_outlive_release = false;
  Bytes host_memory = kTiB;  ///< What available_on_host() has to give.
  Prices prices;
  bool integrated = false;  ///< What the devices hold comes out of `host_memory` too.
};

class SimBackend final : public Backend {
 public:
  /// A point in a stream's queue.
  struct Work {
    std::size_t queue = 0;
    std::uint64_t batch = 0;
    Nanos due{};
  };

  explicit SimBackend(const SimOptions& options = {});

  // The simulated job.
  /// The clock is this time plus all the time for which the host has waited.
  void set_time(Nanos time);
  /// The work finishes SimOptions::work_time from now, or when told to.
  Work queue_work(int device, Stream stream);
  bool finished(const Work& work) const;
  void finish(int device, Stream stream);
  void finish_all();
  /// At the end of a capture, gives its graph, which lives as long as the result is held.
  std::vector<std::shared_ptr<void>> set_capturing(int device, Stream stream, bool capturing);
  /// Queued work goes on, and the handle next names a new stream.
  void destroy_stream(int device, Stream stream);

  /// Over all devices. Pinned memory is not counted as held.
  Meter meter() const;
  /// The cost of removing every mapping but one of each page.
  Nanos owed_time() const;

  DeviceType type() const override { return options_.type; }
  int device_count() override { return options_.devices; }
  DeviceInfo describe(int device) override;
  int current_device() override { return 0; }
  Paging open(int device) override;
  Bytes free_memory(int device) override;
  void enable_peer(int device, int peer) override;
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
  std::string try_host_pages(const DevicePass& /*pass*/, int /*device*/) override { return ""; }
  PageHandle create_host_page(int device, Bytes size) override;
  Bytes available_on_host() override;
  /// Takes no time: the simulation has no model of the bus.
  void copy(const DevicePass& pass, int device, Address to, Address from, Bytes size,
            Direction direction) override;
  StreamKind stream_kind(Stream stream) const noexcept override;
  bool is_capturing(int device, Stream stream) override;
  StreamInfo describe_stream(const StreamPass& pass, int device, Stream stream) override;
  int stream_device(int device, Stream stream) override;
  bool is_idle(const StreamPass& pass, int device, Stream stream) override;
  Event create_event(int device) override;
  void destroy_event(int device, Event event) override;
  void record(int device, Event event, Stream stream) override;
  bool is_done(int device, Event event) override;
  void wait(const WaitPass& pass, int device, Event event) override;
  void synchronize(const DevicePass& pass, int device) override;
  bool wait_like_free(const WaitPass& pass, int device) override;
  std::uint64_t capture_id(int device, Stream stream) override;
  bool tie_to_graph(int device, Stream stream, const std::shared_ptr<void>& token) override;
  Nanos now() override;
  Nanos stopwatch() override;
  void sleep(Nanos duration) override;

 private:
  struct Queue {
    int device = 0;
    std::uint64_t batch = 0;  // work of earlier batches was told to finish
    Nanos due{};
    bool capturing = false;
    std::uint64_t id = 0;
    std::uint64_t capture = 0;
    std::vector<std::shared_ptr<void>> graph;
  };
  struct Page {
    Bytes size = 0;
    int mappings = 0;
    Address reservation = 0;  // where it was last mapped
    bool on_host = false;
  };
  struct Reservation {
    Bytes size = 0;
    Bytes released_inside = 0;
  };

  void charge(Call call);
  void take_memory(int device, Bytes size);
  void return_memory(int device, Bytes size);
  Address take_addresses(Bytes size);
  Address add_segment(Bytes size, Bytes held);
  void remove_segment(int device, Address base);
  std::size_t queue_of(int device, Stream stream);
  Work tail(std::size_t queue) const;
  Work live_tail(int device, Stream stream);
  bool reached(const Work& work) const;
  void wait_for(const Work& work);
  void wait_for_device(int device);
  Nanos clock() const { return time_ + meter_.waited; }

  const SimOptions options_;
  mutable Mutex mutex_;
  Meter meter_;
  Nanos time_{};
  std::vector<Bytes> held_;
  Address next_address_ = kTiB;
  std::uint64_t next_handle_ = 1;
  std::unordered_map<Address, Bytes> segments_;  // to the device memory that each holds
  std::map<Address, Reservation> reservations_;
  std::unordered_map<PageHandle, Page> pages_;
  std::map<Address, PageHandle> mappings_;
  std::vector<Queue> queues_;
  std::vector<std::size_t> orphans_;  // the queues of destroyed streams, to be used again
  std::uint64_t next_stream_id_ = 0;
  std::map<std::pair<int, Stream>, std::size_t> streams_;
  std::unordered_map<Event, Work> events_;
};

}  // namespace tally
