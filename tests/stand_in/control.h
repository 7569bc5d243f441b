// What a test can ask of the stand-in libcuda.so.1, beyond the driver API itself.
// Invariant: queued work stays pending, and leaves memory alone, until something finishes it.
// Lock: every function takes the stand-in's one lock, and any thread may call it.
//
// A misuse of the driver is recorded as a violation: "tag: call: what happened". The tags are
//   argument     a null pointer, flag, size or ordinal that the call does not accept
//   context      no current context, a kernel on another context's stream, or a call before cuInit
//   dead-handle  a stream, event, graph, context or memory handle that is gone or never was
//   granularity  a size or address that is not a multiple of the granularity
//   reservation  a bad reserve or address-free, or a map outside a reservation
//   mapping      part of a handle mapped or unmapped, an overlap, or a range with a hole
//   access       work touches memory that is unmapped, or that its device has no right to, or one
//                buffer spans pages on the device and on the host, which no document allows
//   race         work overlaps another stream's unfinished, unordered work, and one of them writes
//   alias        a kernel may start before an earlier one of its stream has ended, and the two use
//                one page at different addresses
//   data         launch_check found other bytes than it expected
//   in-use       memory is unmapped or freed under unfinished work
//   graph        memory is unmapped or freed under a graph, or a graph is launched on such memory
//   capture      a call that is illegal during a capture, or a badly ended one
//   event        an event recorded on a stream of another context, or timed though it cannot be
//   ipc          an export that the object was not created for, an import of something else or of
//                the process's own IPC handle, or a segment freed while another process has it open
//   callback     any call from a host function
//   shutdown     any call after shut_down()
//   fork         any call in a forked child
// Violations that nobody took are printed at exit, and the status becomes kViolationStatus.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace stand_in {

inline constexpr int kViolationStatus = 86;
// A child forked after cuInit exits with this at its first driver call.
inline constexpr int kForkStatus = 87;

// A fault of the driver itself, to show that a check or a test can fail.
enum class Broken {
  kNothing,
  kAliases,    // a write is lost if unfinished work uses the same page at another address
  kOverlap,    // the same, but only for a kernel that may overlap the one before it
  kQueries,    // streams, events and written values say at once that their work has ended
  kRelease,    // a released page stays held
  kGraphs,     // a graph's writes to pages are lost
  kImports,    // an imported page is a new one
  kPeers,      // a peer is not given the access to pages that it was granted
  kCopies,     // a copy into pages is lost
  kHostPages,  // a write to pages in host memory is lost
  kFree,       // cuMemFree does not wait
  kAccess,     // cuMemSetAccess waits for the device
  kObjects,    // a user object ends with its capture
};

struct Config {
  int devices = 1;
  std::uint64_t memory = std::uint64_t{1} << 30;  // of each device
  std::uint64_t granularity = std::uint64_t{2} << 20;
  bool virtual_memory = true;
  bool rdma = true;                // the device attribute for RDMA with virtual memory
  bool rdma_access_fails = false;  // set-access on memory created for RDMA returns 999
  bool access_fails = false;       // every set-access returns 999
  std::uint64_t largest_reservation = std::numeric_limits<std::uint64_t>::max();
  bool peers = true;
  bool integrated = false;          // the device attribute alone
  bool host_pages = true;           // the device attribute for handles located on a host NUMA node
  bool host_pages_blocked = false;  // creating one returns 800 all the same, as in some containers
  std::uint64_t host_memory = std::uint64_t{1} << 38;  // for those, and for pinned memory
  int numa_nodes = 1;  // each holds an equal share of host_memory in host pages
  // Set-access returns 600 while the device holds more than this, as under WSL2.
  std::uint64_t most_resident = std::numeric_limits<std::uint64_t>::max();
  int driver_version = CUDA_VERSION;
  int compute_major = 9;
  // From compute capability 9 on, the kernels below act as if started by programmatic dependent
  // launch: each may overlap those just before it on its stream, back to the last fill or copy.
  bool kernels_overlap = true;
  // cuMemFree has been measured to wait for the device, which its header does not promise. By
  // default, unfinished work in the freed memory is therefore reported.
  bool free_protects_work = false;
  // A real graph keeps addresses, and runs on whichever pages are there at its launch. Unless a job
  // pauses, other pages there mean a bug, so by default the stand-in holds it to its first ones.
  bool graphs_keep_pages = true;
  Broken broken = Broken::kNothing;
  // False: a waiting call finishes the work it waits for. True: another thread has to.
  bool waits_block = false;
};

