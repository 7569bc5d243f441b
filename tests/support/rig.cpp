#include "tests/support/rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/cpu_backend.h"
#include "backends/sim/sim_backend.h"

namespace tally::test {
namespace {

class SimRig final : public Rig {
 public:
  explicit SimRig(Bytes memory)
      : sim_(std::make_shared<SimBackend>(SimOptions{.devices = 2, .memory = memory})) {}

  std::shared_ptr<Backend> backend() override { return sim_; }
  bool has_memory() const override { return false; }

  Stream create_stream(int /*device*/) override {
    if (dead_.empty()) return Stream{++last_stream_};
    const Stream recycled = dead_.back();
    dead_.pop_back();
    return recycled;
  }

  void destroy_stream(int device, Stream stream) override {
    sim_->destroy_stream(device, stream);
    dead_.push_back(stream);
  }

  void fill(int device, Stream stream, Address at, Bytes size, std::uint8_t /*value*/) override {
    touch(device, stream, at, size);
  }
  void check(int device, Stream stream, Address at, Bytes size, std::uint8_t /*value*/) override {
    touch(device, stream, at, size);
  }
  void touch(int device, Stream stream, Address /*at*/, Bytes /*size*/) override {
    sim_->queue_work(device, stream);
  }
  Ticket ticket(int device, Stream stream) override {
    return [this, work = sim_->queue_work(device, stream)] { return sim_->finished(work); };
  }
  void order(int /*waiter_device*/, Stream /*waiter*/, int /*device*/, Stream /*stream*/) override {
  }

  void finish(int device, Stream stream) override { sim_->finish(device, stream); }
  void finish_all() override { sim_->finish_all(); }
  void begin_capture(int device, Stream stream) override {
    sim_->set_capturing(device, stream, true);
  }
  void end_capture(int device, Stream stream) override {
    sim_->set_capturing(device, stream, false);
  }
  void verify_returned() override { EXPECT_EQ(sim_->meter().held, 0); }

 private:
  std::shared_ptr<SimBackend> sim_;
  std::uintptr_t last_stream_ = 0;
  std::vector<Stream> dead_;
};

class CpuRig final : public Rig {
 public:
  std::shared_ptr<Backend> backend() override { return cpu_; }
  bool is_gpu() const override { return false; }
  Stream create_stream(int /*device*/) override { return Stream::kDefault; }
  void destroy_stream(int /*device*/, Stream /*stream*/) override {}

  void fill(int /*device*/, Stream /*stream*/, Address at, Bytes size,
            std::uint8_t value) override {
    std::memset(reinterpret_cast<void*>(at), value, size);
  }
  void check(int /*device*/, Stream /*stream*/, Address at, Bytes size,
             std::uint8_t value) override {
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(at);
    EXPECT_EQ(std::count(bytes, bytes + size, value), size);
  }
  void touch(int /*device*/, Stream /*stream*/, Address /*at*/, Bytes /*size*/) override {}
  Ticket ticket(int /*device*/, Stream /*stream*/) override {
    return [] { return true; };
  }
  void order(int /*waiter_device*/, Stream /*waiter*/, int /*device*/, Stream /*stream*/) override {
  }
  void finish(int /*device*/, Stream /*stream*/) override {}
  void finish_all() override {}
  void begin_capture(int /*device*/, Stream /*stream*/) override {}
  void end_capture(int /*device*/, Stream /*stream*/) override {}

 private:
  std::shared_ptr<Backend> cpu_ = make_cpu_backend();
};

}  // namespace

std::vector<std::string> rig_names() {
  std::vector<std::string> names{"sim", "cpu"};
#ifdef TALLY_HAVE_CUDA
  names.emplace_back("cuda");
#endif
#ifdef TALLY_HAVE_HIP
  names.insert(names.end(), {"hip", "hip6"});
#endif
  return names;
}

std::unique_ptr<Rig> make_rig(const std::string& name, Bytes memory) {
#ifdef TALLY_HAVE_CUDA
  if (name == "cuda") return make_cuda_rig(memory);
#endif
#ifdef TALLY_HAVE_HIP
  if (name.starts_with("hip")) return make_hip_rig(memory, name == "hip");
#endif
  if (name == "cpu") return std::make_unique<CpuRig>();
  return std::make_unique<SimRig>(memory);
}

}  // namespace tally::test
