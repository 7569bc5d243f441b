// The work that `tallyalloc doctor` and the trial of host pages put on a GPU: kernels on CUDA, and
// fills and copies on HIP. Operations throw Error.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "backends/backend.h"

namespace tally {

class Probe {
 public:
  /// Fills `to` with a pattern or, if `from` is not 0, copies from there to pinned memory.
  struct Write {
    Address to = 0;
    Address from = 0;
    Bytes size = 0;          ///< A multiple of four, under 16 GiB.
    std::uint32_t seed = 0;  ///< Each word of the pattern is this plus its offset in whole MiB.
    Nanos delay{};           ///< How long the stream is kept busy first.
    /// Programmatic dependent launch: the kernel starts beside the one ahead of it, and waits for
    /// that one on the device.
    bool overlaps = false;
  };

  Probe() = default;
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  virtual ~Probe() = default;

  virtual bool can_overlap(int device) = 0;
  /// Loading code may wait for the device, so this comes before a device's first queue().
  virtual void prepare(int device) = 0;
  virtual void queue(int device, Stream stream, const Write& write) = 0;

  virtual void begin_capture(int device, Stream stream) = 0;
  /// Gives a function that launches the graph on that stream, and must not outlive the probe.
  virtual std::function<void()> end_capture(int device, Stream stream) = 0;
};

}  // namespace tally
