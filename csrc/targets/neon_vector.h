// The vector that the NEON targets share.
#pragma once

using F32 = float __attribute__((vector_size(16)));
constexpr Index kLanes = 4;
// A tile is six rows by one panel. Of 32 registers, four are left for weights and four are spare.
constexpr int kTileRows = 6, kTileVectors = 24, kMaxTilePanels = 2;

// These avoid FMAX and FMIN, which return a NaN from either side. The kernels need `b` then.
FOVEAL_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

// This multiplies by one lane of `a`, so a plain load will do. A broadcast would cost an FMA slot.
FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
  return sum;
}

FOVEAL_INLINE F32 shuffle_bytes(F32 table, F32 indices) {
  return (F32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

FOVEAL_INLINE void interleave_bytes(F32 lows, F32 highs, F32& first, F32& second) {
  first = (F32)vzip1q_u8((uint8x16_t)lows, (uint8x16_t)highs);
  second = (F32)vzip2q_u8((uint8x16_t)lows, (uint8x16_t)highs);
}
