// Decodes a quantized matrix's codes to their values in registers, and quantizes weights to codes.
#pragma once

#include "kernels/product.h"

using Bytes = std::uint8_t __attribute__((vector_size(sizeof(F32))));

// Looks up 16-bit values, whose low and high bytes are in two tables. Of each 16 indices, the first
// eight values go to `first` and the others to `second`.
FOVEAL_INLINE void look_up(F32 low, F32 high, F32 indices, F32& first, F32& second) {
#if defined(FOVEAL_BYTE_SHUFFLE)
  interleave_bytes(shuffle_bytes(low, indices), shuffle_bytes(high, indices), first, second);
#else
  const Bytes lows = (Bytes)low, highs = (Bytes)high, picks = (Bytes)indices;
  std::uint16_t values[2][2 * kLanes];
  for (Index i = 0; i < 4 * kLanes; ++i) {
    values[i / 8 % 2][i / 16 * 8 + i % 8] = lows[picks[i]] | highs[picks[i]] << 8;
  }
  first = load(values[0]);
  second = load(values[1]);
#endif
}

// Half a unit of kLanes outputs: a vector for each step, or for each pair of steps in bf16.
template <class A>
using Half = F32[kHalfSteps / kDepthStep<A>];

class NibbleCodes {
 public:
  static constexpr Index kUnitBytes = kPanel * 4;

  explicit NibbleCodes(const QuantizedMatrix& matrix) {
    Bytes planes[4];
    for (Index i = 0; i < 4 * kLanes; ++i) {
      const float value = matrix.table[i % kTableSize];
      const auto bits =
          std::bit_cast<std::uint32_t>(matrix.is_bf16 ? to_float(to_bf16(value)) : value);
      for (int byte = 0; byte < 4; ++byte) planes[byte][i] = bits >> 8 * byte;
    }
    for (int byte = 0; byte < 4; ++byte) planes_[byte] = (F32)planes[byte];
  }

  // Decodes the upper 16 bits of each value, which are all of it in bf16.
  template <class A>
  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, Half<A>& out) const {
    if constexpr (std::is_same_v<A, bf16>) {
      look_up(planes_[2], planes_[3], indices(at, half), out[0], out[1]);
    } else {
      Half<bf16> pairs;
      decode<bf16>(at, half, pairs);
      FOVEAL_UNROLL for (int i = 0; i < kHalfSteps; ++i) {
        out[i] = i % 2 ? odd_bf16(pairs[i / 2]) : even_bf16(pairs[i / 2]);
      }
    }
  }

  FOVEAL_INLINE void decode_whole(const std::uint8_t* at, int half, Half<float>& out) const {
    decode<float>(at, half, out);
    Half<bf16> rest;
    look_up(planes_[0], planes_[1], indices(at, half), rest[0], rest[1]);
    FOVEAL_UNROLL for (int i = 0; i < kHalfSteps; ++i) {
      const U32 pair = (U32)rest[i / 2];
      out[i] = (F32)((U32)out[i] | (i % 2 ? pair >> 16 : pair & 0xffffu));
    }
  }

 private:
  FOVEAL_INLINE static F32 indices(const std::uint8_t* at, int half) {
    return (F32)((U32)load(at) >> 4 * half & 0x0f0f0f0fu);
  }

  F32 planes_[4];  // Plane i holds byte i of all 16 values, repeated to fill the vector.
};

// These 8-bit codes are signed bytes, which bf16 holds exactly.
struct ByteCodes {
  static constexpr Index kUnitBytes = kPanel * 8;

  explicit ByteCodes(const QuantizedMatrix&) {}

  template <class A>
  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, Half<A>& out) const {
    if constexpr (std::is_same_v<A, bf16>) {
      Half<float> steps;
      decode_whole(at, half, steps);
      FOVEAL_UNROLL for (int i = 0; i < 2; ++i) {
        out[i] = (F32)((U32)steps[2 * i] >> 16 | (U32)steps[2 * i + 1]);
      }
    } else {
      decode_whole(at, half, out);
    }
  }

  FOVEAL_INLINE void decode_whole(const std::uint8_t* at, int half, Half<float>& out) const {
    const U32 words = (U32)load(at + half * kPanel * kHalfSteps);
    FOVEAL_UNROLL for (int i = 0; i < kHalfSteps; ++i) {
      out[i] = __builtin_convertvector((I32)(words << (24 - 8 * i)) >> 24, F32);
    }
  }
};

// The absolute maximum of some values, from which their scale is computed.
struct Magnitude {
  float peak;
  float poison;  // NaN if any value is not finite, or else zero.
};

FOVEAL_INLINE Magnitude magnitude_of(const float* values, Range range) {
  F32 peaks{}, poison{};
  for (Index i = range.begin; i < range.end; i += kLanes) {
    const F32 x = load_up_to(values + i, range.end - i);
    peaks = max(max(x, -x), peaks);
    poison += x * 0;
  }
  return {max_lane(peaks), sum_lanes(poison)};
}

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
