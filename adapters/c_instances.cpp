// Lock: a pool's mutex comes before that of NamedPools and the allocator's. Allocating takes none
// here.
#include <tallyalloc/instance.h>

#include <atomic>
#include <limits>
#include <memory>
#include <optional>
#include <thread>

#include "adapters/c_instance.h"
#include "allocator/peers.h"
#include "base/mutex.h"
#include "process/attribution.h"
#include "process/host/host_program.h"
#include "process/host/transports.h"
#include "process/process_allocator.h"

using namespace tally;

struct tally_pool {
  struct Capture {
    Stream stream;
    std::thread::id thread;
  };

  tally_allocator& owner;
  const Device device;
  const PoolName name;
  Mutex mutex;
  std::optional<Capture> capture TALLY_GUARDED_BY(mutex);
  /// Falls only when `mutex` has been unlocked after a capture, as the pool may go at once then.
  std::atomic<int> open_captures = 0;
};

namespace {

struct OwnParts {
  explicit OwnParts(Settings settings)
      : own_allocator(hosting_of_own_allocator(), std::move(settings)) {}

  Allocator own_allocator;
  NamedPools own_named_pools{own_allocator};
};

struct OwnInstance : OwnParts, tally_allocator {
  explicit OwnInstance(Settings settings)
      : OwnParts(std::move(settings)), tally_allocator{own_allocator, own_named_pools} {}
};

/// PyTorch names its pools by small numbers.
PoolName new_pool_name() {
  static std::atomic<std::uint64_t> count = 0;
  return {std::numeric_limits<std::uint64_t>::max(), ++count};
}

/// The handles up to cudaStreamPerThread and hipStreamPerThread do not name one thread's capture.
bool same_for_all_threads(Stream stream) {
  return static_cast<std::uintptr_t>(stream) > 2;
}

}  // namespace

tally_status tally_process_allocator(tally_allocator** allocator) {
  return guarded([&] {
    *not_null(allocator, "allocator") = nullptr;
    *allocator = &process_instance();
  });
}

tally_status tally_allocator_create(tally_allocator** allocator, const char* settings) {
  return guarded([&] {
    *not_null(allocator, "allocator") = nullptr;
    Settings inherited = Settings{}.with_environment();
    inherited.trace.clear();  // The file is the process-wide allocator's.
    *allocator = new OwnInstance(inherited.with(not_null(settings, "settings")));
  });
}

tally_status tally_allocator_destroy(tally_allocator* allocator) {
  if (allocator == nullptr) return TALLY_OK;
  return guarded([&] {
    if (allocator->is_process_wide) {
      throw Error(Errc::kInvalidArgument, "the process-wide allocator cannot be destroyed");
    }
    if (allocator->pools > 0) {
      throw Error(Errc::kInvalidArgument, "the allocator still has a pool; destroy that first");
    }
    delete static_cast<OwnInstance*>(allocator);
  });
}

tally_status tally_allocator_allocate(tally_allocator* allocator, void** pointer, size_t size,
                                      size_t alignment, int type, int index, void* stream) {
  return guarded_on(type, [&] {
    *not_null(pointer, "pointer") = nullptr;
    Request request{size, {type_of(type), index}, stream_of(stream), alignment};
    attribute(request);
    *pointer =
        reinterpret_cast<void*>(not_null(allocator, "allocator")->named_pools.allocate(request));
  });
}

tally_status tally_allocator_deallocate(tally_allocator* allocator, void* pointer, int type,
                                        int index, void* stream) {
  return guarded([&] {
    allocator_of(allocator).deallocate(
        address_of(pointer),
        stream == TALLY_OWN_STREAM ? std::nullopt : std::optional(stream_of(stream)),
        type == TALLY_ALL ? std::nullopt : std::optional(Device{type_of(type), index}));
  });
}

tally_status tally_allocator_record_stream(tally_allocator* allocator, void* pointer,
                                           void* stream) {
  return guarded([&] {
    const Address address = address_of(pointer);
    if (allocator_of(allocator).record_stream(address, stream_of(stream)) || address == 0) return;
    throw Error(Errc::kInvalidPointer, "cannot record a stream on ", hex(address),
                ": it is in no live block of this allocator");
  });
}

tally_status tally_allocator_reserve(tally_allocator* allocator, size_t size, int type, int index,
                                     void* stream) {
  return guarded_on(type, [&] {
    Allocator& owner = allocator_of(allocator);
    const Device device{type_of(type), index};
    if (size > 0) owner.device(device).reserve(size, stream_of(stream));
  });
}

