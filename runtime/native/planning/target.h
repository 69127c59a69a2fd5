// The instruction set and processor that a plan is made for, and a first guess at its speed.
// It is only data, so one machine can plan for another.
#pragma once

#include <algorithm>
#include <string>

#include "kernels/table.h"

namespace shunter {

constexpr Index kThreadsThatSaturateMemory = 8;

struct Target {
  std::string name;
  Index vector_bytes, tile_rows, tile_vectors;
  Index byte_terms;  // of k, in one multiplication of int8
  Index quad_bias;
  Index l1_bytes, l2_bytes, last_cache_bytes;
  Index threads;
  bool has_quick_l3;

  static constexpr double kCallSeconds = 5e-7;

  Index lanes(DType dtype) const { return std::max<Index>(1, vector_bytes / kItemSize[dtype]); }
  Index panel_width(DType dtype) const { return tile_vectors * lanes(dtype); }
  bool has_fused_multiply_add() const { return vector_bytes > 16 || name == "neon"; }
  bool converts_halves() const { return name == "avx2" || name == "avx512" || name == "neon"; }

  // For a typical server core. Only the order of the guesses matters: measurements replace them.
  double seconds(double vector_ops, double moved_bytes, Index used_threads) const {
    constexpr double kVectorOpsPerSecond = 5e9, kCacheBytesPerSecond = 80e9, kMemoryBytesPerSecond = 20e9;
    constexpr double kForkJoinSeconds = 3e-6, kWakeSeconds = 2e-7;
    const double bandwidth = moved_bytes <= l2_bytes * used_threads
                                 ? kCacheBytesPerSecond * used_threads
                                 : kMemoryBytesPerSecond * std::min(used_threads, kThreadsThatSaturateMemory);
    const double start = used_threads > 1 ? kForkJoinSeconds + kWakeSeconds * used_threads : 0;
    return kCallSeconds + start + vector_ops / (kVectorOpsPerSecond * used_threads) + moved_bytes / bandwidth;
  }
};

}  // namespace shunter
