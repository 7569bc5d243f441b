// What a program can ask of a private pool.
#pragma once

namespace tally {

struct PoolOptions {
  bool lends = false;     ///< Ordinary requests that are short of memory may take its free blocks.
  bool unsplit = false;   ///< Each block gets a segment to itself.
  bool shrinks = false;   ///< Until a graph uses it, a release on request returns its idle memory.
  bool segments = false;  ///< It gets segments, even where ordinary memory is pages.
  bool outlasts_launches = false;  ///< It is released only after its graphs' launches have ended.
};
using PoolOption = bool PoolOptions::*;

}  // namespace tally
