// Rotates values by Hadamard matrices, and rounds them to bytes with one scale.
//
// The values are cut into runs of kRotation, and the rest into ever smaller powers of two. Each run
// is rotated by itself. Every target adds in the same order, so all of them give the same bytes.
#pragma once

#include "kernels/integer_dots.h"

constexpr Index kRotation = 256;

// What value `i` of `size` is multiplied by first. That keeps the length of its run, and a sign
// that looks random stops the values' mean from piling up in one result.
inline float rotation_factor(Index i, Index size) {
  const auto beyond = static_cast<std::uint64_t>(size ^ i);
  const float factor = 1 / std::sqrt(std::min<float>(kRotation, std::bit_floor(beyond)));
  const auto square = static_cast<std::uint32_t>((i + 1) * (i + 1));
  return square * 0x9e3779b1u >> 31 ? -factor : factor;
}

// The rounds of the fast transform whose pairs lie within one vector.
template <Index Distance = 1>
FOVEAL_INLINE F32 rotate_lanes(F32 x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    constexpr auto kAll = std::make_index_sequence<kLanes>{};
    F32 signs;
    FOVEAL_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & Distance ? -1 : 1;
    return rotate_lanes<2 * Distance>(fmadd(x, signs, exchange<Distance>(x, kAll)));
  }
}

// Rotates `size` values, a multiple of 16, after multiplying them by their factors. Returns each
// lane's largest magnitude. As an integer, NaN is larger than any number.
template <Index kRun = kRotation>
FOVEAL_INLINE I32 rotate(const float* from, const float* factors, Index size, float* to,
                         Index first, I32 peaks) {
  constexpr int V = kRun / kLanes;
  for (; first + kRun <= size; first += kRun) {
    F32 x[V];
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      x[v] = rotate_lanes(load(from + first + v * kLanes) * load(factors + first + v * kLanes));
    }
    FOVEAL_UNROLL for (int distance = 1; distance < V; distance *= 2) {
      FOVEAL_UNROLL for (int pair = 0; pair < V / 2; ++pair) {
        const int v = pair + (pair & -distance);
        const F32 sum = x[v] + x[v + distance];
        x[v + distance] = x[v] - x[v + distance];
        x[v] = sum;
      }
    }
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      store(to + first + v * kLanes, x[v]);
      peaks = max((I32)x[v] & 0x7fffffff, peaks);
    }
  }
  if constexpr (kRun > kPanel) return rotate<kRun / 2>(from, factors, size, to, first, peaks);
  return peaks;
}

// Pads `count` values to `size`, rotates them in `rotated`, and rounds them so that the largest
// becomes 127. The values may be in `rotated` already.
template <class Integer>
Rounding rotate_and_round(const float* values, Index count, const float* factors, Index size,
                          float* rotated, Integer* to) {
  if (count < size) {
    for (Index i = 0; i < size; i += kLanes) {
      store(rotated + i, i < count ? load_up_to(values + i, count - i) : F32{});
    }
    values = rotated;
  }
  const I32 peaks = rotate(values, factors, size, rotated, 0, I32{});
  const float peak = std::bit_cast<float>(max_lane(peaks));
  const F32 inverse = splat(peak > 1e-30f ? 127 / peak : 0);
  U32 sums{};
  for (Index i = 0; i < size; i += kLanes) {
    const U32 shifted = (U32)(load(rotated + i) * inverse + kRounder);
    store_narrow(to + i, shifted);
    sums += shifted;
  }
  const int sum = static_cast<std::int32_t>(sum_lanes(sums) << 10) >> 10;
  return {peak / 127, WideDot::start(Int8Matrix::kZero, sum, 0)};
}

// Puts one output's bytes into its lane of a panel.
FOVEAL_INLINE void store_codes(const std::int8_t* bytes, Index size, std::uint8_t* panel,
                               Index lane) {
  for (Index k = 0; k < size; k += kQuadSteps) {
    std::uint32_t quad;
    std::memcpy(&quad, bytes + k, sizeof quad);
    quad ^= 0x01010101u * Int8Matrix::kZero;
    std::memcpy(panel + panel_index<std::uint8_t>(k, lane), &quad, sizeof quad);
  }
}
