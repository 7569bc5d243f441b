// How kernels and copies get onto a stream.
// Invariant: work is queued only if every byte that it claims is open to the claiming device.
// Lock: the caller holds the stand-in's lock.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/stand_in/state.h"

namespace stand_in::detail {

using Buffers = std::vector<Buffer>;
using Effect = decltype(Step::effect);

struct Claim {
  int device;  // whose rights count
  CUdeviceptr address;
  std::uint64_t size;
  bool writes;
};

// Only a kernel can let the next one start before it has ended, and only kOverlapping does start
// so.
enum class Launch { kOther, kKernel, kOverlapping };

void launch(Stream& stream, std::initializer_list<Claim> claims, Effect effect,
            Launch kind = Launch::kOther);

void copy_first_to_second(const Buffers& buffers);

}  // namespace stand_in::detail