// Drops everything, every thread's contexts and untaken violations included; cuInit is due again.
// Until the first reset, the environment overrides the defaults: STAND_IN_DEVICES=n,
// STAND_IN_MEMORY_MIB=n, STAND_IN_NO_PEERS=1, STAND_IN_NO_VIRTUAL_MEMORY=1,
// STAND_IN_INTEGRATED=1, STAND_IN_COMPUTE_MAJOR=n, STAND_IN_FREE_PROTECTS_WORK=1, and
// STAND_IN_BROKEN=aliases and so on. graphs_keep_pages is then true only with
// STAND_IN_GRAPHS_KEEP_PAGES=1.
void reset(const Config& config = {});
void set_waits_block(bool block);
int blocked_threads();

// Kernels, on device or pinned memory. Special streams resolve against the current context.
void launch_fill(CUstream stream, CUdeviceptr address, std::size_t bytes, std::uint8_t value);
void launch_check(CUstream stream, CUdeviceptr address, std::size_t bytes, std::uint8_t value);
// A write as far as races go, but one that changes no byte, so its size costs nothing.
void launch_touch(CUstream stream, CUdeviceptr address, std::size_t bytes);
// The same for a read.
void launch_read(CUstream stream, CUdeviceptr address, std::size_t bytes);

// Each also finishes whatever that work depends on.
void finish(CUstream stream);
void finish_one(CUstream stream);  // the oldest kernel, copy or graph launch
void finish_all();                 // destroyed streams too
// As a query would say, but outside all rules.
bool has_finished(CUevent event);

// Calls are named without their version suffix: "cuMemAlloc". An unknown name throws
// std::invalid_argument, since it would otherwise let a test pass without checking anything.
// The nth call from now (1 is the next) returns `error` and has no effect.
void fail_call(std::string_view name, int nth, CUresult error);
// Asked at every call, with the lock held. Any answer but success is returned, with no effect.
void decide_calls(std::function<CUresult(std::string_view name)> decide);
// Whether this thread is inside a driver call. Takes no lock.
bool in_call();
bool failure_armed();
void clear_failures();
// Every later call that needs the GPU returns `error`.
void poison(CUresult error);
void shut_down();
// The hook runs without the lock, so it can stall its thread. An empty function clears it.
void before_call(std::string_view name, std::function<void()> hook);

std::uint64_t calls(std::string_view name);
std::uint64_t total_calls();
// Those that have met unfinished work, and so would have blocked on a real device.
std::uint64_t blocking_calls();
// Records, queries, waits and launches, but not cuStreamIsCapturing.
std::uint64_t legacy_stream_uses();
// Memory counts in the process that created it, until no process has it or a descriptor for it.
std::uint64_t held_bytes(int device);
// By process id, for all that have a context there or share the device (see shared_device.h).
std::map<int, std::uint64_t> held_by_process(int device);
CUuuid uuid_of(int device);
std::uint64_t pinned_bytes();  // with the pages in host memory
bool ever_had_context(int device);
bool is_initialised();

struct Physical {
  std::uint64_t allocation;  // never reused
  std::uint64_t offset;
  bool operator==(const Physical&) const = default;
};
std::optional<Physical> physical(CUdeviceptr address);
bool is_page(CUdeviceptr address);
bool can_access(int device, CUdeviceptr address, std::size_t bytes);

struct Outstanding {
  std::size_t handles = 0;
  std::size_t mappings = 0;
  std::size_t reservations = 0;
  std::size_t segments = 0;  // allocated, pinned, registered or opened from an IPC handle
  std::size_t events = 0;
  bool operator==(const Outstanding&) const = default;
};
Outstanding outstanding();

std::vector<std::string> take_violations();

}  // namespace stand_in
#pragma GCC visibility pop
