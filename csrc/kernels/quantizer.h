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

// Tries scales near the one that spans the group, each with the two zero points that centre it
// best. A lane is one candidate. Clipping the extremes a little often lowers the squared error.
inline void quantize_group(const QuantizeGroups& op, Index group) {
  constexpr float kShares[] = {1.06f, 1.02f, 0.99f, 0.96f, 0.93f, 0.90f, 0.87f, 0.83f};
  constexpr Index kCandidates = 2 * std::ssize(kShares);
  const std::span values(op.values[group], op.values.width);
  float low = 0, high = 1e-30f, scales[kCandidates], zeros[kCandidates], errors[kCandidates];
  for (const float value : values) low = std::min(low, value), high = std::max(high, value);
  for (Index i = 0; i < kCandidates; ++i) scales[i] = kShares[i / 2], zeros[i] = i % 2 + 7;
  const auto nearest = [&](F32 x) { return (x + kRounder) - kRounder; };
  const auto code_of = [&](F32 x, F32 inverse, F32 zero) {
    return clamp(nearest(x * inverse) + zero, 0, 15);
  };
  for (Index i = 0; i < kCandidates; i += kLanes) {
    const F32 scale = (F32)(bf16_bits(load(scales + i) * ((high - low) / 15)) << 16);
    const F32 inverse = 1 / scale;
    const F32 zero = clamp(nearest(load(zeros + i) - (high + low) / 2 * inverse), 0, 15);
    F32 error{};
    for (const float value : values) {
      const F32 miss = (code_of(splat(value), inverse, zero) - zero) * scale - value;
      error += miss * miss;
    }
    store(scales + i, scale), store(zeros + i, zero), store(errors + i, error);
  }
  const Index best = std::ranges::min_element(errors) - errors;
  op.scales[group] = std::bit_cast<std::uint32_t>(scales[best]) >> 16;
  op.zeros[group] = zeros[best];
  for (Index i = 0; i < op.values.width; i += kLanes) {
    const F32 codes = code_of(load(&values[i]), splat(1 / scales[best]), splat(zeros[best]));
    const auto narrow = low_bytes((U32)(codes + kRounder));
    std::memcpy(op.codes + group * op.values.width + i, &narrow, kLanes);
  }
}

inline void quantize_groups(ThreadPool& pool, const QuantizeGroups& op, Index groups) {
  pool.for_each_range({0, groups}, 1024, [&](Range range, Scratch&) {
    for (Index group = range.begin; group < range.end; ++group) quantize_group(op, group);
  });
}