tally_status tally_allocator_release(tally_allocator* allocator, int type, int index) {
  return guarded([&] { allocator_of(allocator).release(selection_of(type, index)); });
}

tally_status tally_allocator_trim(tally_allocator* allocator, int type, int index) {
  return guarded([&] {
    const Selection selection = selection_of(type, index);
    for (const auto& it : allocator_of(allocator).devices.all()) {
      if (selection.contains(it->device())) it->releases.trim();
    }
  });
}

tally_status tally_allocator_configure(tally_allocator* allocator, const char* settings) {
  return guarded(
      [&] { allocator_of(allocator).configuration.change(not_null(settings, "settings")); });
}

tally_status tally_allocator_enable_peer(tally_allocator* allocator, int type, int device,
                                         int peer) {
  return guarded([&] {
    enable_peer(allocator_of(allocator), {type_of(type), device}, {type_of(type), peer});
  });
}

tally_status tally_allocator_get_figures(tally_allocator* allocator, int type, int index,
                                         tally_figures* figures, size_t size) {
  return guarded([&] {
    const Snapshot now = allocator_of(allocator).ledger.snapshot();
    copy_figures(now.sum(selection_of(type, index)), figures, size);
  });
}

tally_status tally_pool_create(tally_pool** pool, tally_allocator* allocator, int type, int index) {
  return guarded_on(type, [&] {
    *not_null(pool, "pool") = nullptr;
    const Device device{type_of(type), index};
    if (!device.is_gpu()) {
      throw Error(Errc::kInvalidArgument, "a graph's pool has to be on a GPU, not on ",
                  to_string(device));
    }
    const PoolName name = new_pool_name();
    std::unique_ptr<tally_pool> made(
        new tally_pool{*not_null(allocator, "allocator"), device, name});
    allocator->named_pools.retain(device, name);
    allocator->allocator.device(device).pools.set_option(allocator->named_pools.id(device, name),
                                                         &PoolOptions::outlasts_launches, true);
    ++allocator->pools;
    *pool = made.release();
  });
}

tally_status tally_pool_destroy(tally_pool* pool) {
  if (pool == nullptr) return TALLY_OK;
  return guarded([&] {
    if (pool->open_captures > 0) {
      throw Error(Errc::kCapturing, "the pool cannot be destroyed before its capture has ended");
    }
    pool->owner.named_pools.release(pool->device, pool->name);
    --pool->owner.pools;
    delete pool;
  });
}

tally_status tally_pool_begin_capture(tally_pool* pool, void* stream) {
  return guarded([&] {
    not_null(pool, "pool");
    const MutexLock lock(pool->mutex);
    if (pool->capture) throw Error(Errc::kCapturing, "the pool is already in a capture");
    const tally_pool::Capture capture{stream_of(stream), std::this_thread::get_id()};
    const tally_allocator& owner = pool->owner;
    prepare_for_capture(owner.allocator, pool->device);
    owner.named_pools.begin(pool->device, pool->name, [capture](Stream other) {
      return std::this_thread::get_id() == capture.thread ||
             (other == capture.stream && same_for_all_threads(other));
    });
    // The pool's own reference outlasts the route.
    owner.named_pools.release(pool->device, pool->name);
    try {
      owner.allocator.device(pool->device)
          .captures.begin(capture.stream, owner.named_pools.life(pool->device, pool->name));
    } catch (const std::exception&) {
      owner.named_pools.end(pool->device, pool->name);
      throw;
    }
    pool->capture = capture;
    ++pool->open_captures;
  });
}

tally_status tally_pool_end_capture(tally_pool* pool) {
  return guarded([&] {
    Allocator& allocator = not_null(pool, "pool")->owner.allocator;
    const Device device = pool->device;
    Stream stream{};
    {
      const MutexLock lock(pool->mutex);
      if (!pool->capture || pool->capture->thread != std::this_thread::get_id()) {
        throw Error(Errc::kInvalidArgument, "this thread has begun no capture with the pool");
      }
      stream = pool->capture->stream;
      pool->owner.named_pools.end(device, pool->name);
      pool->capture.reset();
    }
    --pool->open_captures;
    // A deferred release runs now, and calls the user's callbacks.
    allocator.device(device).captures.end(stream);
  });
}
