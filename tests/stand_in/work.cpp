// Kernels, fills and copies: the memory they claim at launch, and what they do on finishing.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

using Bytes = std::vector<std::uint8_t>;
using Buffers = std::vector<Buffer>;
using Effect = decltype(Step::effect);

struct Claim {
  CUdeviceptr address;
  std::uint64_t size;
  bool writes;
};

void launch(Stream& stream, std::initializer_list<Claim> claims, Effect effect) {
  Step step{stream.device, {}, std::move(effect)};
  for (const Claim& claim : claims) {
    auto buffer = state().memory.resolve(stream.device, claim.address, claim.size, claim.writes);
    if (!buffer) {
      misuse(CUDA_ERROR_INVALID_VALUE, "access",
             describe(claim.address, claim.size) + " are unmapped or closed to device " +
                 std::to_string(stream.device));
    }
    step.buffers.push_back(std::move(*buffer));
  }
  std::vector<Step> steps;
  steps.push_back(std::move(step));
  submit(stream, std::move(steps));
}

void launch_kernel(std::string_view function, CUstream stream, Claim claim, Effect effect) {
  enter(function, Needs::kGpu, [&] { launch(use_stream(stream), {claim}, std::move(effect)); });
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

Bytes load(const Buffer& buffer) {
  Bytes bytes(buffer.size);
  state().memory.read(buffer, [&](std::uint64_t position, std::uint8_t* data, std::size_t size) {
    std::memcpy(&bytes[position], data, size);
  });
  return bytes;
}

void store(const Buffer& buffer, const Bytes& bytes) {
  state().memory.write(buffer, [&](std::uint64_t position, std::uint8_t* data, std::size_t size) {
    std::memcpy(data, &bytes[position], size);
  });
}

// Queues the copy and returns null if `host` is pinned. Otherwise returns the stream to stage it
// on.
Stream* copy_if_pinned(CUstream handle, CUdeviceptr host, CUdeviceptr from, CUdeviceptr to,
                       std::uint64_t size) {
  current_device();
  Stream& stream = use_stream(handle);
  if (size == 0) return nullptr;
  require(host != 0, "argument", "the host pointer is null");
  const Mapping* mapping = state().memory.mapping_at(host);
  if (mapping == nullptr) {
    forbid_if_capturing(stream);
    return &stream;
  }
  require(mapping->allocation->kind == Kind::kPinned, "argument", "the host side is device memory");
  launch(stream, {{from, size, false}, {to, size, true}},
         [](const Buffers& buffers) { store(buffers[1], load(buffers[0])); });
  return nullptr;
}

}  // namespace
}  // namespace stand_in::detail

using namespace stand_in::detail;

void stand_in::launch_fill(CUstream stream, CUdeviceptr address, std::size_t bytes,
                           std::uint8_t value) {
  launch_kernel(__func__, stream, {address, bytes, true}, fill_with(value * 0x01010101U));
}

void stand_in::launch_check(CUstream stream, CUdeviceptr address, std::size_t bytes,
                            std::uint8_t value) {
  launch_kernel(__func__, stream, {address, bytes, false}, check_for(value));
}

void stand_in::launch_touch(CUstream stream, CUdeviceptr address, std::size_t bytes) {
  launch_kernel(__func__, stream, {address, bytes, true}, nullptr);
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned int ui, size_t n, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    current_device();
    require(dst % 4 == 0 && n <= SIZE_MAX / 4, "argument", "not a range of aligned words");
    launch(use_stream(stream), {{dst, n * 4, true}}, fill_with(ui));
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t count, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    const auto host = reinterpret_cast<CUdeviceptr>(src);
    Stream* const on = copy_if_pinned(stream, host, host, dst, count);
    if (on == nullptr) return;
    const auto* source = static_cast<const std::uint8_t*>(src);
    launch(*on, {{dst, count, true}},
           [staged = Bytes(source, source + count)](const Buffers& buffers) {
             store(buffers[0], staged);
           });
  });
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t count, CUstream stream) {
  return enter(__func__, Needs::kGpu, [&] {
    const auto host = reinterpret_cast<CUdeviceptr>(dst);
    Stream* const on = copy_if_pinned(stream, host, src, host, count);
    if (on == nullptr) return;
    forbid_by_capture_mode();
    // Shared, because a sticky error can end the wait while the copy is still queued.
    const auto staged = std::make_shared<Bytes>();
    launch(*on, {{src, count, false}},
           [staged](const Buffers& buffers) { *staged = load(buffers[0]); });
    wait_for(on->clock);
    std::copy(staged->begin(), staged->end(), static_cast<std::uint8_t*>(dst));
  });
}
