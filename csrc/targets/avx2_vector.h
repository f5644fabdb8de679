// The vector that the AVX2 targets share.
#pragma once

using F32 = float __attribute__((vector_size(32)));
constexpr Index kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 12, kMaxTilePanels = 4;

FOVEAL_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// A full tile that widens bf16 has no register to spare, and left to itself GCC spills a sum.
#define FOVEAL_FEW_REGISTERS

FOVEAL_INLINE F32 odd_bf16_frugally(F32 pairs) {
  static constexpr __m256i kHighHalves = __m256i{} + ~0x0000ffff0000ffff;
  asm volatile("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHighHalves));
  return pairs;
}

template <int R, int V>
FOVEAL_INLINE void keep_in_registers(F32 (&sums)[R][V]) {
#define FOVEAL_SUM(i) "+x"(sums[i / V][i % V])
  if constexpr (R * V == kTileVectors) {
    asm volatile(""
                 : FOVEAL_SUM(0), FOVEAL_SUM(1), FOVEAL_SUM(2), FOVEAL_SUM(3), FOVEAL_SUM(4),
                   FOVEAL_SUM(5), FOVEAL_SUM(6), FOVEAL_SUM(7), FOVEAL_SUM(8), FOVEAL_SUM(9),
                   FOVEAL_SUM(10), FOVEAL_SUM(11));
  }
#undef FOVEAL_SUM
}

FOVEAL_INLINE F32 shuffle_bytes(F32 table, F32 indices) {
  return (F32)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

FOVEAL_INLINE void interleave_bytes(F32 lows, F32 highs, F32& first, F32& second) {
  first = (F32)_mm256_unpacklo_epi8((__m256i)lows, (__m256i)highs);
  second = (F32)_mm256_unpackhi_epi8((__m256i)lows, (__m256i)highs);
}

// Multiplies 16-bit integers, and rounds each product to its upper half, over 2^15.
FOVEAL_INLINE F32 scale_shorts(F32 a, F32 b) {
  return (F32)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
}

// GCC would take several instructions for each of these.
#define FOVEAL_WIDENING_LOADS

template <class T>
FOVEAL_INLINE auto load_integers(const std::byte* from) {
  if constexpr (sizeof(T) == 2) {
    return _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  } else {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes);
  }
}

FOVEAL_INLINE F32 load_fp16(const std::byte* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
