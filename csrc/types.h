// The plain data that every kernel shares.
#pragma once

#include <bit>
#include <cstdint>

namespace foveal {

using Index = std::int64_t;

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

// The upper half of a float.
enum class bf16 : std::uint16_t {};

inline float to_float(float x) { return x; }
inline float to_float(bf16 x) { return std::bit_cast<float>(static_cast<std::uint32_t>(x) << 16); }

// Rounds to nearest, ties to even.
inline bf16 to_bf16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const bool is_nan = static_cast<std::int32_t>(bits & 0x7fffffff) > 0x7f800000;
  return static_cast<bf16>(is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Rows of `width` contiguous values. How many rows are in use is told when an op runs.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;
  Index width = 0;

  T* operator[](Index row) const { return data + row * stride; }
};

struct Range {
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
};

// The right-hand side of every product (weights, keys, values) is cut into panels of 16 outputs.
// A panel is stored step by step along the sum, one cache line a step:
//   float: [depth][16]
//   bf16:  [depth / 2][16][2], the order that a bf16 pair instruction reads
inline constexpr Index kPanel = 16;
inline constexpr Index kLineBytes = 64;

template <class W>
inline constexpr Index kDepthStep = sizeof(float) / sizeof(W);

template <class W>
constexpr Index panel_index(Index k, Index output) {
  constexpr Index step = kDepthStep<W>;
  return (k - k % step) * kPanel + output * step + k % step;
}

// The size that cuts a depth into the fewest nearly equal blocks of at most `most` steps.
constexpr Index even_block(Index depth, Index most) {
  return round_up(ceil_div(depth, ceil_div(depth, most)), kPanel);
}

// Part `index` of `range` cut into `parts` nearly equal parts, at multiples of `unit`.
inline Range share(Range range, Index index, Index parts, Index unit) {
  const Index units = ceil_div(range.size(), unit);
  return {range.begin + units * index / parts * unit,
          std::min(range.end, range.begin + units * (index + 1) / parts * unit)};
}

}  // namespace foveal
