#include "command/peers/runtime.h"

#include <dlfcn.h>

namespace tally {
namespace {

constexpr Bytes kChunk = 2 * kMiB;

thread_local Runtime* current = nullptr;

// cudaError_t, which is spelled out so that plugins work in a build without CUDA's headers.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kMemoryAllocation = 2,
  kNoDevice = 100,
  kNotReady = 600,
};

void* real_function(const char* name) {
  for (const char* soname : {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}) {
    if (void* const library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD)) return dlsym(library, name);
  }
  return nullptr;
}

/// Runs `body` on the thread's Runtime, or without one calls the real function `name`.
template <typename Body, typename... Args>
int serve(const char* name, Body body, Args... args) {
  if (current == nullptr) {
    static const auto real = reinterpret_cast<int (*)(Args...)>(real_function(name));
    return real != nullptr ? real(args...) : kNoDevice;
  }
  try {
    if constexpr (std::is_void_v<decltype(body(*current))>) {
      body(*current);
      return kSuccess;
    } else {
      return body(*current);
    }
  } catch (const Error& error) {
    return current->last_error =
               error.code() == Errc::kOutOfMemory ? kMemoryAllocation : kInvalidValue;
  }
}

int query(bool done) {
  return done ? kSuccess : kNotReady;
}

}  // namespace

Runtime::Runtime(ReplayMachine& on, Bytes limit)
    : machine(on), backend(*on.backend()), limit_(limit) {
  current = this;
}

Runtime::~Runtime() {
  current = nullptr;
}

Bytes Runtime::capacity() const {
  return std::min(limit_, backend.describe(device).memory);
}

Bytes Runtime::room() const {
  return excess(capacity(), held_.contains(device) ? held_.at(device) : 0);
}

Address Runtime::allocate(Bytes size) {
  if (size == 0) return 0;
  if (size < kChunk && machine.simulated()) return pack(round_up(size, 512));
  const Address base = allocate_segment(size);
  segments_[base].blocks = 1;
  return base;
}

Address Runtime::allocate_segment(Bytes size) {
  ++refusals_;
  const Bytes held = machine.simulated() && size <= room() ? round_up(size, kChunk) : size;
  if (held > room()) throw Error(Errc::kOutOfMemory, "over the limit");
  const Nanos before = machine.meter().driver_time;
  const Address base = backend.allocate_segment(device, held);
  call_cost_ = machine.meter().driver_time - before;
  --refusals_;
  held_[device] += held;
  segments_[base] = {device, held};
  return base;
}

Address Runtime::pack(Bytes size) {
  const auto vacant = vacant_.lower_bound({device, size, 0});
  Address address = 0;
  ++packed_allocations_;
  if (vacant != vacant_.end() && *vacant == std::tuple(device, size, std::get<2>(*vacant))) {
    address = std::get<2>(vacant_.extract(vacant).value());
  } else {
    const auto tail = tails_.lower_bound({device, size, 0});
    const bool fits = tail != tails_.end() && std::get<0>(*tail) == device;
    if (!fits) --packed_allocations_;
    const Address base =
        fits ? std::get<2>(tails_.extract(tail).value()) : allocate_segment(kChunk);
    Bytes& used = segments_[base].used;
    address = base + std::exchange(used, used + size);
    tails_.emplace(device, kChunk - used, base);
    slots_[address] = size;
  }
  ++std::prev(segments_.upper_bound(address))->second.blocks;
  return address;
}

void Runtime::free(Address address) {
  if (address == 0) return;
  if (!holds(address)) throw Error(Errc::kInvalidPointer, "not from cudaMalloc");
  auto& [key, segment] = *std::prev(segments_.upper_bound(address));
  const Address base = key;
  const auto slot = slots_.find(address);
  if (slot == slots_.end() ? address != base
                           : !vacant_.emplace(segment.device, slot->second, address).second) {
    throw Error(Errc::kInvalidPointer, "not a live block");
  }
  if (--segment.blocks > 0) {
    ++packed_frees_;
    return;
  }
  for (auto it = slots_.lower_bound(base); it != slots_.end() && it->first < base + segment.size;) {
    vacant_.erase({segment.device, it->second, it->first});
    it = slots_.erase(it);
  }
  backend.free_segment(backend.demand_pass(segment.device), segment.device, base);
  held_[segment.device] -= segment.size;
  tails_.erase({segment.device, kChunk - segment.used, base});
  segments_.erase(base);
}

