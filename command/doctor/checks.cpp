#include "command/doctor/checks.h"

#include <array>

#include "allocator/pausing.h"
#include "allocator/peers.h"
#include "base/text.h"
#include "command/doctor/fixture.h"
#include "command/doctor/unknown_work.h"
#include "process/ipc/handles.h"

namespace tally::doctor {
namespace {

Finding skip(std::string why) {
  return {std::move(why), true};
}

Finding move_under_work(const Subject& subject, bool overlaps) {
  Fixture gpu(subject.device, subject.settings);
  if (!gpu.allocator().device(gpu.device()).views.mode().pages())
    return skip("segments have no pages to move");
  if (overlaps && !gpu.probe().can_overlap(gpu.device().index)) {
    return skip("the device has no programmatic dependent launch");
  }
  Queue queue = gpu.new_queue();
  queue.overlaps = overlaps;
  std::uint64_t moved_under_work = 0;
  for (int round = 0; round < 4; ++round) {
    Gaps gaps(gpu, queue);
    gpu.read(queue, gaps.first, "a block that was read before its pages moved", kBusy);
    gpu.read(queue, gaps.second, "a block that was read before its pages moved");
    // The last write at an old address comes just ahead of the first at the new one.
    gpu.fill(queue, round % 2 == 0 ? gaps.first : gaps.second, kBusy);
    gpu.free(gaps.first);
    gpu.free(gaps.second);
    const std::uint64_t before = gpu.tally().pages_moved;
    Block joined = gpu.allocate(queue, 2 * kBlock);
    gpu.fill(queue, joined);
    if (!gpu.is_idle(queue)) {
      moved_under_work += gpu.tally().pages_moved - before;
    }
    gpu.read(queue, joined, "a block made of moved pages");
    gpu.read(queue, gaps.between, "a block beside moved pages");
    gpu.read(queue, gaps.after, "a block beside moved pages");
    gpu.verify();
    for (const Block& block : {joined, gaps.between, gaps.after}) gpu.free(block);
    gpu.allocator().release();
  }
  const std::uint64_t moved = gpu.tally().pages_moved;
  if (moved == 0) return skip("these settings move no page under queued work");
  return {concat(count_of(moved, "page"), " moved, ", moved_under_work,
                 " of them under queued work, and all contents were right")};
}

Finding check_moves(const Subject& subject) {
  return move_under_work(subject, false);
}

Finding check_overlap(const Subject& subject) {
  return move_under_work(subject, true);
}

void pass_between(Fixture& gpu, const Queue& slow, const Queue& quick) {
  // A block that is freed under one stream's work must not go to the other yet.
  Block busy = gpu.allocate(slow, kBlock);
  gpu.fill(slow, busy);
  gpu.synchronize(slow);
  gpu.read(slow, busy, "a block that was freed under its stream's work", kBusy);
  gpu.free(busy);
  Block early = gpu.allocate(quick, kBlock);
  gpu.fill(quick, early);
  gpu.synchronize(quick);
  gpu.verify();

  // Now it has to, unless the host was so slow that it went there already.
  const Tally before = gpu.tally();
  Block late = gpu.allocate(quick, kBlock);
  if (before.cached() >= kBlock && gpu.tally().reserved > before.reserved) {
    throw Error(Errc::kDriver, "an idle stream's memory did not pass to another stream");
  }
  gpu.fill(quick, late);
  gpu.synchronize(quick);

  // A block that another stream is recorded on must wait for that one.
  gpu.read(slow, late, "a block that was freed under a recorded stream's work", kBusy);
  gpu.allocator().record_stream(late.address, slow.stream, slow.device, slow.lifetime);
  gpu.free(late);
  Block next = gpu.allocate(quick, kBlock);
  gpu.fill(quick, next);
  gpu.synchronize(quick);
  gpu.verify();
  gpu.free(early);
  gpu.free(next);
  gpu.allocator().release();
}

// Streams that may be destroyed get an event at each free, and the others a fence when needed.
Finding check_streams(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  for (const Lifetime lifetime : {Lifetime::kDurable, Lifetime::kUnknown}) {
    std::array queues{gpu.new_queue(), gpu.new_queue()};
    for (Queue& queue : queues) queue.lifetime = lifetime;
    pass_between(gpu, queues[0], queues[1]);
  }
  return {"memory passed between streams, and only after its work had ended"};
}

Finding check_release(const Subject& subject) {
  constexpr Bytes kCached = 8 * kBlock;
  Fixture gpu(subject.device, subject.settings);
  const Queue queue = gpu.new_queue();
  Bytes gained = 0;
  // Another process may take memory at the same moment, so one bad round proves nothing.
  for (int round = 0; round < 3; ++round) {
    Block block = gpu.allocate(queue, kCached);
    gpu.fill(queue, block);
    gpu.synchronize(queue);
    const Bytes free = gpu.backend().free_memory(queue.device);
    gpu.read(queue, block, "a block that was released under its work", kBusy);
    gpu.free(block);
    gpu.allocator().release();
    gained = excess(gpu.backend().free_memory(queue.device), free);
    gpu.verify();
    if (gained >= kCached - kCached / 16) break;
  }
  const std::string figures = concat("the driver's free memory rose by ", format_bytes(gained),
                                     " at a release of ", format_bytes(kCached));
  if (gained < kCached - kCached / 16) throw Error(Errc::kDriver, figures);
  return {figures};
}

Finding check_graphs(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  Allocator& allocator = gpu.allocator();
  const Queue queue = gpu.new_queue();
  Block ordinary = gpu.allocate(queue, kBlock);
  const Block idle = gpu.allocate(queue, kBlock);
  const PoolId pool = allocator.device(gpu.device()).pools.create();

  allocator.device(gpu.device()).captures.begin(queue.stream);
  gpu.probe().begin_capture(queue.device, queue.stream);
  for (int use = 0; use < 2; ++use) {
    Block scratch = gpu.allocate(queue, kBlock, pool);
    gpu.fill(queue, scratch);
    gpu.read(queue, scratch, "a block of a graph's pool");
    gpu.free(scratch);
  }
  gpu.fill(queue, ordinary);
  gpu.read(queue, ordinary, "a block that a graph writes");
  gpu.free(idle);
  allocator.release();
  const std::function<void()> replay = gpu.probe().end_capture(queue.device, queue.stream);
  allocator.device(gpu.device()).captures.end(queue.stream);

  for (Bytes size = kBlock; size <= 3 * kBlock; size += kBlock) {
    Block other = gpu.allocate(queue, size);
    gpu.fill(queue, other);
    gpu.fill(queue, ordinary);
    gpu.free(other);
    allocator.release();
    replay();
    gpu.verify_and_expect_again();
  }
  return {"a graph replayed correctly after other allocations and releases"};
}

void receive_block(const Subject& subject, const Channel& sender) {
  const Json offer = sender.receive(subject.deadline);
  Fixture gpu(subject.device, subject.settings);
  const Queue queue = gpu.new_queue();
  const std::shared_ptr<void> mapping =
      ipc::open_handle(gpu.allocator(), gpu.device(), offer.at("handle").get<std::string>());
  Block block{reinterpret_cast<Address>(mapping.get()) + offer.at("offset").get<Bytes>(), kBlock,
              offer.at("seed")};
  gpu.read(queue, block, "a block from another process");
  gpu.fill(queue, block);
  gpu.verify();
  sender.send({{"seed", block.seed}});
}

Finding check_processes(const Subject& subject) {
  Child receiver([&](const Channel& sender) { receive_block(subject, sender); });
  Fixture gpu(subject.device, subject.settings);
  const Queue queue = gpu.new_queue();
  gpu.allocate(queue, kMiB);  // so that the next does not start a page
  Block block = gpu.allocate(queue, kBlock);
  gpu.fill(queue, block);
  gpu.synchronize(queue);
  const Export exported = export_block(gpu.allocator(), block.address);
  receiver.send({{"handle", ipc::handle_of(gpu.allocator(), exported)},
                 {"offset", exported.offset},
                 {"seed", block.seed}});
  block.seed = receiver.receive(subject.deadline).at("seed");
  receiver.expect_clean_exit(subject.deadline);
  gpu.read(queue, block, "a block that another process wrote");
  gpu.verify();
  return {"another process read a block and wrote to it"};
}

Finding check_peers(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  if (gpu.backend().device_count() == 1) return skip("only one GPU is visible");
  const Queue own = gpu.new_queue();
  Gaps gaps(gpu, own);
  gpu.synchronize(own);
  std::vector<Queue> peers;
  for (int peer = 0; peer < gpu.backend().device_count(); ++peer) {
    if (peer == own.device) continue;
    try {
      // On CUDA as an extension does it, with no word to the allocator. The next miss finds out.
      gpu.device().type == DeviceType::kCuda
          ? gpu.backend().enable_peer(peer, own.device)
          : enable_peer(gpu.allocator(), {gpu.device().type, peer}, gpu.device());
      peers.push_back(gpu.new_queue(peer));
    } catch (const Error& error) {
      if (error.code() != Errc::kInvalidArgument) throw;
    }
  }
  if (peers.empty()) return skip("no other GPU has peer access to this one");

  gpu.free(gaps.first);
  gpu.free(gaps.second);
  Block joined = gpu.allocate(own, 2 * kBlock);
  Block later = gpu.allocate(own, 2 * kBlock);
  for (const Queue& peer : peers) {
    gpu.fill(own, joined);
    gpu.synchronize(own);
    gpu.read(peer, gaps.between, "an older block that a peer read");
    gpu.read(peer, joined, "a newer block that a peer read");
    gpu.fill(peer, later);
    gpu.verify();
    gpu.read(own, later, "a block that a peer wrote");
    gpu.verify();
  }
  return {concat(count_of(peers.size(), "peer"), " read and wrote old and new blocks")};
}

Finding check_pause(const Subject& subject) {
  static const std::string kRegion = "doctor";
  Fixture gpu(subject.device, subject.settings);
  Allocator& allocator = gpu.allocator();
  if (!allocator.device(gpu.device()).views.mode().pages())
    return skip("segments cannot be paused");
  const Queue queue = gpu.new_queue();
  Block kept = gpu.allocate(queue, 3 * kBlock, PoolId::kNone, &kRegion);
  Block written = gpu.allocate(queue, kBlock, PoolId::kNone, &kRegion);
  allocator.device(gpu.device()).captures.begin(queue.stream);
  gpu.probe().begin_capture(queue.device, queue.stream);
  gpu.fill(queue, written);
  const std::function<void()> replay = gpu.probe().end_capture(queue.device, queue.stream);
  allocator.device(gpu.device()).captures.end(queue.stream);

  const Bytes expected = kept.size + written.size - kBlock / 2;
  Bytes gained = 0;
  // As at a release, one bad round proves nothing.
  for (int round = 0; round < 3 && gained < expected; ++round) {
    const Bytes free = gpu.backend().free_memory(queue.device);
    gpu.fill(queue, kept, kBusy);
    pause(allocator, &kRegion, true);
    gained = excess(gpu.backend().free_memory(queue.device), free);
    resume(allocator, &kRegion);
    replay();
    gpu.read(queue, kept, "a block that was paused and resumed");
    gpu.read(queue, written, "a block that a graph wrote after a resume");
    gpu.verify();
  }
  const std::string figures = concat("the driver's free memory rose by ", format_bytes(gained),
                                     " at a pause of ", format_bytes(kept.size + written.size));
  if (gained < expected) throw Error(Errc::kDriver, figures);
  return {concat(figures, ", and contents and a graph outlasted it")};
}

Finding check_overflow(const Subject& subject) {
  Fixture gpu(subject.device, subject.settings);
  Allocator& allocator = gpu.allocator();
  if (!allocator.device(gpu.device()).views.mode().pages()) return skip("overflow needs pages");
  if (std::string fault = gpu.backend().try_host_pages(
          gpu.backend().demand_pass(gpu.device().index), gpu.device().index);
      !fault.empty()) {
    return skip(std::move(fault));
  }
  allocator.configuration.change(concat("limit=", 2 * kBlock, ",overflow=", 2 * kBlock));
  const Queue queue = gpu.new_queue();
  const Block filler = gpu.allocate(queue, 2 * kBlock);
  Block spike = gpu.allocate(queue, kBlock);
  gpu.fill(queue, spike);
  gpu.read(queue, spike, "a block in host pages");
  gpu.fill(queue, spike, kBusy);
  gpu.free(filler);
  if (bring_back(allocator) != spike.size) {
    throw Error(Errc::kDriver, "a block did not go to the host and come back");
  }
  gpu.read(queue, spike, "a block that was brought back from host pages");
  gpu.verify();
  return {"kernels used a block in host pages, and it came back with its contents"};
}

}  // namespace

std::span<const Check> all_checks() {
  static constexpr std::array<Check, 12> kChecks{{{"moves", check_moves},
                                                  {"overlap", check_overlap},
                                                  {"streams", check_streams},
                                                  {"release", check_release},
                                                  {"waits", check_waits},
                                                  {"receive", check_receive},
                                                  {"graphs", check_graphs},
                                                  {"library", check_library},
                                                  {"processes", check_processes},
                                                  {"peers", check_peers},
                                                  {"pause", check_pause},
                                                  {"overflow", check_overflow}}};
  return kChecks;
}

}  // namespace tally::doctor
