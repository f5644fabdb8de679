// Decodes a quantized matrix's codes to the scaled int16 weights of an Int16Matrix, in registers.
//
// A class reads a unit, which is two quads of steps, and `at` points at kLanes outputs of one. A
// quad gives two lines. `factor` turns a scale, in units of the weights, into what `decode` takes,
// and `reach` is the largest value that a scale multiplies.
#pragma once

#include "kernels/codes.h"

// Rounds two floats to the two halves of each lane.
FOVEAL_INLINE F32 round_pairs(F32 even, F32 odd, F32 factor) {
  return (F32)(((U32)fmadd(even, factor, splat(kRounder)) & 0xffff) |
               (U32)fmadd(odd, factor, splat(kRounder)) << 16);
}

// What codes share whose values are fractions of `reach` in 16 bits, and their factors too.
struct FractionCodes {
  static constexpr bool kHasFractions = true;
  float reach;

  F32 factor(F32 scale) const { return round_pairs(scale, scale, splat(reach)); }

  FOVEAL_INLINE static void scale(F32 (&lines)[2], F32 factor, F32 minimum) {
    FOVEAL_UNROLL for (F32& line : lines) line =
        (F32)((U16)scale_shorts(line, factor) - (U16)minimum);
  }
};

class ShortNibbles : public FractionCodes {
 public:
  static constexpr Index kUnitBytes = kLineBytes;

  explicit ShortNibbles(const QuantizedMatrix& w) {
    const auto value = [&](int code) { return w.table ? w.table[code] : code - w.zero; };
    float peak = 1e-30f;
    for (int code = 0; code < kTableSize; ++code) peak = std::max(peak, std::abs(value(code)));
    // This is a multiple of 8 and of 15, so integers stay exact. A power of two would give many
    // ties, whose rounding is biased.
    reach = peak * 32768 / 32760;
    std::uint8_t low[sizeof(F32)], high[sizeof(F32)];
    for (int code = 0; code < kTableSize; ++code) {
      const auto bits = std::bit_cast<std::uint32_t>(value(code) / peak * 32760 + kRounder);
      for (Index i = code; i < std::ssize(low); i += kTableSize) low[i] = bits, high[i] = bits >> 8;
    }
    low_ = load(low), high_ = load(high);
  }

  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, F32 factor, F32 minimum,
                            F32 (&lines)[2]) const {
    look_up(low_, high_, NibbleCodes::indices(at, half), lines[0], lines[1]);
    scale(lines, factor, minimum);
  }

 private:
  F32 low_, high_;
};

// Integers that lie in a byte each.
class ShortBytes : public FractionCodes {
 public:
  static constexpr Index kUnitBytes = 2 * kLineBytes;

  explicit ShortBytes(const QuantizedMatrix& w) : shift_(U32{} + std::max(0, 7 - w.bits)) {
    const auto zero = std::uint8_t(w.zero << shift_[0]);
    zero_ = U8{} + zero;
    reach = 128 >> shift_[0];
  }

  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, F32 factor, F32 minimum,
                            F32 (&lines)[2]) const {
    const F32 values = (F32)((U8)((U32)load(at + half * kLineBytes) << shift_) - zero_);
    FOVEAL_UNROLL for (int i = 0; i < 2; ++i) {  // Two of each lane's bytes become high bytes.
      const U32 first = (U32)lane_numbers() % 4 * 4 + 2 * i;
      lines[i] = shuffle_bytes(values, (F32)(first * 0x01000100 + 0x01800080));
    }
    scale(lines, factor, minimum);
  }

 private:
  U32 shift_;
  U8 zero_;
};

// FP8's range is too wide for 16 bits, so it is scaled as floats.
struct ShortFp8 : Fp8Codes {
  static constexpr bool kHasFractions = false;
  static constexpr float reach = 480;

  using Fp8Codes::Fp8Codes;

  F32 factor(F32 scale) const { return scale; }

