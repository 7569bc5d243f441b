// Copies in every direction. One between device or pinned memory is queued whole. A pageable source
// is staged at once, and a pageable destination makes the call wait.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "tests/stand_in/work.h"

namespace stand_in::detail {
namespace {

using Bytes = std::vector<std::uint8_t>;

// One end of a copy.
struct End {
  CUdeviceptr address;
  std::optional<int> device;  // whose rights count; none for pageable memory
};

// The driver routes a copy to any device's segment, peer access or not. Virtual memory gets no such
// help, and must be open to the stream's device.
End device_end(CUdeviceptr address, const Stream& stream) {
  const Mapping* mapping = state().memory.mapping_at(address);
  const bool routed = mapping != nullptr && mapping->allocation->kind == Kind::kSegment;
  return {address, routed ? mapping->allocation->device : stream.device};
}

// An address that the process does not have, such as a freed segment's, must not crash the test.
bool is_pageable(CUdeviceptr address) {
  Memory& memory = state().memory;
  return memory.mapping_at(address) == nullptr && !memory.reserved(address, 1) &&
         msync(reinterpret_cast<void*>(address - address % host_page()), 1, MS_ASYNC) == 0;
}

End any_end(CUdeviceptr address, const Stream& stream) {
  return is_pageable(address) ? End{address, std::nullopt} : device_end(address, stream);
}

End host_end(const void* pointer, const Stream& stream) {
  require(pointer != nullptr, "argument", "the host pointer is null");
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const Mapping* mapping = state().memory.mapping_at(address);
  require(mapping == nullptr || on_host(mapping->allocation->kind), "argument",
          "the host side is device memory");
  return any_end(address, stream);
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

void copy(Stream& stream, const End& to, const End& from, std::uint64_t size) {
  if (is_broken(Broken::kCopies) && state().memory.reserved(to.address, size)) return;
  if (to.device && from.device) {
    return launch(stream,
                  {{*from.device, from.address, size, false}, {*to.device, to.address, size, true}},
                  copy_first_to_second);
  }
  forbid_if_capturing(stream);
  const auto* source = reinterpret_cast<const std::uint8_t*>(from.address);
  if (to.device) {
    return launch(stream, {{*to.device, to.address, size, true}},
                  [staged = Bytes(source, source + size)](const Buffers& buffers) {
                    store(buffers[0], staged);
                  });
  }
  forbid_by_capture_mode();
  // Shared, because a sticky error can end the wait while the copy is still queued.
  const auto staged = std::make_shared<Bytes>();
  if (from.device) {
    launch(stream, {{*from.device, from.address, size, false}},
           [staged](const Buffers& buffers) { *staged = load(buffers[0]); });
  } else {
    launch(stream, {},
           [staged, bytes = Bytes(source, source + size)](const Buffers&) { *staged = bytes; });
  }
  wait_for(stream.clock);
  std::copy(staged->begin(), staged->end(), reinterpret_cast<std::uint8_t*>(to.address));
}

template <class Body>
CUresult enter_copy(std::string_view function, CUstream handle, std::size_t size,
                    const Body& body) {
  return enter(function, Needs::kGpu, [&] {
    current_device();
    Stream& stream = use_stream(handle);
    if (size != 0) body(stream);
  });
}

}  // namespace

void copy_first_to_second(const Buffers& buffers) {
  store(buffers[1], load(buffers[0]));
}

}  // namespace stand_in::detail

using namespace stand_in::detail;

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t count, CUstream stream) {
  return enter_copy(__func__, stream, count,
                    [&](Stream& on) { copy(on, device_end(dst, on), host_end(src, on), count); });
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t count, CUstream stream) {
  return enter_copy(__func__, stream, count,
                    [&](Stream& on) { copy(on, host_end(dst, on), device_end(src, on), count); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t count, CUstream stream) {
  return enter_copy(__func__, stream, count,
                    [&](Stream& on) { copy(on, device_end(dst, on), device_end(src, on), count); });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t count, CUstream stream) {
  return enter_copy(__func__, stream, count,
                    [&](Stream& on) { copy(on, any_end(dst, on), any_end(src, on), count); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dstContext, CUdeviceptr src,
                           CUcontext srcContext, size_t count, CUstream stream) {
  return enter_copy(__func__, stream, count, [&](Stream& on) {
    copy(on, {dst, device_of(dstContext)}, {src, device_of(srcContext)}, count);
  });
}
