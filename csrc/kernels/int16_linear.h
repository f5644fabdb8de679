// Linear layers in 16-bit integers, which x86 multiplies two at a time even without BF16, and Zen
// faster than bf16.
//
// A block's sum is an exact integer, and blocks are scaled and added in order, so a row's bits
// depend on nothing but that row.
#pragma once

#include "kernels/linear.h"

#if defined(FOVEAL_INT16_DOT)

// This keeps a length from being too short where squares underflow, and from being zero.
constexpr float kLeastSquares = 1e-30f;

// Winograd's rule adds an input to a weight, so each may have only half of the range.
constexpr float kLargestWeight = kUsesWinograd ? 16383 : 32767;

// A source of panels for multiply_panels, which also rounds the inputs.
class Int16Panels : public PlainPanels<std::int16_t> {
 public:
  Int16Panels(const Int16Matrix& w, const Task& task)
      : PlainPanels{w.data, w.depth, w.panel_size()},
        w_(w),
        rows_(task.rows.size()),
        panel_scales_(w.panel_scales()),
        roundings_(task.scratch.take<Rounding>(rows_ * w.blocks())) {}

  Index block() const { return w_.block(); }

  // A value that is not finite makes the scale so too, and with it all of the row's outputs.
  void round_inputs(const float* x, Index count, Index row, Index block, std::int16_t* to) const {
    F32 squares{}, older{};  // Two sums take turns, so that neither waits for its last step.
    for (Index i = 0; i < count; i += kLanes) {
      const F32 values = load_up_to(x + i, count - i);
      const F32 newest = fmadd(values, values, older);
      older = squares;
      squares = newest;
    }
    float total = sum_lanes(squares + older) + kLeastSquares;
    // No value's square exceeds its lane's sum, so this keeps every value within half the length.
    if constexpr (kUsesWinograd) total = std::max(total, 4 * max_lane(max(squares, older)));
    const float length = std::sqrt(total);
    const F32 inverse = splat(Int16Matrix::kInputLength / length);
    for (Index i = 0; i < count; i += kLanes) {
      const F32 rounded = fmadd(load_up_to(x + i, count - i), inverse, splat(kRounder));
      store_narrow(to + i, (U32)rounded);
    }
    roundings_[block * rows_ + row] = {length / Int16Matrix::kInputLength,
                                       kUsesWinograd ? row_start(to, ceil_div(count, 2)) : 0};
  }

  Scaling scaling(Index panel, Index block) const {
    return {roundings_ + block * rows_,
            w_.scales + panel * panel_scales_ + block * w_.block_scales(), panel_scales_};
  }

 private:
  const Int16Matrix& w_;
  Index rows_, panel_scales_;
  Rounding* roundings_;  // [block][row]
};

inline void int16_linear(ThreadPool& pool, const Linear& op, const Int16Matrix& w, Range rows) {
  constexpr TaskShape kWide = kUsesWinograd ? TaskShape{64, 192} : kWideTask;
  for_each_task(pool, op, w.panels, rows, plain_shape(pool, rows, kWide), [&](const Task& task) {
    multiply_panels<std::int16_t>(op, Int16Panels(w, task), task);
  });
}

// Rounds kLanes outputs' part of a block, in which each line has a pair of bf16 for each.
inline F32 round_weights(std::int16_t* first, Index lines) {
  const auto line = [&](Index i) { return first + i * 2 * kPanel; };
  F32 squares = splat(kLeastSquares), peak{};
  for (Index i = 0; i < lines; ++i) {
    const F32 even = even_bf16(load(line(i))), odd = odd_bf16(load(line(i)));
    squares += fmadd(even, even, odd * odd);
    peak = max(max(max(even, -even), max(odd, -odd)), peak);
  }
  F32 length;
  for (Index lane = 0; lane < kLanes; ++lane) length[lane] = std::sqrt(squares[lane]);
  const F32 scale = max(peak / kLargestWeight, length / Int16Matrix::kWeightLength),
            inverse = 1 / scale;
  for (Index i = 0; i < lines; ++i) {
    const U32 even = (U32)fmadd(even_bf16(load(line(i))), inverse, splat(kRounder));
    const U32 odd = (U32)fmadd(odd_bf16(load(line(i))), inverse, splat(kRounder));
    store(line(i), (F32)((even & 0xffff) | odd << 16));
  }
  return scale;
}

// The matrix holds bf16 weights before this, and is overwritten.
inline void round_to_int16(ThreadPool& pool, const Int16Matrix& w) {
  pool.for_each_range({0, w.panels}, ceil_div(w.panels, pool.size()), [&](Range panels, Scratch&) {
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      for (Index block = 0, k = 0, steps = w.block(); k < w.depth; ++block, k += steps) {
        std::int16_t* first = w.data + panel * w.panel_size() + k * kPanel;
        const Index lines = ceil_div(std::min(steps, w.depth - k), 2);
        for (Index lane = 0; lane < kPanel; lane += kLanes) {
          float* scales = w.scales_of(panel, block) + lane;
          store(scales, round_weights(first + 2 * lane, lines));
          if (w.has_starts) store(scales + kPanel, (F32)column_starts(first + 2 * lane, lines));
        }
      }
    }
  });
}

constexpr Int16Kernels kInt16Kernels{round_to_int16, int16_linear, kUsesWinograd};

#else
constexpr Int16Kernels kInt16Kernels{};
#endif