  FOVEAL_INLINE void decode(const std::uint8_t* at, int half, F32 factor, F32,
                            F32 (&lines)[2]) const {
    Quad<float> steps;
    decode_whole(at, half, steps);
    FOVEAL_UNROLL for (int i = 0; i < 2; ++i) {
      lines[i] = round_pairs(steps[2 * i], steps[2 * i + 1], factor);
    }
  }
};

// Returns `pick<Codes>()` for the class that decodes this matrix.
template <class Pick>
auto for_shorts_of(const QuantizedMatrix& w, Pick pick) {
  if (w.is_fp8) return pick.template operator()<ShortFp8>();
  if (w.bits == 4) return pick.template operator()<ShortNibbles>();
  return pick.template operator()<ShortBytes>();
}

// Decodes one block of one panel at a time.
template <class Codes>
class ShortDecoder {
 public:
  ShortDecoder(const QuantizedMatrix& w, Scratch& scratch)
      : codes_(w), scales_(w, w.whole_group(kStripDepth), scratch), units_(w, scratch) {
    std::fill_n(minima(0), StripScales::kPanelStride, 0.0f);
  }

  // Starts on a block. `ahead` is how many panels on the next one with these steps is.
  void read(Index panel, Range steps, Index ahead = 1) {
    scales_.decode({panel, panel + 1}, steps, ahead);
    first_ = units_.read(panel, steps), steps_ = steps.size();
  }

  // The most that a scaled value and a minimum add up to.
  F32 reach(int v) const {
    F32 most{};
    for (Index g = 0; g * scales_.group < steps_; ++g) {
      const F32 scale = load(factors(g) + v * kLanes), minimum = load(minima(g) + v * kLanes);
      const F32 sum = max(scale, -scale) * codes_.reach + max(minimum, -minimum);
      most = max(sum, most) + sum * 0;  // What is not finite stays so.
    }
    return most;
  }

  // Sets the value of 1 in each output's weights, once for each `read`.
  void set_scales(const float* scales) {
    FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const F32 inverse = 1 / load(scales + v * kLanes);
      for (Index g = 0; g * scales_.group < steps_; ++g) {
        float *factor = factors(g) + v * kLanes, *minimum = minima(g) + v * kLanes;
        store(factor, codes_.factor(load(factor) * inverse));
        if (scales_.has_minima) store(minimum, round_pairs(load(minimum), load(minimum), inverse));
      }
    }
  }

  // Calls `take(k, line, v, weights)` for each of the four lines of the unit at each step k.
  FOVEAL_INLINE void for_each_line(Index ahead_bytes, auto take) const {
    const Codes codes = codes_;
    const std::uint8_t* unit = first_;
    const float* factor = factors(0);
    for (Index k = 0, steps = steps_, group = scales_.group; k < steps; factor += kPanel) {
      for (const Index end = k + group; k < end; k += kUnitSteps, unit += Codes::kUnitBytes) {
        FOVEAL_UNROLL for (Index at = 0; ahead_bytes && at < Codes::kUnitBytes; at += kLineBytes) {
          __builtin_prefetch(unit + ahead_bytes + at);
        }
        FOVEAL_UNROLL for (int half = 0; half < 2; ++half) {
          FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            F32 lines[2];
            codes.decode(unit + v * sizeof(F32), half, load(factor + v * kLanes),
                         load(factor + StripScales::kMinima + v * kLanes), lines);
            FOVEAL_UNROLL for (int i = 0; i < 2; ++i) take(k, 2 * half + i, v, lines[i]);
          }
        }
      }
    }
  }

 private:
  float* factors(Index group) const { return scales_.data + group * kPanel; }
  float* minima(Index group) const { return factors(group) + StripScales::kMinima; }

  const Codes codes_;
  const StripScales scales_;
  const Units units_;
  const std::uint8_t* first_ = nullptr;
  Index steps_ = 0;
};
