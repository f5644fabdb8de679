// Winograd's inner product: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1.
//
// It trades a multiplication for two additions, which pays where some vector pipes can only add.
// Some steps go this way and the others plainly, so that all pipes are busy. The last two terms
// belong to a row or to a column alone, and a sum starts at their negatives. In integers all this
// is exact, as long as every a + b fits 16 bits.
#pragma once

#include "kernels/vector.h"

#if defined(FOVEAL_WINOGRAD)
constexpr bool kUsesWinograd = true;
#else
constexpr bool kUsesWinograd = false;
#endif

// Of this many lines of an int16 panel, the first two make a pair.
constexpr Index kWinogradLines = 3;

FOVEAL_INLINE F32 add_shorts(F32 a, F32 b) { return (F32)((U16)a + (U16)b); }

#if defined(FOVEAL_INT16_DOT)

// Where the sums of kLanes outputs start, given their first line.
inline U32 column_starts(const std::int16_t* first, Index lines) {
  U32 sum{};
  for (Index i = 0; i + kWinogradLines <= lines; i += kWinogradLines) {
    sum -= (U32)accumulate_shorts(F32{}, load(first + i * 2 * kPanel),
                                  load(first + (i + 1) * 2 * kPanel));
  }
  return sum;
}

// Where a row's sums start. It has a word for each line, and three vectors after it must be
// readable.
inline std::int32_t row_start(const std::int16_t* row, Index lines) {
  const auto end = static_cast<std::int32_t>(lines - lines % kWinogradLines);
  F32 sums[kWinogradLines] = {};
  for (std::int32_t first = 0; first < end; first += kWinogradLines * kLanes) {
    FOVEAL_UNROLL for (int i = 0; i < kWinogradLines; ++i) {
      const I32 own = lane_numbers() + i * int{kLanes};
      const I32 begins_pair = (own % int{kWinogradLines} == 0) & (own < end - first);
      const std::int16_t* at = row + 2 * (first + i * kLanes);
      sums[i] = accumulate_shorts(sums[i], (F32)((I32)load(at) & begins_pair), load(at + 2));
    }
  }
  return -sum_lanes((U32)sums[0] + (U32)sums[1] + (U32)sums[2]);
}

#endif
