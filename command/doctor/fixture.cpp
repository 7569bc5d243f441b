#include "command/doctor/fixture.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "backends/cuda/cuda_backend.h"
#include "backends/hip/hip_backend.h"
#include "base/text.h"
#include "process/host/host_program.h"

namespace tally::doctor {
namespace {

constexpr Bytes kStaging = 128 * kMiB;

}  // namespace

std::shared_ptr<Backend> make_gpu_backend(DeviceType type) {
  return type == DeviceType::kCuda ? make_cuda_backend() : make_hip_backend();
}

Fixture::Fixture(Device device, const Settings& settings)
    : device_(device),
      backend_(make_gpu_backend(device.type)),
      executor_(device.type == DeviceType::kCuda ? make_cuda_executor() : make_hip_executor()),
      probe_(device.type == DeviceType::kCuda ? make_cuda_probe() : make_hip_probe()),
      allocator_(backend_, settings,
                 {.program = [] { return HostProgram{.exporter = find_exporter()}; }}),
      staging_(backend_->allocate_pinned(device.index, kStaging)) {
  probe_->prepare(device.index);
}

Queue Fixture::new_queue(int device) {
  if (device != device_.index) probe_->prepare(device);
  return {device, executor_->create_stream(device)};
}

Block Fixture::allocate(const Queue& queue, Bytes size, PoolId pool, Region region) {
  Request request{size, device_, queue.stream, 0, pool, queue.lifetime};
  request.region = region;
  return {allocator_.allocate(request), size};
}

// A seed differs from all earlier ones by more than a block has MiB, and from another process's.
void Fixture::fill(const Queue& queue, Block& block, Nanos delay) {
  block.seed = (static_cast<std::uint32_t>(getpid()) << 20) + (++fills_ << 12);
  probe_->queue(queue.device, queue.stream,
                {block.address, 0, block.size, block.seed, delay, queue.overlaps});
}

void Fixture::read(const Queue& queue, const Block& block, std::string_view what, Nanos delay) {
  if (block.size > kStaging - staged_) throw std::logic_error("a check reads too much at once");
  reads_.push_back({queue, block, what, staged_});
  probe_->queue(queue.device, queue.stream,
                {staging_ + staged_, block.address, block.size, 0, delay, queue.overlaps});
  staged_ += block.size;
}

void Fixture::verify_and_expect_again() {
  for (const Read& it : reads_) synchronize(it.queue);
  for (const Read& it : reads_) {
    for (Bytes offset = 0; offset < it.expected.size; offset += kMiB) {
      const auto expected = static_cast<std::uint32_t>(it.expected.seed + offset / kMiB);
      const std::span words(reinterpret_cast<const std::uint32_t*>(staging_ + it.offset + offset),
                            std::min(kMiB, it.expected.size - offset) / sizeof expected);
      const auto wrong =
          std::ranges::find_if(words, [expected](std::uint32_t word) { return word != expected; });
      if (wrong == words.end()) continue;
      const Bytes at = offset + static_cast<Bytes>(wrong - words.begin()) * sizeof expected;
      throw Error(Errc::kDriver, it.what, " has ", hex(*wrong), " at byte ", at, ", where ",
                  hex(expected), " was written");
    }
  }
  std::memset(reinterpret_cast<void*>(staging_), 0, staged_);
}

void Fixture::verify() {
  verify_and_expect_again();
  reads_.clear();
  staged_ = 0;
}

}  // namespace tally::doctor
