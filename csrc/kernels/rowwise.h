// Ops that treat each row alone: the norms, the soft-cap and rotary.
#pragma once

#include "kernels/vector.h"

constexpr Index kRowsPerTask = 16;

inline void norm_group(const Norm& op, Index row, Index first) {
  const Index width = op.size;
  const float* x = op.x[row] + first;
  float mean = 0;
  if (op.bias) {
    F32 sum{};
    for (Index i = 0; i < width; i += kLanes) sum += load_up_to(x + i, width - i);
    mean = sum_lanes(sum) / width;
  }
  F32 squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const F32 centred = load_up_to(x + i, width - i, mean) - mean;
    squares = fmadd(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + op.epsilon);
  const float *weight = op.weight, *bias = op.bias;
  const float* residual = op.residual.data ? op.residual[row] + first : nullptr;
  float* out = op.out[row] + first;
  for (Index i = 0; i < width; i += kLanes) {
    const Index left = width - i;
    F32 y = (load_up_to(x + i, left) - mean) * scale * load_up_to(weight + i, left);
    if (bias) y += load_up_to(bias + i, left);
    if (residual) y += load_up_to(residual + i, left);
    store_up_to(out + i, left, y);
  }
}

inline void norm(ThreadPool& pool, const Norm& op, Range rows) {
  pool.for_each_range(rows, kRowsPerTask, [&](Range range, Scratch&) {
    for (Index row = range.begin; row < range.end; ++row) {
      for (Index first = 0; first < op.x.width; first += op.size) norm_group(op, row, first);
    }
  });
}

inline void soft_cap(ThreadPool& pool, const SoftCap& op, Range rows) {
  // Rows of logits are long, so each is a task.
  pool.for_each(rows.size(), [&](Index task, Scratch&) {
    const Index row = rows.begin + task;
    for (Index i = 0; i < op.x.width; i += kLanes) {
      const Index left = op.x.width - i;
      store_up_to(op.out[row] + i, left, tanh(load_up_to(op.x[row] + i, left) / op.cap) * op.cap);
    }
  });
}

inline void rotary_row(const Rotary& op, Index row) {
  const Index half = op.angles.width / 2;
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const F32 cos = load_up_to(op.angles[row] + i, left);
    const F32 sin = load_up_to(op.angles[row] + half + i, left);
    for (Index at = i; at < op.x.width; at += 2 * half) {
      const F32 first = load_up_to(op.x[row] + at, left);
      const F32 second = load_up_to(op.x[row] + at + half, left);
      store_up_to(op.out[row] + at, left, first * cos - second * sin);
      store_up_to(op.out[row] + at + half, left, second * cos + first * sin);
    }
  }
}

inline void rotary(ThreadPool& pool, const Rotary& op, Range rows) {
  pool.for_each_range(rows, kRowsPerTask, [&](Range range, Scratch&) {
    for (Index row = range.begin; row < range.end; ++row) rotary_row(op, row);
  });
}
