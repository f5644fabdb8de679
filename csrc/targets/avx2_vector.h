// The vector that the AVX2 targets share.
#pragma once

using F32 = float __attribute__((vector_size(32)));
constexpr Index kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 12;

FOVEAL_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#define FOVEAL_BYTE_SHUFFLE

FOVEAL_INLINE void look_up(F32 low, F32 high, F32 indices, F32& first, F32& second) {
  const __m256i lows = _mm256_shuffle_epi8((__m256i)low, (__m256i)indices);
  const __m256i highs = _mm256_shuffle_epi8((__m256i)high, (__m256i)indices);
  first = (F32)_mm256_unpacklo_epi8(lows, highs);
  second = (F32)_mm256_unpackhi_epi8(lows, highs);
}
