// Decodes a quantized matrix's codes to their values in registers, for products with exact inputs.
//
// A class reads a unit, which is two quads of steps, and `at` points at kLanes outputs of one.
#pragma once

#include "kernels/product.h"
#include "kernels/scales.h"

constexpr Index kUnitSteps = 2 * kQuadSteps;
constexpr Index kStripPanel = kStripDepth * kPanel;

// Finds the units of up to a strip's steps. Codes of other widths are first unpacked to bytes.
class Units {
 public:
  Units(const QuantizedMatrix& w, Scratch& scratch)
      : w_(w), bytes_(w.is_direct() ? nullptr : scratch.take<std::uint8_t>(kStripPanel)) {}

  const std::uint8_t* read(Index panel, Range steps) const {
    if (!bytes_) return w_.at(panel, steps.begin);
    unpacker_of<AsBytes>(w_)(w_, panel, steps, bytes_);
    return bytes_;
  }

 private:
  const QuantizedMatrix& w_;
  std::uint8_t* const bytes_;
};

// Looks up 16-bit values, whose low and high bytes are in two tables. Of each 16 indices, the first
// eight values go to `first` and the others to `second`.
FOVEAL_INLINE void look_up(F32 low, F32 high, F32 indices, F32& first, F32& second) {
  interleave_bytes(shuffle_bytes(low, indices), shuffle_bytes(high, indices), first, second);
}

// A quad of kLanes outputs: a vector for each step, or for each pair of steps in bf16.
template <class A>
using Quad = F32[kQuadSteps / kDepthStep<A>];

// Takes a quad that was decoded in bf16 to the type A.
template <class A>
FOVEAL_INLINE void from_pairs(const Quad<bf16>& pairs, Quad<A>& out) {
  FOVEAL_UNROLL for (int i = 0; i < kQuadSteps / kDepthStep<A>; ++i) {
    if constexpr (std::is_same_v<A, bf16>) {
      out[i] = pairs[i];
    } else {
      out[i] = i % 2 ? odd_bf16(pairs[i / 2]) : even_bf16(pairs[i / 2]);
    }
  }
}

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
    Quad<bf16> pairs;
    look_up(planes_[2], planes_[3], indices(at, half), pairs[0], pairs[1]);
    from_pairs<A>(pairs, out);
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

  FOVEAL_INLINE static F32 indices(const std::uint8_t* at, int half) {
    return (F32)((U32)load(at) >> 4 * half & 0x0f0f0f0fu);
  }

 private:
  F32 planes_[4];  // Plane i holds byte i of all 16 values, repeated to fill the vector.
};

// FP8 (E4M3), which bf16 holds exactly. A whole line of high bytes is made at once, and of low
// ones.
class Fp8Codes {
 public:
  static constexpr Index kUnitBytes = 2 * kLineBytes;

  explicit Fp8Codes(const QuantizedMatrix&) {
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int code = i % 16, as_normal = kBias << 8 | code << 4;
      const int wrong = code < 8 ? as_normal ^ static_cast<int>(to_bf16(code * 0x1p-9f)) : 0;
      low_fixes_[i] = wrong, high_fixes_[i] = wrong >> 8;
      order_[i] = code % 8 / 2 * 4 + code / 8 * 2 + code % 2;
    }
  }

  template <class A>
  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, Quad<A>& out) const {
    const U32 codes = (U32)shuffle_bytes(load(at + half * kLineBytes), (F32)order_);
    const U8 size = (U8)(codes & 0x7f7f7f7fu), small = size < 8 ? size : 8;
    const U32 low = codes << 4 & 0xf0f0f0f0u;
    const U32 high = ((codes >> 4 & 0x07070707u) + kBias * 0x01010101u) | (codes & 0x80808080u);
    Quad<bf16> pairs;
    interleave_bytes((F32)(low ^ (U32)shuffle_bytes((F32)low_fixes_, (F32)small)),
                     (F32)(high ^ (U32)shuffle_bytes((F32)high_fixes_, (F32)small)), pairs[0],
                     pairs[1]);
    from_pairs<A>(pairs, out);
  }

  FOVEAL_INLINE void decode_whole(const std::uint8_t* at, int half, Quad<float>& out) const {
    decode<float>(at, half, out);
  }

 private:
  static constexpr int kBias =
      120 >> 1;  // The difference of the exponents' biases, in a high byte.

  U8 order_;  // Puts four outputs' first two steps before their last two, for the interleave.
  U8 low_fixes_, high_fixes_;  // The eight smallest codes have no leading one. These bits flip.
};

// Integers of a byte each, which bf16 holds exactly.
class ByteCodes {
 public:
  static constexpr Index kUnitBytes = 2 * kLineBytes;

  explicit ByteCodes(const QuantizedMatrix& w) : zero_(U8{} + std::uint8_t(w.zero)) {}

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
    const U32 values = (U32)((U8)load(at + half * kLineBytes) - zero_);
    FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
      out[i] = to_floats((I32)(values << (24 - 8 * i)) >> 24);
    }
  }

 private:
  U8 zero_;
};
