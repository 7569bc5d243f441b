// Everything that reset() drops, and the operations that one part of the stand-in needs of another.
// Invariant: State::captures alone keeps a capture alive, so ending one releases all its streams.
// Lock: the caller holds the stand-in's lock. wait_for() and ask() give it up, and after that only
// references to devices are still good.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "tests/stand_in/control.h"
#include "tests/stand_in/exchange.h"
#include "tests/stand_in/gate.h"
#include "tests/stand_in/memory.h"
#include "tests/stand_in/timeline.h"

namespace stand_in::detail {

struct Thread;

struct Capture {
  std::uint64_t origin;  // the stream that began it
  const Thread* thread;
  CUstreamCaptureMode mode;
  bool invalid = false;
  std::map<int, bool> devices;  // where it has streams, and whether one of them is blocking
  Timeline timeline;
  std::uint64_t id = fresh_id();
  // Each node that has been captured, with those that it depends on.
  std::map<CUgraphNode, std::vector<CUgraphNode>> nodes{};
  std::vector<std::shared_ptr<void>> user_objects{};
  CUgraph graph = fresh_handle<CUgraph>();  // alive once the capture has ended well
};

enum class StreamKind { kLegacy, kBlocking, kNonBlocking };

struct Stream {
  std::uint64_t id = 0;
  int device = 0;
  StreamKind kind = StreamKind::kBlocking;
  Clock clock;
  std::weak_ptr<Capture> capture;
  Clock captured;  // on the capture's timeline
  int priority = 0;
  CUcontext green = nullptr;        // the green context that it belongs to, if any
  std::vector<CUgraphNode> tail{};  // the nodes that its next captured work depends on
  std::uint64_t overlap_from = 0;   // its next kernel may overlap the work from this number on
};

struct Event {
  int device = 0;
  enum { kUnrecorded, kRecorded, kCaptured } status = kUnrecorded;
  Clock clock;  // on the capture's timeline while kCaptured
  std::weak_ptr<Capture> capture;
  unsigned int flags = 0;
  std::chrono::steady_clock::time_point recorded_at;
  std::optional<Remote> remote;  // if opened from an IPC handle; its owner then has the clock
  CUcontext green = nullptr;
  std::vector<CUgraphNode> tail{};  // its stream's, while kCaptured
};

// A share of a device. It has the primary context's memory, and a default stream of its own that
// nothing orders with the primary one.
struct Green {
  Stream legacy;
  bool destroyed = false;
};

struct Module {
  int device = 0;
  std::string text;
};

// A device and its primary context.
struct Device {
  CUcontext context = nullptr;   // null until first retained
  std::uint64_t context_id = 0;  // 0 while there is no context
  int retains = 0;
  bool retained_by_runtime = false;
  std::set<int> peers;  // whose segments this device may touch
  Stream legacy;
  Clock blocking_work;  // what the legacy stream has to wait for
  Clock all_work;
};

struct Context {
  int device = 0;
  CUcontext green = nullptr;  // null for the primary context
  bool operator==(const Context&) const = default;
};

struct Thread {
  std::vector<Context> contexts;  // a stack
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::map<int, Stream> streams;  // the per-thread stream of each device
};

struct State {
  explicit State(const Config& chosen)
      : config(chosen), devices(static_cast<std::size_t>(chosen.devices)) {}

  Config config;
  bool initialised = false;
  bool shut_down = false;
  CUresult sticky = CUDA_SUCCESS;
  std::vector<std::string> violations;
  std::map<std::string, CallRecord> calls;
  std::function<CUresult(std::string_view)> decide;
  std::uint64_t legacy_uses = 0;
  std::uint64_t blocking_calls = 0;
  std::list<std::function<bool()>> blocked;  // for each blocked call, whether it may go on

  std::vector<Device> devices;
  std::map<CUcontext, Green> greens;
  std::map<CUmodule, Module> modules;
  std::map<std::uint64_t, Thread> threads;
  Memory memory;
  std::map<std::uint64_t, CUdeviceptr> ipc_segments;  // those with an IPC handle, by allocation
  Outstanding abandoned;  // destroyed along with a context, which must not hide the leak

  Timeline timeline;
  std::map<CUstream, Stream> streams;
  std::vector<CUstream> spare_stream_handles;
  std::map<CUevent, Event> events;
  std::vector<std::shared_ptr<Capture>> captures;
  std::map<CUuserObject, std::shared_ptr<void>> user_objects;  // that the program holds
  std::map<CUgraph, std::shared_ptr<const Timeline>> graphs;
  std::map<CUgraphExec, std::shared_ptr<const Timeline>> executables;
};

State& state();

inline bool is_broken(Broken how) {
  return state().config.broken == how;
}

// contexts.cpp
Thread& this_thread();
Device& device_at(int ordinal);
Context current_context();
int current_device();
CUcontext handle_of(const Context& context);
Context context_of(CUcontext handle);
int device_of(CUcontext context);
void retain_context(int ordinal);
// Makes the primary context again if it has been reset.
void revive_context(int ordinal);

// streams.cpp
void create_stream(CUstream& handle, const Context& context, unsigned int flags, int priority);
Stream& find_stream(CUstream handle);
// For a record, query, wait or launch, which on the legacy stream is counted and may be illegal.
Stream& use_stream(CUstream handle);
void submit(Stream& stream, std::vector<Step> steps, bool is_kernel = false);
void wait_for(const Clock& clock);

// capture.cpp
[[noreturn]] void break_capture(Capture& capture, CUresult result, std::string_view what);
// The capture that the stream is part of, if any. Refuses the call if it has been invalidated.
Capture* active_capture(const Stream& stream);
void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture);
// Each of these refuses the call and invalidates the captures that it offends.
void forbid_by_capture_mode();
void forbid_if_capturing(const Stream& stream);
void forbid_if_device_captures(int device);
void forbid_implicit_capture(const Stream& stream);

// segments.cpp: reports the unfinished work and the graphs that a mapping is taken from.
void check_unused(const Mapping& mapping);
// Null unless this process allocated or registered one of that kind there.
const Mapping* segment_starting_at(CUdeviceptr address, Kind kind);

}  // namespace stand_in::detail
