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

// `overlaps` is for a kernel that may start before the one ahead of it has ended.
void launch(Stream& stream, std::initializer_list<Claim> claims, Effect effect,
            bool overlaps = false);

void copy_first_to_second(const Buffers& buffers);

}  // namespace stand_in::detail