bool Runtime::holds(Address address) const {
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return false;
  const auto& [base, segment] = *std::prev(after);
  return address < base + segment.size;
}

void Runtime::amend(Meter& meter) const {
  meter.calls[static_cast<std::size_t>(Call::kMalloc)] += packed_allocations_;
  meter.calls[static_cast<std::size_t>(Call::kFree)] += packed_frees_;
  meter.driver_time += call_cost_ * (packed_allocations_ + packed_frees_);
}

}  // namespace tally

using tally::Address;
using tally::Event;
using tally::Runtime;
using tally::serve;
using tally::Stream;

#pragma GCC visibility push(default)
extern "C" {

int cudaMalloc(Address* address, std::size_t size) {
  return serve(__func__, [=](Runtime& it) { *address = it.allocate(size); }, address, size);
}

int cudaMallocManaged(Address* address, std::size_t size, unsigned flags) {
  return serve(__func__, [=](Runtime& it) { *address = it.allocate(size); }, address, size, flags);
}

int cudaFree(Address address) {
  return serve(__func__, [=](Runtime& it) { it.free(address); }, address);
}

int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const auto body = [=](Runtime& it) {
    *free = it.room();
    *total = it.capacity();
  };
  return serve(__func__, body, free, total);
}

int cudaGetDevice(int* device) {
  return serve(__func__, [=](Runtime& it) { *device = it.device; }, device);
}

int cudaSetDevice(int device) {
  const auto body = [=](Runtime& it) {
    if (device < 0 || device >= it.backend.device_count())
      return it.last_error = tally::kInvalidValue;
    it.device = device;
    return int{tally::kSuccess};
  };
  return serve(__func__, body, device);
}

int cudaGetDeviceCount(int* count) {
  return serve(__func__, [=](Runtime& it) { *count = it.backend.device_count(); }, count);
}

int cudaGetLastError() {
  return serve(__func__, [](Runtime& it) { return std::exchange(it.last_error, 0); });
}

int cudaPeekAtLastError() {
  return serve(__func__, [](Runtime& it) { return it.last_error; });
}

int cudaEventCreateWithFlags(Event* event, unsigned flags) {
  const auto body = [=](Runtime& it) { *event = it.backend.create_event(it.device); };
  return serve(__func__, body, event, flags);
}

int cudaEventCreate(Event* event) {
  return cudaEventCreateWithFlags(event, 0);
}

int cudaEventDestroy(Event event) {
  return serve(__func__, [=](Runtime& it) { it.backend.destroy_event(it.device, event); }, event);
}

int cudaEventRecord(Event event, Stream stream) {
  const auto body = [=](Runtime& it) { it.backend.record(it.device, event, stream); };
  return serve(__func__, body, event, stream);
}

int cudaEventQuery(Event event) {
  const auto body = [=](Runtime& it) { return tally::query(it.backend.is_done(it.device, event)); };
  return serve(__func__, body, event);
}

int cudaEventSynchronize(Event event) {
  return serve(
      __func__,
      [=](Runtime& it) { it.backend.wait(it.backend.demand_pass(it.device), it.device, event); },
      event);
}

// A replay's streams run nothing that depends on this order.
int cudaStreamWaitEvent(Stream stream, Event event, unsigned flags) {
  return serve(__func__, [](Runtime& /*runtime*/) {}, stream, event, flags);
}

int cudaStreamQuery(Stream stream) {
  const auto body = [=](Runtime& it) {
    return tally::query(it.backend.is_idle(tally::Gate::to_ask_own(), it.device, stream));
  };
  return serve(__func__, body, stream);
}

int cudaStreamSynchronize(Stream stream) {
  const auto body = [=](Runtime& it) {
    const Event event = it.backend.create_event(it.device);
    it.backend.record(it.device, event, stream);
    it.backend.wait(it.backend.demand_pass(it.device), it.device, event);
    it.backend.destroy_event(it.device, event);
  };
  return serve(__func__, body, stream);
}

int cudaDeviceSynchronize() {
  return serve(__func__, [](Runtime& it) { it.machine.finish_work(); });
}

}  // extern "C"
#pragma GCC visibility pop
