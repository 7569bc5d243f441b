// What the allocator needs from a kind of device.
//
// Every operation is thread-safe, leaves the calling thread's current device as it was, and either
// succeeds or throws Error having changed nothing. Errc::kOutOfMemory means only that: a smaller
// request may work. No operation touches a device that it was not given. A call that can wait for
// a device or break a graph capture takes a pass from the gate (gate.h). Besides those, only
// sleep() may block, and on HIP map(), unmap() and destroying the last event.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/gate.h"
#include "backends/types.h"
#include "base/bytes.h"
#include "base/device.h"
#include "base/device_locks.h"
#include "base/error.h"
#include "base/nanos.h"

namespace tally {

struct DeviceInfo {
  std::string name;
  Bytes memory = 0;
  std::string uuid;         ///< The same in every process. Empty if it is not known.
  bool integrated = false;  ///< Its memory is the host's.
};

/// The processes that have memory on a GPU.
struct DeviceUsers {
  struct Process {
    std::uint64_t pid = 0;
    std::string name;  ///< Empty if it is not known.
    Bytes bytes = 0;
  };
  Bytes own = 0;  ///< All of this process's.
  std::vector<Process> others;
};

/// What an open device can do with pages.
struct Paging {
  Bytes granularity = 0;  ///< A power of two, or 0 if only segments work.
  bool advised = true;    ///< False where pages work but should be used only on request.
  std::string note;       ///< Why pages are missing, not advised or limited.
  std::string risk;       ///< A warning for the user who sets mode=pages, if there is one.
};

enum class StreamKind : std::uint8_t {
  kDefault,    ///< A device's default stream, which cannot die.
  kPerThread,  ///< Only its thread can name it; the default stream's events cover its work.
  kCreated,
};

struct StreamInfo {
  /// The stream is being captured, or is a default stream that a capture has put out of bounds.
  bool capturing = false;
  /// Never reused by another stream. 0 for a default stream, and unknown while capturing.
  std::uint64_t id = 0;
  /// The driver has no ids, so an earlier stream with this handle may have had this `id` after all.
  bool anonymous = false;
};

enum class Direction : std::uint8_t {
  kToPinned,
  kFromPinned,
  kFromHostPages,  ///< Only for a back end that has them.
};

enum class GraphNode : std::uintptr_t {};

/// How far a stream has come in the graph that is being captured.
struct CaptureTail {
  std::uint64_t capture = 0;     ///< Tells this capture from every other.
  std::vector<GraphNode> nodes;  ///< Those that its next work will depend on.
  bool partly = false;           ///< That work may start before some other nodes of the tail end.
};

/// The driver does not know a stream's handle: the stream, or its context, has been destroyed.
class DestroyedStream : public Error {
 public:
  explicit DestroyedStream(const std::string& message) : Error(Errc::kDriver, message) {}
};

/// The driver has no more pages or mappings to give, though it may still have a plain segment.
class PagesRefused : public Error {
 public:
  explicit PagesRefused(const std::string& message) : Error(Errc::kOutOfMemory, message) {}
};

class Sharing;

class Backend {
 public:
  explicit Backend(std::shared_ptr<Gate> gate = std::make_shared<Gate>())
      : gate_(std::move(gate)) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  const std::shared_ptr<Gate>& gate() const { return gate_; }
  /// For a caller that cannot do without. Throws Errc::kCapturing if the gate refuses.
  DevicePass demand_pass(int device, std::string_view action = "synchronize");

  // Devices. The first four open none.
  virtual DeviceType type() const = 0;
  virtual int device_count() = 0;
  virtual DeviceInfo describe(int device) = 0;
  /// The calling thread's device; failing that one that the process uses; failing that 0.
  virtual int current_device() = 0;
  /// Finds out, by trying, whether pages work.
  virtual Paging open(int device) = 0;
  virtual Bytes free_memory(int device) = 0;
  /// Nothing if the driver does not say, or not which process is this one. That has at least
  /// `held`.
  virtual std::optional<DeviceUsers> users(int /*device*/, Bytes /*held*/)
      TALLY_EXCLUDES(device_lock) {
    return {};
  }
  /// Lets `device` reach `peer`'s segments. Pages need grant() as well. May be repeated.
  virtual void enable_peer(int device, int peer) = 0;
  /// A bit for each other device that has a context in this process and can reach this one.
  virtual std::uint64_t peers_in_use(int /*device*/) { return 0; }
  /// Throws if the program has reset the device, and from then on so does every call for it.
  virtual void check_context(int /*device*/) {}
  /// The library that has taken the place of the vendor's malloc, if any. Segments come from it.
  virtual std::string malloc_replaced_by() const { return {}; }

  // Segments, aligned to at least 256 bytes. Freeing one may wait for the whole device, and yet
  // protects no work: the caller makes sure that none is left.
  virtual Address allocate_segment(int device, Bytes size) TALLY_EXCLUDES(device_lock) = 0;
  virtual void free_segment(const WaitPass& pass, int device, Address base)
      TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
  virtual Address allocate_pinned(int device, Bytes size) TALLY_EXCLUDES(device_lock) = 0;
  virtual void free_pinned(const WaitPass& pass, int device, Address base)
      TALLY_EXCLUDES(device_lock, mapping_lock) = 0;

