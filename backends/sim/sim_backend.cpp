#include "backends/sim/sim_backend.h"

#include <algorithm>
#include <iterator>

#include "base/text.h"

namespace tally {
namespace {

using namespace std::chrono_literals;
constexpr Bytes kGranularity = 2 * kMiB;
constexpr Bytes kLargestReservation = 64 * kTiB;

void require(bool holds, std::string_view otherwise) {
  if (!holds) throw Error(Errc::kDriver, "simulated device: ", otherwise);
}

template <typename Map>
auto& entry(Map& map, typename Map::key_type key) {
  const auto found = map.find(key);
  require(found != map.end(), "unknown handle or address");
  return found->second;
}

bool is_granular(Bytes size) {
  return size > 0 && size % kGranularity == 0;
}

}  // namespace

SimBackend::SimBackend(const SimOptions& options)
    : options_(options), held_(static_cast<std::size_t>(options.devices)) {
  queue_of(0, Stream::kDefault);  // what an event that was never recorded points into
}

void SimBackend::set_time(Nanos time) {
  const MutexLock lock(mutex_);
  time_ = std::max(time_, time);
}

SimBackend::Work SimBackend::queue_work(int device, Stream stream) {
  const MutexLock lock(mutex_);
  const std::size_t queue = queue_of(device, stream);
  queues_[queue].due = clock() + options_.work_time;
  return tail(queue);
}

bool SimBackend::finished(const Work& work) const {
  const MutexLock lock(mutex_);
  return reached(work);
}

void SimBackend::finish(int device, Stream stream) {
  const MutexLock lock(mutex_);
  Queue& queue = queues_[queue_of(device, stream)];
  ++queue.batch;
  queue.due = {};
}

void SimBackend::finish_all() {
  const MutexLock lock(mutex_);
  for (Queue& queue : queues_) {
    ++queue.batch;
    queue.due = {};
  }
}

std::vector<std::shared_ptr<void>> SimBackend::set_capturing(int device, Stream stream,
                                                             bool capturing) {
  const MutexLock lock(mutex_);
  Queue& queue = queues_[queue_of(device, stream)];
  queue.capturing = capturing;
  queue.capture = capturing ? next_handle_++ : 0;
  return std::exchange(queue.graph, {});
}

std::uint64_t SimBackend::capture_id(int device, Stream stream) {
  const MutexLock lock(mutex_);
  return queues_[queue_of(device, stream)].capture;
}

bool SimBackend::tie_to_graph(int device, Stream stream, const std::shared_ptr<void>& token) {
  const MutexLock lock(mutex_);
  Queue& queue = queues_[queue_of(device, stream)];
  if (queue.capturing) queue.graph.push_back(token);
  return queue.capturing;
}

void SimBackend::destroy_stream(int device, Stream stream) {
  const MutexLock lock(mutex_);
  if (const auto gone = streams_.extract({device, stream})) orphans_.push_back(gone.mapped());
}

Meter SimBackend::meter() const {
  const MutexLock lock(mutex_);
  return meter_;
}

Nanos SimBackend::owed_time() const {
  const MutexLock lock(mutex_);
  Nanos owed{};
  for (const auto& [handle, page] : pages_) {
    owed += std::max(page.mappings - 1, 0) * options_.prices.of(Call::kUnmap);
  }
  return owed;
}

DeviceInfo SimBackend::describe(int /*device*/) {
  return {.name = "simulated GPU", .memory = options_.memory, .integrated = options_.integrated};
}

Paging SimBackend::open(int /*device*/) {
  return {.granularity = kGranularity,
          .advised = !options_.pages_outlive_release,
          .note = options_.pages_outlive_release
                      ? "the driver keeps released pages until their address range is freed"
                      : ""};
}

Bytes SimBackend::free_memory(int device) {
  const MutexLock lock(mutex_);
  return options_.memory - held_.at(static_cast<std::size_t>(device));
}

void SimBackend::enable_peer(int device, int peer) {
  require(std::max(device, peer) < options_.devices, "no such peer");
}

Address SimBackend::allocate_segment(int device, Bytes size) {
  const MutexLock lock(mutex_);
  const Bytes held = round_up(size, kGranularity);
  take_memory(device, held);
  return add_segment(size, held);
}

void SimBackend::free_segment(const WaitPass& /*pass*/, int device, Address base) {
  const MutexLock lock(mutex_);
  remove_segment(device, base);
}

Address SimBackend::allocate_pinned(int /*device*/, Bytes size) {
  const MutexLock lock(mutex_);
  return add_segment(size, 0);
}

void SimBackend::free_pinned(const WaitPass& pass, int device, Address base) {
  free_segment(pass, device, base);
}

Address SimBackend::reserve(int /*device*/, Bytes size) {
  const MutexLock lock(mutex_);
  require(is_granular(size), "a reservation is a multiple of the granularity");
  if (size > kLargestReservation) throw Error(Errc::kOutOfMemory, "out of simulated addresses");
  charge(Call::kReserve);
  const Address base = take_addresses(size);
  reservations_[base] = {size};
  return base;
}

void SimBackend::unreserve(int device, Address base, Bytes size) {
  const MutexLock lock(mutex_);
  const Reservation reservation = entry(reservations_, base);
  require(reservation.size == size, "a reservation is freed whole");
  require(mappings_.lower_bound(base) == mappings_.lower_bound(base + size),
          "the reservation still has a mapping");
  charge(Call::kUnreserve);
  return_memory(device, reservation.released_inside);
  reservations_.erase(base);
}

PageHandle SimBackend::create_page(int device, Bytes size) {
  const MutexLock lock(mutex_);
  require(is_granular(size), "a page is a multiple of the granularity");
  take_memory(device, size);
  charge(Call::kCreate);
  const PageHandle page{next_handle_++};
  pages_[page] = {size};
  return page;
}

PageHandle SimBackend::create_host_page(int /*device*/, Bytes size) {
  const MutexLock lock(mutex_);
  require(is_granular(size), "a page is a multiple of the granularity");
  meter_.hold_on_host(size);
  meter_.add(Call::kCreate, options_.prices.of_host_page(size));
  const PageHandle page{next_handle_++};
  pages_[page] = {.size = size, .on_host = true};
  return page;
}

Bytes SimBackend::available_on_host() {
  const MutexLock lock(mutex_);
  return excess(options_.host_memory, meter_.on_host + (options_.integrated ? meter_.held : 0));
}

void SimBackend::copy(const DevicePass& /*pass*/, int /*device*/, Address to, Address from,
                      Bytes size, Direction direction) {
  const MutexLock lock(mutex_);
  const auto require_mapped = [&](Address start) {
    for (Address at = start; at < start + size;) {
      const auto after = mappings_.upper_bound(at);
      require(after != mappings_.begin(), "a copy touches unmapped addresses");
      const Address end = std::prev(after)->first + pages_[std::prev(after)->second].size;
      require(std::exchange(at, end) < end, "a copy touches unmapped addresses");
    }
  };
  if (direction != Direction::kToPinned) require_mapped(to);
  if (direction != Direction::kFromPinned) require_mapped(from);
}

void SimBackend::release_page(int device, PageHandle page) {
  const MutexLock lock(mutex_);
  const Page released = entry(pages_, page);
  require(released.mappings == 0, "the page is still mapped");
  charge(Call::kRelease);
  const auto keeper = reservations_.find(released.reservation);
  if (released.on_host) {
    meter_.on_host -= released.size;
  } else if (options_.pages_outlive_release && keeper != reservations_.end()) {
    keeper->second.released_inside += released.size;
  } else {
    return_memory(device, released.size);
  }
  pages_.erase(page);
}

void SimBackend::map(int /*device*/, Address address, Bytes size, PageHandle page) {
  const MutexLock lock(mutex_);
  Page& mapped = entry(pages_, page);
  require(mapped.size == size && is_granular(address), "a page is mapped whole and aligned");
  auto home = reservations_.upper_bound(address);
  require(home != reservations_.begin(), "the address is not reserved");
  --home;
  require(address + size <= home->first + home->second.size, "the address is not reserved");
  if (const auto after = mappings_.lower_bound(address + size); after != mappings_.begin()) {
    const auto& [start, other] = *std::prev(after);
    require(start + pages_[other].size <= address, "the address is already mapped");
  }
  charge(Call::kMap);
  mappings_[address] = page;
  ++mapped.mappings;
  mapped.reservation = home->first;
}

void SimBackend::grant(int /*device*/, Address address, Bytes size,
                       std::span<const int> /*accessors*/) {
  const MutexLock lock(mutex_);
  Address at = address;
  int handles = 0;
  for (; at < address + size; ++handles) at += pages_[entry(mappings_, at)].size;
  require(at == address + size, "access is granted to whole mappings");
  while (handles-- > 0) charge(Call::kSetAccess);
}

void SimBackend::unmap(int /*device*/, Address address, Bytes size, PageHandle page) {
  const MutexLock lock(mutex_);
  require(entry(mappings_, address) == page && pages_[page].size == size,
          "a mapping is removed whole");
  charge(Call::kUnmap);
  mappings_.erase(address);
  --pages_[page].mappings;
}

StreamKind SimBackend::stream_kind(Stream stream) const noexcept {
  return stream == Stream::kDefault ? StreamKind::kDefault : StreamKind::kCreated;
}

bool SimBackend::is_capturing(int device, Stream stream) {
  const MutexLock lock(mutex_);
  charge(Call::kStreamIdentify);
  return queues_[queue_of(device, stream)].capturing && stream != Stream::kDefault;
}

StreamInfo SimBackend::describe_stream(const StreamPass& /*pass*/, int device, Stream stream) {
  const MutexLock lock(mutex_);
  charge(Call::kStreamIdentify);
  const std::size_t queue = queue_of(device, stream);
  if (stream == Stream::kDefault) return {};
  const bool capturing = queues_[queue].capturing;
  return {capturing, capturing ? 0 : queues_[queue].id};
}

int SimBackend::stream_device(int device, Stream stream) {
  const MutexLock lock(mutex_);
  return queues_[queue_of(device, stream)].device;
}

bool SimBackend::is_idle(const StreamPass& /*pass*/, int device, Stream stream) {
  const MutexLock lock(mutex_);
  charge(Call::kStreamQuery);
  return reached(live_tail(device, stream));
}

Event SimBackend::create_event(int /*device*/) {
  const MutexLock lock(mutex_);
  const Event event{next_handle_++};
  events_[event] = {};
  return event;
}

void SimBackend::destroy_event(int /*device*/, Event event) {
  const MutexLock lock(mutex_);
  require(events_.erase(event) == 1, "unknown event");
}

void SimBackend::record(int device, Event event, Stream stream) {
  const MutexLock lock(mutex_);
  entry(events_, event) = live_tail(device, stream);
  charge(Call::kEventRecord);
}

bool SimBackend::is_done(int /*device*/, Event event) {
  const MutexLock lock(mutex_);
  charge(Call::kEventQuery);
  return reached(entry(events_, event));
}

void SimBackend::wait(const WaitPass& /*pass*/, int /*device*/, Event event) {
  const MutexLock lock(mutex_);
  charge(Call::kEventWait);
  wait_for(entry(events_, event));
}

Nanos SimBackend::now() {
  const MutexLock lock(mutex_);
  return clock();
}

Nanos SimBackend::stopwatch() {
  const MutexLock lock(mutex_);
  return clock() + meter_.driver_time;
}

void SimBackend::sleep(Nanos duration) {
  const MutexLock lock(mutex_);
  meter_.waited += duration;
}

void SimBackend::charge(Call call) {
  meter_.add(call, options_.prices.of(call));
}

void SimBackend::take_memory(int device, Bytes size) {
  Bytes& held = held_.at(static_cast<std::size_t>(device));
  if (size > options_.memory - held) throw Error(Errc::kOutOfMemory, "the simulated GPU is full");
  held += size;
  meter_.hold(size);
}

void SimBackend::return_memory(int device, Bytes size) {
  held_.at(static_cast<std::size_t>(device)) -= size;
  meter_.held -= size;
}

Address SimBackend::take_addresses(Bytes size) {
  return std::exchange(next_address_, next_address_ + round_up(size, kGranularity));
}

Address SimBackend::add_segment(Bytes size, Bytes held) {
  charge(Call::kMalloc);
  const Address base = take_addresses(size);
  segments_[base] = held;
  return base;
}

void SimBackend::synchronize(const DevicePass& /*pass*/, int device) {
  const MutexLock lock(mutex_);
  for (const Queue& queue : queues_) {
    require(queue.device != device || !queue.capturing, "a capturing device cannot be waited for");
  }
  wait_for_device(device);
}

bool SimBackend::wait_like_free(const WaitPass& /*pass*/, int device) {
  const MutexLock lock(mutex_);
  wait_for_device(device);
  meter_.driver_time += options_.prices.of(Call::kMalloc) + options_.prices.of(Call::kFree);
  return true;
}

void SimBackend::wait_for_device(int device) {
  for (std::size_t queue = 0; queue < queues_.size(); ++queue) {
    if (queues_[queue].device == device) wait_for(tail(queue));
  }
}

void SimBackend::remove_segment(int device, Address base) {
  const Bytes held = entry(segments_, base);
  wait_for_device(device);
  charge(Call::kFree);
  return_memory(device, held);
  segments_.erase(base);
}

std::size_t SimBackend::queue_of(int device, Stream stream) {
  const auto [found, added] = streams_.try_emplace({device, stream}, queues_.size());
  if (!added) return found->second;
  const auto idle = std::ranges::find_if(orphans_, [this](auto it) { return reached(tail(it)); });
  if (idle == orphans_.end()) {
    queues_.emplace_back();
  } else {
    found->second = *idle;
    orphans_.erase(idle);
  }
  Queue& queue = queues_[found->second];
  queue = {.device = device, .batch = queue.batch + 1, .id = next_stream_id_++};
  return found->second;
}

SimBackend::Work SimBackend::tail(std::size_t queue) const {
  return {queue, queues_[queue].batch, queues_[queue].due};
}

SimBackend::Work SimBackend::live_tail(int device, Stream stream) {
  const std::size_t queue = queue_of(device, stream);
  require(!queues_[queue].capturing, "the stream is capturing");
  return tail(queue);
}

bool SimBackend::reached(const Work& work) const {
  return work.batch < queues_[work.queue].batch || work.due <= clock();
}

void SimBackend::wait_for(const Work& work) {
  if (!reached(work)) meter_.waited += work.due - clock();
}

}  // namespace tally
