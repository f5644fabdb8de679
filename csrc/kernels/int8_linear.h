// Linear layers in bytes, whose inner loop is nothing but integer products.
//
// A task rotates and rounds its own inputs, with a scale for each block of a row. A block's sum is
// exact, and blocks are scaled and added in order, so a row's bits depend on nothing but that row.
#pragma once

#include "kernels/linear.h"
#include "kernels/rotation.h"

// A source of panels for multiply_panels, which also rounds the inputs.
class Int8Panels : public PlainPanels<std::uint8_t> {
 public:
  Int8Panels(const Int8Matrix& w, const Task& task)
      : PlainPanels{w.codes, w.depth(), w.panel_size()},
        w_(w),
        block_(round_up(even_block(depth, Int8Matrix::kMostSteps), kRotation)),
        rows_(task.rows.size()),
        roundings_(task.scratch.take<Rounding>(rows_ * ceil_div(depth, block_))) {}

  Index block() const { return block_; }

  void round_inputs(const float* x, Index count, Index row, Index block, WideDot::Input* to) const {
    const Index first = block * block_;
    alignas(kLineBytes) float rotated[Int8Matrix::kMostSteps];
    roundings_[block * rows_ + row] =
        rotate_and_round(x, w_.inputs - first, w_.factors + first, count, rotated, to);
  }

  Scaling scaling(Index panel, Index block) const {
    return {roundings_ + block * rows_, w_.scales + panel * kPanel, kPanel};
  }

 private:
  const Int8Matrix& w_;
  Index block_, rows_;
  Rounding* roundings_;  // [block][row]
};

inline void int8_linear(ThreadPool& pool, const Linear& op, const Int8Matrix& w, Range rows) {
  constexpr TaskShape kWidest{48, 192};  // Rounding the inputs costs more than copying them.
  for_each_task(pool, op, w.panels, rows, plain_shape(pool, rows, kWidest), [&](const Task& task) {
    multiply_panels<std::uint8_t>(op, Int8Panels(w, task), task);
  });
}

// The sum of the squares of one input's weights.
inline float column_squares(const Matrix& plain, Index k) {
  F32 squares[kPanelVectors] = {};
  for (Index panel = 0; panel < plain.panels; ++panel) {
    const float* line = static_cast<const float*>(plain.data) + panel * plain.panel_size();
    FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const F32 x = load(line + k * kPanel + v * kLanes);
      squares[v] += x * x;
    }
  }
  float lanes[kPanel];
  std::memcpy(lanes, squares, sizeof lanes);
  return std::accumulate(lanes, lanes + kPanel, 0.0f);
}

// `plain` holds floats.
inline void round_to_int8(ThreadPool& pool, const Matrix& plain, const Int8Matrix& w) {
  const Index depth = w.depth();
  std::vector<float> factors(depth);  // The weights'.
  pool.for_each_range({0, w.inputs}, kRotation, [&](Range inputs, Scratch&) {
    for (Index k = inputs.begin; k < inputs.end; ++k) {
      const float root = std::sqrt(std::sqrt(column_squares(plain, k)));
      w.factors[k] = rotation_factor(k, depth) * root;
      factors[k] = root > 0 ? rotation_factor(k, depth) / root : 0;
    }
  });
  pool.for_each(w.panels, [&](Index panel, Scratch& scratch) {
    float* row = scratch.take<float>(depth);
    auto* bytes = scratch.take<std::int8_t>(depth);
    for (Index lane = 0, output = panel * kPanel; lane < kPanel; ++lane, ++output) {
      unpack_row(plain, output, row);
      w.scales[output] = rotate_and_round(row, w.inputs, factors.data(), depth, row, bytes).scale;
      store_codes(bytes, depth, w.codes + panel * w.panel_size(), lane);
    }
  });
}
