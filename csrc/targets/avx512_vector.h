// The vector that the AVX-512 targets share.
#pragma once

using F32 = float __attribute__((vector_size(64)));
constexpr Index kLanes = 16;
constexpr int kMaxTilePanels = 4;

FOVEAL_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return _mm512_maskz_min_ps(0xffff, a, b); }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FOVEAL_INLINE F32 shuffle_bytes(F32 table, F32 indices) {
  return (F32)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

FOVEAL_INLINE void interleave_bytes(F32 lows, F32 highs, F32& first, F32& second) {
  first = (F32)_mm512_unpacklo_epi8((__m512i)lows, (__m512i)highs);
  second = (F32)_mm512_unpackhi_epi8((__m512i)lows, (__m512i)highs);
}

// Multiplies 16-bit integers, and rounds each product to its upper half, over 2^15.
FOVEAL_INLINE F32 scale_shorts(F32 a, F32 b) {
  return (F32)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
}

// GCC would take several instructions for each of these.
#define FOVEAL_WIDENING_LOADS

template <class T>
FOVEAL_INLINE auto load_integers(const std::byte* from) {
  if constexpr (sizeof(T) == 2) {
    return _mm512_maskz_cvtepu16_epi32(0xffff,
                                       _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  } else {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return std::is_signed_v<T> ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                               : _mm512_maskz_cvtepu8_epi32(0xffff, bytes);
  }
}

FOVEAL_INLINE F32 load_fp16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

#define FOVEAL_NARROWING_STORES

template <class T>
FOVEAL_INLINE void store_narrow(T* to, auto lanes) {
  if constexpr (sizeof(T) == 2) {
    _mm256_storeu_epi16(to, _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)lanes));
  } else {
    _mm_storeu_epi8(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)lanes));
  }
}

#define FOVEAL_SHORT_LOOKUP

// One instruction looks into 64 entries, and each further bit of the index picks one of two halves.
template <int kEntries>
FOVEAL_INLINE F32 look_up_shorts(const std::uint16_t* table, F32 indices) {
  const auto index = (__m512i)indices;
  if constexpr (kEntries == 64) {
    return (F32)_mm512_permutex2var_epi16(_mm512_loadu_si512(table), index,
                                          _mm512_loadu_si512(table + 32));
  } else {
    constexpr int kHalf = kEntries / 2;
    return (F32)_mm512_mask_blend_epi16(_mm512_test_epi16_mask(index, _mm512_set1_epi16(kHalf)),
                                        (__m512i)look_up_shorts<kHalf>(table, indices),
                                        (__m512i)look_up_shorts<kHalf>(table + kHalf, indices));
  }
}
