// Quantizes weights to codes.
#pragma once

#include "kernels/vector.h"

FOVEAL_INLINE auto low_bytes(U32 x) {
  using Narrow = std::uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(x, Narrow);
}

// Each value of a block gets the code whose value is nearest to its share of the block's largest.
inline void quantize_block(const Quantize& op, const float* midpoints, Index block) {
  const Index first = block * op.block, count = std::min(op.block, std::ssize(op.values) - first);
  const float* values = op.values.data() + first;
  const auto [peak, poison] = magnitude_of(values, {0, count});
  op.scales[block] = peak + poison;
  for (Index i = 0; i < count; i += kLanes) {
    const F32 shares = load_up_to(values + i, count - i) * (peak > 0 ? 1 / peak : 0);
    I32 codes{};
    FOVEAL_UNROLL for (int m = 0; m < kTableSize - 1; ++m) codes -= shares > midpoints[m];
    const auto narrow = low_bytes((U32)codes);
    if (count - i >= kLanes) {
      std::memcpy(op.codes + first + i, &narrow, kLanes);
    } else {
      std::memcpy(op.codes + first + i, &narrow, count - i);
    }
  }
}

inline void quantize(ThreadPool& pool, const Quantize& op) {
  constexpr Index kBlocksPerTask = 1024;
  float midpoints[kTableSize - 1];
  for (int m = 0; m < kTableSize - 1; ++m) midpoints[m] = (op.table[m] + op.table[m + 1]) / 2;
  const Range blocks{0, ceil_div(std::ssize(op.values), op.block)};
  pool.for_each_range(blocks, kBlocksPerTask, [&](Range range, Scratch&) {
    for (Index block = range.begin; block < range.end; ++block)
      quantize_block(op, midpoints, block);
  });
}
