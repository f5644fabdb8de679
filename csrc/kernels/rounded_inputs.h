// Rounds a product's inputs to bytes, with a scale for each block of a row.
//
// It takes a vector's worth of blocks at once, since one block alone is a chain of slow steps.
#pragma once

#include "kernels/integer_dots.h"
#include "kernels/scales.h"

// What a row has for each group of steps.
struct InputGroup {
  float scale;
  float sum;           // Minus the sum of the rounded inputs, which the minima multiply.
  std::int32_t start;  // The integer sum starts here, which cancels the codes' zero.
};

// The rows of one tile: inputs as [16 steps][row][16], and groups as [group][row].
template <class Dot>
struct RoundedRows {
  typename Dot::Input* inputs;
  InputGroup* groups;
};

// The largest magnitude of each block. As an integer, NaN is larger than any number.
// The values `ahead` further on are prefetched.
FOVEAL_INLINE F32 peaks_of(const float* from, Index block, Index blocks, Index ahead) {
  I32 peaks[kLanes];
  for (Index b = 0; b < kLanes; ++b) {
    I32 peak{};
    for (Index i = 0; b < blocks && i < block; i += kMinGroup, from += kMinGroup) {
      __builtin_prefetch(from + ahead, 0, 2);
      FOVEAL_UNROLL for (Index j = 0; j < kMinGroup; j += kLanes) {
        peak = max((I32)load(from + j) & 0x7fffffff, peak);
      }
    }
    peaks[b] = peak;
  }
  return (F32)reduce_each(peaks, [&](I32 a, I32 b) { return max(a, b); });
}

// Rounds `count` inputs, which are whole blocks, into the first of a tile's `height` rows. Blocks
// and groups are kSize long, unless that is 0.
template <class Dot, Index kSize>
void round_inputs(const QuantizedMatrix& w, Index given_group, const float* from, Index count,
                  RoundedRows<Dot> to, Index height, Index ahead) {
  const Index block = kSize ? kSize : w.input_block, group = kSize ? kSize : given_group;
  const int shift = std::countr_zero(static_cast<std::uint64_t>(block / group)), zero = w.zero;
  const float table_step = w.table_step;
  const auto add = [&](U32 a, U32 b) { return a + b; };
  U32 sums[kLanes];
  for (Index blocks = count / block; blocks > 0; blocks -= kLanes) {
    const F32 peaks = peaks_of(from, block, blocks, ahead);
    float inverses[kLanes], scales[kLanes];
    store(inverses, peaks > 1e-30f ? 127 / peaks : F32{});
    store(scales, peaks * (1.0f / 127) + peaks * 0);  // Infinity becomes NaN.
    for (Index first = 0, groups = std::min(blocks, kLanes) << shift; first < groups;
         first += kLanes) {
      const Index own = std::min(kLanes, groups - first);
      for (Index g = 0; g < own; ++g) {
        const F32 inverse = splat(inverses[(first + g) >> shift]);
        F32 sum{};
        for (Index k = 0; k < group; k += kMinGroup, to.inputs += height * kMinGroup) {
          FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v, from += kLanes) {
            const F32 shifted = load(from) * inverse + kRounder;
            store_narrow(to.inputs + v * kLanes, (U32)shifted);
            sum += shifted - kRounder;
          }
        }
        // The last two inputs of each quad are summed in the upper half.
        sums[g] = (U32) __builtin_convertvector(sum, I32) << (U32)(lane_numbers() & 2) * 8;
      }
      for (Index g = own; g < kLanes; ++g) sums[g] = U32{};
      std::int32_t totals[kLanes];
      store(totals, (F32)reduce_each(sums, add));
      for (Index g = 0; g < own; ++g, to.groups += height) {
        const int firsts = static_cast<std::int16_t>(totals[g]),
                  seconds = (totals[g] - firsts) >> 16;
        const float scale = scales[(first + g) >> shift];
        *to.groups = {scale * table_step, -scale * (firsts + seconds),
                      Dot::start(zero, firsts, seconds)};
      }
    }
  }
}
