// Kernels, fills and host functions: the memory they claim at launch, and what they do on
// finishing.
#include "tests/stand_in/work.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

namespace stand_in::detail {

void launch(Stream& stream, std::initializer_list<Claim> claims, Effect effect, Launch kind) {
  const bool overlaps = kind == Launch::kOverlapping && state().config.compute_major >= 9;
  const bool incoherent = is_broken(Broken::kAliases) || (overlaps && is_broken(Broken::kOverlap));
  // A kernel that waits for those before it ends their overlap too.
  if (!overlaps) stream.overlap_from = fresh_id();
  Step step{{}, std::move(effect)};
  for (const Claim& claim : claims) {
    auto buffer = state().memory.resolve(claim.device, claim.address, claim.size, claim.writes);
    if (!buffer) {
      misuse(CUDA_ERROR_INVALID_VALUE, "access",
             describe(claim.address, claim.size) + " are unmapped or closed to device " +
                 std::to_string(claim.device));
    }
    if (overlaps && active_capture(stream) == nullptr &&
        state().timeline.conflicts_through_alias(*buffer, stream.id, stream.overlap_from)) {
      violation("alias", describe(claim.address, claim.size) +
                             " have a page that an overlapping kernel uses at another address");
    }
    if (incoherent && claim.writes && state().timeline.uses_alias_of(*buffer))
      step.effect = nullptr;
    if (claim.writes && is_broken(Broken::kHostPages) && !buffer->extents.empty() &&
        buffer->extents[0].allocation->host_page) {
      step.effect = nullptr;
    }
    step.buffers.push_back(std::move(*buffer));
  }
  std::vector<Step> steps;
  steps.push_back(std::move(step));
  submit(stream, std::move(steps), kind != Launch::kOther);
}

namespace {

void launch_on(CUstream handle, CUdeviceptr address, std::uint64_t size, bool writes,
               Effect effect) {
  Stream& stream = use_stream(handle);
  launch(stream, {{stream.device, address, size, writes}}, std::move(effect));
}

void launch_kernel(CUstream handle, CUdeviceptr address, std::uint64_t size, bool writes,
                   Effect effect) {
  Stream& stream = use_stream(handle);
  launch(stream, {{stream.device, address, size, writes}}, std::move(effect),
         state().config.kernels_overlap ? Launch::kOverlapping : Launch::kKernel);
}

Effect fill_with(std::uint32_t word) {
  return [word](const Buffers& buffers) {
    state().memory.write(buffers[0], [word](std::uint64_t, std::uint8_t* data, std::size_t size) {
      std::memcpy(data, &word, std::min(size, sizeof word));
      for (std::size_t done = sizeof word; done < size; done *= 2) {
        std::memcpy(data + done, data, std::min(done, size - done));
      }
    });
  };
}

Effect check_for(std::uint8_t value) {
  return [value](const Buffers& buffers) {
    const Buffer& buffer = buffers[0];
    bool reported = false;
    state().memory.read(buffer, [&](std::uint64_t position, std::uint8_t* data, std::size_t size) {
      // Comparing the chunk with itself, shifted by one, stays fast in an unoptimised build.
      if (reported || (data[0] == value && std::memcmp(data, data + 1, size - 1) == 0)) return;
      reported = true;
      std::size_t at = 0;
      while (data[at] == value) ++at;
      violation("data", "byte " + std::to_string(position + at) + " of " +
                            describe(buffer.address, buffer.size) + " is " +
                            std::to_string(data[at]) + ", not " + std::to_string(value));
    });
  };
}

void fill_words(CUstream stream, CUdeviceptr address, std::size_t count, std::uint32_t word) {
  current_device();
  require(address % 4 == 0 && count <= SIZE_MAX / 4, "argument", "not a range of aligned words");
  launch_on(stream, address, count * 4, true, fill_with(word));
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

void stand_in::launch_fill(CUstream stream, CUdeviceptr address, std::size_t bytes,
                           std::uint8_t value) {
  enter(__func__, Needs::kGpu,
        [&] { launch_kernel(stream, address, bytes, true, fill_with(value * 0x01010101U)); });
}

void stand_in::launch_check(CUstream stream, CUdeviceptr address, std::size_t bytes,
                            std::uint8_t value) {
  enter(__func__, Needs::kGpu,
        [&] { launch_kernel(stream, address, bytes, false, check_for(value)); });
}

void stand_in::launch_touch(CUstream stream, CUdeviceptr address, std::size_t bytes) {
  enter(__func__, Needs::kGpu, [&] { launch_kernel(stream, address, bytes, true, nullptr); });
}

void stand_in::launch_read(CUstream stream, CUdeviceptr address, std::size_t bytes) {
  enter(__func__, Needs::kGpu, [&] { launch_kernel(stream, address, bytes, false, nullptr); });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char uc, size_t n, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    launch_on(stream, dst, n, true, fill_with(uc * 0x01010101U));
  });
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned int ui, size_t n, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] { fill_words(stream, dst, n, ui); });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value,
                              unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER, "argument", "unknown flags");
    fill_words(stream, addr, 1, value);
  });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value,
                              unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(flags == 0 && addr % sizeof value == 0, "argument", "needs an aligned word, no flags");
    // The host may be reading the word, so it is stored in one step, and not through the file.
    const auto store = [addr, value] {
      std::atomic_ref(*reinterpret_cast<cuuint64_t*>(addr)).store(value);
    };
    Stream& on = use_stream(stream);
    const Device& device = device_at(on.device);
    Clock ahead = on.clock;
    if (on.kind == StreamKind::kLegacy) state().timeline.merge(ahead, device.blocking_work);
    if (on.kind == StreamKind::kBlocking) state().timeline.merge(ahead, device.legacy.clock);
    const bool idle = active_capture(on) == nullptr && state().timeline.reached(ahead);
    launch_on(stream, addr, sizeof value, true, [store](const Buffers& buffers) {
      if (buffers[0].extents[0].allocation->references > 0) store();
    });
    // Like an event, it takes no time of its own.
    if (idle) state().timeline.finish(on.clock);
    if (is_broken(stand_in::Broken::kQueries)) store();
  });
}

// The kernel takes its place on the stream, but its code and its arguments mean nothing here.
CUresult cuLaunchKernel(CUfunction f, unsigned int, unsigned int, unsigned int, unsigned int,
                        unsigned int, unsigned int, unsigned int, CUstream stream, void**, void**) {
  return enter(__func__, Needs::kGpu, [&] {
    require(f != nullptr, "dead-handle", "the kernel is null", CUDA_ERROR_INVALID_HANDLE);
    const int device = current_device();
    Stream& on = use_stream(stream);
    require(on.device == device, "context", "the stream is not of the current context",
            CUDA_ERROR_INVALID_HANDLE);
    launch(on, {}, nullptr,
           state().config.kernels_overlap ? Launch::kOverlapping : Launch::kKernel);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn fn, void* data) {
  return enter(__func__, Needs::kGpu, [&] {
    require(fn != nullptr, "argument", "the function is null");
    launch(use_stream(stream), {}, [=](const Buffers&) { run_host_function([=] { fn(data); }); });
  });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data,
                             unsigned int flags) {
  return enter(__func__, Needs::kGpu, [&] {
    require(callback != nullptr && flags == 0, "argument", "needs a function, and flags of 0");
    Stream& on = use_stream(stream);
    forbid_if_capturing(on);
    launch(on, {}, [=](const Buffers&) {
      run_host_function([=] { callback(stream, CUDA_SUCCESS, data); });
    });
  });
}
