// A back end together with the means to play the job that runs on it, so that one test body serves
// sim, cpu, and cuda and hip on their stand-ins. hip6 is HIP before it had stream ids.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"

namespace tally::test {

class Rig {
 public:
  /// Says whether all that was queued on a stream up to some point has finished.
  using Ticket = std::function<bool()>;

  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  virtual std::shared_ptr<Backend> backend() = 0;
  /// Whether there are streams whose work stays pending.
  virtual bool is_gpu() const { return true; }
  virtual bool has_memory() const { return true; }
  /// If not, a block freed on a stream that may die waits for its work, even for that stream.
  virtual bool has_stream_ids() const { return true; }

  virtual Stream create_stream(int device) = 0;
  virtual void destroy_stream(int device, Stream stream) = 0;

  /// Kernels. A check that finds other bytes fails the test, at the latest in verify().
  virtual void fill(int device, Stream stream, Address at, Bytes size, std::uint8_t value) = 0;
  virtual void check(int device, Stream stream, Address at, Bytes size, std::uint8_t value) = 0;
  virtual void touch(int device, Stream stream, Address at, Bytes size) = 0;
  virtual Ticket ticket(int device, Stream stream) = 0;
  /// Orders the later work of `waiter` after the present work of `stream`.
  virtual void order(int waiter_device, Stream waiter, int device, Stream stream) = 0;

  virtual void finish(int device, Stream stream) = 0;
  virtual void finish_all() = 0;
  virtual void begin_capture(int device, Stream stream) = 0;
  virtual void end_capture(int device, Stream stream) = 0;

  /// Fails the test if the driver was misused.
  virtual void verify() {}
  /// Fails the test if the driver knows of anything that was not given back.
  virtual void verify_returned() {}
};

/// Those of this build.
std::vector<std::string> rig_names();

/// GPU rigs have two devices with `memory` each.
std::unique_ptr<Rig> make_rig(const std::string& name, Bytes memory);
std::unique_ptr<Rig> make_cuda_rig(Bytes memory);
std::unique_ptr<Rig> make_hip_rig(Bytes memory, bool stream_ids);

}  // namespace tally::test
