// Decodes a quantized matrix's codes to their values in registers, for products with exact inputs.
//
// A class reads a unit, which is two quads of steps, and `at` points at kLanes outputs of one.
#pragma once

#include "kernels/product.h"
#include "kernels/scales.h"

constexpr Index kUnitSteps = 2 * kQuadSteps;

// Looks up 16-bit values, whose low and high bytes are in two tables. Of each 16 indices, the first
// eight values go to `first` and the others to `second`.
FOVEAL_INLINE void look_up(F32 low, F32 high, F32 indices, F32& first, F32& second) {
  interleave_bytes(shuffle_bytes(low, indices), shuffle_bytes(high, indices), first, second);
}

// A quad of kLanes outputs: a vector for each step, or for each pair of steps in bf16.
template <class A>
using Quad = F32[kQuadSteps / kDepthStep<A>];

class NibbleCodes {
 public:
  static constexpr Index kUnitBytes = kLineBytes;

  explicit NibbleCodes(const QuantizedMatrix& matrix) {
    std::uint8_t planes[4][sizeof(F32)];
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int code = i % kTableSize;
      const float value = matrix.table ? matrix.table[code] : code - matrix.zero;
      const auto bits =
          std::bit_cast<std::uint32_t>(matrix.is_bf16 ? to_float(to_bf16(value)) : value);
      for (int byte = 0; byte < 4; ++byte) planes[byte][i] = bits >> 8 * byte;
    }
    for (int byte = 0; byte < 4; ++byte) planes_[byte] = load(planes[byte]);
  }

  // Decodes the upper 16 bits of each value, which are all of it in bf16.
  template <class A>
  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, Quad<A>& out) const {
    if constexpr (std::is_same_v<A, bf16>) {
      look_up(planes_[2], planes_[3], indices(at, half), out[0], out[1]);
    } else {
      Quad<bf16> pairs;
      decode<bf16>(at, half, pairs);
      FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
        out[i] = i % 2 ? odd_bf16(pairs[i / 2]) : even_bf16(pairs[i / 2]);
      }
    }
  }

  FOVEAL_INLINE void decode_whole(const std::uint8_t* at, int half, Quad<float>& out) const {
    decode<float>(at, half, out);
    Quad<bf16> rest;
    look_up(planes_[0], planes_[1], indices(at, half), rest[0], rest[1]);
    FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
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

// Codes of a byte each, which are integers or FP8. bf16 holds either kind exactly.
template <bool kIsFp8>
class ByteCodes {
 public:
  static constexpr Index kUnitBytes = 2 * kLineBytes;

  explicit ByteCodes(const QuantizedMatrix& w) : zero_(Bytes{} + std::uint8_t(w.zero)) {}

  template <class A>
  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, Quad<A>& out) const {
    if constexpr (std::is_same_v<A, bf16>) {
      Quad<float> steps;
      decode_whole(at, half, steps);
      FOVEAL_UNROLL for (int i = 0; i < 2; ++i) {
        out[i] = (F32)((U32)steps[2 * i] >> 16 | (U32)steps[2 * i + 1]);
      }
    } else {
      decode_whole(at, half, out);
    }
  }

  FOVEAL_INLINE void decode_whole(const std::uint8_t* at, int half, Quad<float>& out) const {
    const Bytes bytes = (Bytes)load(at + half * kLineBytes);
    FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
      const U32 highest = (U32)(kIsFp8 ? bytes : bytes - zero_) << (24 - 8 * i);
      out[i] = kIsFp8 ? from_e4m3(highest) : to_floats((I32)highest >> 24);
    }
  }

 private:
  using Bytes = std::uint8_t __attribute__((vector_size(sizeof(F32))));

  Bytes zero_;
};