  // Pages. Sizes and addresses are multiples of the granularity. A page is mapped whole, perhaps at
  // several addresses, and has no rights until granted. Its contents need not survive a map().
  // For the sake of the strictest driver, callers unmap one mapping at a time, release a page only
  // once it is unmapped, and give a reservation back only when it is empty.
  virtual Address reserve(int device, Bytes size) TALLY_EXCLUDES(device_lock) = 0;
  virtual void unreserve(int device, Address base, Bytes size) TALLY_EXCLUDES(device_lock) = 0;
  virtual PageHandle create_page(int device, Bytes size) TALLY_EXCLUDES(device_lock) = 0;
  virtual void release_page(int device, PageHandle page) TALLY_EXCLUDES(device_lock) = 0;
  virtual void map(int device, Address address, Bytes size, PageHandle page)
      TALLY_EXCLUDES(device_lock) = 0;
  /// Opens a run of whole mappings to the devices in `accessors`.
  virtual void grant(int device, Address address, Bytes size, std::span<const int> accessors)
      TALLY_EXCLUDES(device_lock) = 0;
  virtual void unmap(int device, Address address, Bytes size, PageHandle page)
      TALLY_EXCLUDES(device_lock) = 0;

  // Pages in host memory that the device can reach. They are mapped and released like the others.
  /// Runs a kernel on one, and waits for it. Gives the reason why they cannot be used, or nothing.
  virtual std::string try_host_pages(const DevicePass& pass, int device)
      TALLY_EXCLUDES(device_lock, mapping_lock);
  virtual PageHandle create_host_page(int device, Bytes size) TALLY_EXCLUDES(device_lock);
  /// How much more pinned memory and host pages the process can safely take.
  virtual Bytes available_on_host() TALLY_EXCLUDES(device_lock);

  /// Queues a copy on the default stream. May block if very many are queued.
  virtual void copy(const DevicePass& pass, int device, Address to, Address from, Bytes size,
                    Direction direction) TALLY_EXCLUDES(device_lock, mapping_lock) = 0;

  // Streams, which must be alive. `device` gives meaning to handles such as the default stream's.
  // Of these, only the first three may be given a stream that is capturing.
  virtual StreamKind stream_kind(Stream stream) const noexcept = 0;
  /// Throws DestroyedStream if the driver can tell that the stream is gone.
  virtual bool is_capturing(int device, Stream stream) = 0;
  /// The same, and asks for the id as well.
  virtual StreamInfo describe_stream(const StreamPass& pass, int device, Stream stream) = 0;
  virtual int stream_device(int device, Stream stream) = 0;
  virtual bool is_idle(const StreamPass& pass, int device, Stream stream) = 0;
  /// Keeps the stream's next kernel from starting before its earlier ones have ended, which
  /// programmatic dependent launch would allow.
  virtual void end_overlap(int /*device*/, Stream /*stream*/) TALLY_EXCLUDES(device_lock) {}

  // Events, on the device of the streams that they are recorded on.
  virtual Event create_event(int device) = 0;
  virtual void destroy_event(int device, Event event) = 0;
  /// An event goes to another stream only once its last record is complete. A record on a
  /// capturing stream does no harm, but is_done() and wait() on it would break the capture.
  virtual void record(int device, Event event, Stream stream) = 0;
  virtual bool is_done(int device, Event event) = 0;
  virtual void wait(const WaitPass& pass, int device, Event event)
      TALLY_EXCLUDES(device_lock, mapping_lock) = 0;

  // All the work that this process has on a device, that of unknown and destroyed streams included.
  virtual void synchronize(const DevicePass& pass, int device)
      TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
  /// Waits as freeing a segment does. False if the driver has no memory for one.
  virtual bool wait_like_free(const WaitPass& pass, int device)
      TALLY_EXCLUDES(device_lock, mapping_lock) = 0;

  // The graph that is being captured. Edges that let a node start early are left out.
  /// Tells the stream's capture from every other. 0 if the driver cannot say.
  virtual std::uint64_t capture_id(int /*device*/, Stream /*stream*/) { return 0; }
  /// Holds `token` until the graph and all made from it are destroyed, and their launches have
  /// ended. False if the driver cannot.
  virtual bool tie_to_graph(int /*device*/, Stream /*stream*/,
                            const std::shared_ptr<void>& /*token*/) {
    return false;
  }
  /// Nothing if the stream is not capturing, or the driver cannot say.
  virtual std::optional<CaptureTail> capture_tail(int /*device*/, Stream /*stream*/) { return {}; }
  virtual std::vector<GraphNode> dependencies_of(int /*device*/, GraphNode /*node*/) { return {}; }

  // CUDA's green contexts. Each has a default stream of its own.
  /// Whether the calling thread has one of the device's current. Any call that finds one notes it.
  virtual bool in_green_context(int /*device*/) { return false; }
  virtual bool has_green_contexts(int /*device*/) const noexcept { return false; }
  /// Whether record() cannot cover the stream's work, because of a green context.
  virtual bool needs_device_event(int /*device*/, Stream /*stream*/) { return false; }
  /// In place of record() for such a stream: the event covers all the work on the device.
  virtual void record_device(const DevicePass& /*pass*/, int /*device*/, Event /*event*/) {}

  /// Null if processes cannot share this back end's memory.
  virtual Sharing* sharing() { return nullptr; }

  // Time, which a simulation may supply.
  virtual Nanos now();
  /// For timing driver calls. A simulation's now() stands still during them, but this does not.
  virtual Nanos stopwatch() { return now(); }
  virtual void sleep(Nanos duration) TALLY_EXCLUDES(device_lock, mapping_lock);

 private:
  const std::shared_ptr<Gate> gate_;
};

}  // namespace tally
