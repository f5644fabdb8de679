// Finds a bf16 layer's largest output exactly, by screening with an 8-bit copy of half the size.
//
// Each output of the copy is off by at most |x| times that output's bound. Only the panels that may
// hold the largest are multiplied in bf16, and those are bit-identical to a plain linear layer.
#pragma once

#include "kernels/quantized_linear.h"

// The largest relative error of one rounding in a dot product.
#if defined(FOVEAL_ROUNDS_TO_ODD)
constexpr float kRoundoff = 0x1p-23f;
#else
constexpr float kRoundoff = 0x1p-24f;
#endif

// Loads steps k and k + 1 of kLanes outputs, as pairs of bf16.
FOVEAL_INLINE F32 load_pairs(const bf16* lanes, Index k) { return load(lanes + k * kPanel); }

inline void screen_lanes(const bf16* lanes, Index depth, std::uint8_t* codes, float* scales,
                         float* bounds) {
  F32 peak{}, norm{}, error{};
  for (Index k = 0; k < depth; k += 2) {
    const F32 even = even_bf16(load_pairs(lanes, k)), odd = odd_bf16(load_pairs(lanes, k));
    peak = max(peak, max(max(even, -even), max(odd, -odd)));
  }
  const F32 scale = max(peak / 127, splat(1e-20f)), inverse = 1 / scale;
  for (Index k = 0; k < depth; k += kQuadSteps, codes += kQuadSteps * kPanel) {
    U32 word{};
    FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
      const F32 pairs = load_pairs(lanes, k + i / 2 * 2);
      const F32 weight = i % 2 ? odd_bf16(pairs) : even_bf16(pairs);
      const F32 rounded = weight * inverse + kRounder;
      const F32 miss = weight - (rounded - kRounder) * scale;
      word |= ((U32)rounded & 0xffu) << 8 * i;
      norm = fmadd(weight, weight, norm);
      error = fmadd(miss, miss, error);
    }
    store(codes, (F32)(word ^ 0x80808080u));
  }
  store(scales, scale);
  // The exact and the 8-bit sum each round once a step, by at most kRoundoff * |x| * |weights|.
  // Doubling that covers the rounding here. The last term covers squares that were flushed to zero.
  for (Index i = 0; i < kLanes; ++i) {
    bounds[i] = std::sqrt(error[i]) + depth * (4 * kRoundoff * std::sqrt(norm[i]) + 1e-18f);
  }
}

inline void make_screen(ThreadPool& pool, const Matrix& w, const Screen& screen) {
  pool.for_each_range({0, w.panels}, 256, [&](Range panels, Scratch&) {
    for (Index p = panels.begin; p < panels.end; ++p) {
      for (Index lane = 0; lane < kPanel; lane += kLanes) {
        screen_lanes(static_cast<const bf16*>(w.data) + p * w.panel_size() + 2 * lane, w.depth,
                     screen.copy.codes + p * screen.copy.panel_bytes() + lane * kQuadSteps,
                     screen.scales + p * kPanel + lane, screen.bounds + p * kPanel + lane);
      }
    }
  });
}

// Raises a row of estimates to upper bounds, and lists the panels that may hold the largest.
inline void find_contenders(const float* x, Index depth, const float* bounds, float* out,
                            Index outputs, std::vector<Index>& panels) {
  double squares = 0;
  for (Index k = 0; k < depth; ++k) squares += double{x[k]} * x[k];
  const auto reach = static_cast<float>(1.01 * std::sqrt(squares));  // bf16 may round x up.
  F32 floors = splat(-kInfinity);
  for (Index i = 0; i < outputs; i += kLanes) {
    const F32 estimate = load_up_to(out + i, outputs - i, -kInfinity);
    const F32 slack = load(bounds + i) * reach;
    floors = max(estimate - slack, floors);
    store_up_to(out + i, outputs - i, estimate + slack);
  }
  const float floor = max_lane(floors);
  for (Index i = 0; i < outputs; i += kLanes) {
    if (max_lane(load_up_to(out + i, outputs - i, -kInfinity)) >= floor)
      panels.push_back(i / kPanel);
  }
}

// `kMultiply` is the product that a plain linear layer has.
template <auto kMultiply = multiply_task<bf16>>
void screened_linear(ThreadPool& pool, const Linear& op, const Matrix& w, const Screen& screen,
                     Range rows) {
  quantized_linear(pool, op, screen.copy, rows);
  std::vector<Index> panels;
  for (Index r = rows.begin; r < rows.end; ++r) {
    find_contenders(op.x[r], w.depth, screen.bounds, op.out[r], op.out.width, panels);
  }
  std::ranges::sort(panels);
  panels.erase(std::ranges::unique(panels).begin(), panels.end());
  pool.for_each(std::ssize(panels), [&](Index task, Scratch& scratch) {
    run_task(op, rows, {panels[task], panels[task] + 1}, scratch,
             [&](const Task& own) { kMultiply(op, w, own); });
  });
}
