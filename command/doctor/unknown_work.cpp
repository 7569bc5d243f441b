#include "command/doctor/unknown_work.h"

#include <thread>

#include "base/text.h"
#include "command/doctor/fixture.h"

namespace tally::doctor {
namespace {

/// With a stream that only this check names.
void release_beside_an_unknown_capture(Fixture& gpu, const Queue& own) {
  const Queue library = gpu.new_queue();
  Block written = gpu.allocate(own, kBlock);
  gpu.free(gpu.allocate(own, kBlock));
  gpu.probe().begin_capture(library.device, library.stream);
  gpu.fill(library, written);
  gpu.allocator().release();
  // A fence records on a stream whose capture has just begun, and then leaves the event alone.
  const Event event = gpu.backend().create_event(library.device);
  gpu.backend().record(library.device, event, library.stream);
  gpu.probe().end_capture(library.device, library.stream)();
  gpu.read(library, written, "a block of a graph that was captured beside a release");
  gpu.verify();
  gpu.free(written);
}

}  // namespace

Finding check_waits(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  const Queue own = gpu.new_queue();
  const Queue copier = gpu.new_queue();
  Block block = gpu.allocate(own, kBlock);
  gpu.fill(own, block);
  gpu.synchronize(own);
  gpu.read(copier, block, "a block that was released under an unknown stream's work", 5 * kBusy);
  gpu.free(block);
  gpu.allocator().release();
  if (!gpu.is_idle(copier)) {
    throw Error(Errc::kDriver, "a release did not wait for a stream that it does not know");
  }
  // On a full device it is pinned memory that is freed for the wait.
  Block other = gpu.allocate(own, kBlock);
  gpu.fill(copier, other, 5 * kBusy);
  Backend& backend = gpu.backend();
  const int device = gpu.device().index;
  backend.free_pinned(backend.demand_pass(device), device, backend.allocate_pinned(device, 1));
  if (!gpu.is_idle(copier))
    throw Error(Errc::kDriver, "freeing pinned memory did not wait for the device");
  gpu.verify();
  return {"a release waited for a stream that it does not know"};
}

Finding check_receive(const Subject& subject) {
  constexpr Nanos kReceive = std::chrono::seconds(2);
  Fixture gpu(subject.device, subject.settings);
  Allocator& allocator = gpu.allocator();
  const Queue own = gpu.new_queue();
  const Queue network = gpu.new_queue();
  Block inbox = gpu.allocate(own, kMiB);
  gpu.fill(network, inbox, kReceive);

  const Gaps gaps(gpu, own);
  gpu.free(gaps.first);
  gpu.free(gaps.second);
  gpu.free(gpu.allocate(own, 2 * kBlock));
  const PoolId pool = allocator.device(gpu.device()).pools.create();
  gpu.free(gpu.allocate(own, kBlock, pool));
  allocator.device(gpu.device()).pools.release(pool);
  // Old mappings are removed once the allocator's own stream has passed them.
  gpu.synchronize(own);
  for (int call = 0; call < 200; ++call) gpu.free(gpu.allocate(own, 512));
  if (gpu.is_idle(network)) {
    throw Error(Errc::kDriver, "an ordinary allocation or free waited for another stream's work");
  }
  gpu.synchronize(network);
  return {"no allocation or free waited for a stream that stayed busy"};
}

Finding check_library(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  const Queue queue = gpu.new_queue();
  release_beside_an_unknown_capture(gpu, queue);

  Block workspace = gpu.allocate(queue, kBlock);
  gpu.allocate(queue, kBlock);
  gpu.probe().begin_capture(queue.device, queue.stream);
  Block scratch = gpu.allocate(queue, kBlock);
  gpu.fill(queue, scratch);
  gpu.fill(queue, workspace);
  gpu.free(scratch);
  std::function<void()> replay = gpu.probe().end_capture(queue.device, queue.stream);
  gpu.free(workspace);

  const auto graph_lives = [&] { return gpu.backend().gate()->newest_graph(queue.device) > 0; };
  for (int round = 0; round < 2; ++round) {
    Block other = gpu.allocate(queue, 2 * kBlock);
    gpu.fill(queue, other);
    if (!graph_lives()) throw Error(Errc::kDriver, "the driver calls a living graph destroyed");
    replay();
    gpu.read(queue, other, "a block that was made after a library's capture");
    gpu.verify();
  }
  replay = nullptr;
  for (int nap = 0; nap < 50 && graph_lives(); ++nap) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return {concat("captures that nobody announced stayed valid, and kept their memory until ",
                 graph_lives() ? "a release" : "their graph was destroyed")};
}

}  // namespace tally::doctor
