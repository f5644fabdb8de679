// The ways to multiply unsigned codes by inputs that are rounded to signed bytes.
//
// Each has the type of an `Input`, and forms a quad of codes as AsBytes does. `first` and `add`
// multiply one such operand by a word of inputs, and `total` ends a sum. A sum that begins at
// `start` has each code less `zero`, given the sums of the quads' first and second two inputs.
#pragma once

#include "kernels/byte_codes.h"

// What is known of some inputs that were rounded to integers with one scale.
struct Rounding {
  float scale;         // It is not finite if an input was not.
  std::int32_t start;  // A sum of their products must start here, to come out right.
};

#if !defined(FOVEAL_NARROWING_STORES)
// Stores the low bytes of each lane, as many as an input has. GCC would move them one by one.
template <class Input>
FOVEAL_INLINE void store_narrow(Input* to, U32 lanes) {
  constexpr Index kBytes = 4 * sizeof(Input);  // Of a quartet of lanes.
  U32 picks;
  FOVEAL_UNROLL for (int i = 0; i < kLanes; ++i) {
    picks[i] = sizeof(Input) == 1 ? 0x0c080400 : 0x05040100 + i % 2 * 0x08080808;
  }
  const F32 gathered = shuffle_bytes((F32)lanes, (F32)picks);
  FOVEAL_UNROLL for (Index i = 0; i < kLanes / 4; ++i) {
    std::memcpy(to + 4 * i, reinterpret_cast<const char*>(&gathered) + 16 * i, kBytes);
  }
}
#endif

#if defined(FOVEAL_BYTE_DOT)

// Four products to a lane, in one instruction.
struct ByteDot : AsBytes {
  using Input = std::int8_t;

  FOVEAL_INLINE static F32 first(F32 x, F32 codes) { return add(F32{}, x, codes); }
  FOVEAL_INLINE static F32 add(F32 sum, F32 x, F32 codes) {
    return accumulate_bytes(sum, x, codes);
  }
  FOVEAL_INLINE static I32 total(F32 sum) { return (I32)sum; }
  static std::int32_t start(int zero, int firsts, int seconds) {
    return -zero * (firsts + seconds);
  }
};

using NarrowDot = ByteDot;

#if defined(FOVEAL_SIGNED_BYTE_DOT)
// The instruction takes both sides signed, so codes of 8 bits lose their zero of 128 first.
struct WideDot : ByteDot {
  FOVEAL_INLINE static F32 operand(F32 codes, int) { return (F32)((U32)codes ^ 0x80808080u); }
  static std::int32_t start(int, int, int) { return 0; }
};
#else
using WideDot = ByteDot;
#endif

constexpr Index kNarrowReach = 1 << 30;

#else

// Two products to each half of a lane, summed in 16 bits. That takes half the instructions of the
// next way. A sum may wrap on its way, as long as it ends in range.
struct NarrowDot : AsBytes {
  using Input = std::int8_t;

  FOVEAL_INLINE static F32 first(F32 x, F32 codes) { return multiply_bytes(x, codes); }
  FOVEAL_INLINE static F32 add(F32 sum, F32 x, F32 codes) {
    return accumulate_byte_pairs(sum, x, codes);
  }
  FOVEAL_INLINE static I32 total(F32 sum) { return (I32)add_halves(sum); }
  static std::int32_t start(int zero, int firsts, int seconds) {
    return (-zero * firsts & 0xffff) | static_cast<unsigned>(-zero * seconds) << 16;
  }
};

// Two products of whole bytes could overflow 16 bits, so these are multiplied as 16-bit integers.
struct WideDot {
  using Input = std::int16_t;
  static constexpr int kLines = 2;

  FOVEAL_INLINE static F32 operand(F32 codes, int line) { return widen_bytes(codes, line); }
  FOVEAL_INLINE static F32 first(F32 x, F32 codes) { return multiply_shorts(x, codes); }
  FOVEAL_INLINE static F32 add(F32 sum, F32 x, F32 codes) {
    return accumulate_shorts(sum, x, codes);
  }
  FOVEAL_INLINE static I32 total(F32 sum) { return (I32)sum; }
  static std::int32_t start(int zero, int firsts, int seconds) {
    return -zero * (firsts + seconds);
  }
};

// A narrow sum's steps times its largest value may be this: 512 / 2 * 127 is under 2^15.
constexpr Index kNarrowReach = 512;

#endif
