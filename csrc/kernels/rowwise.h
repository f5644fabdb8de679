// Ops that treat each row alone: the norms, the soft-cap, elementwise arithmetic and rotary.
#pragma once

#include "kernels/vector.h"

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
  pool.for_each_row_range(rows, op.x.width, [&](Range range, Scratch&) {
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

template <Activation Kind>
void elementwise_row(const Elementwise& op, Index row) {
  const Index width = op.x.width;
  const bool is_wide = op.factor.width == width, is_narrow = op.factor.data && !is_wide;
  const Index run = is_narrow ? width / op.factor.width : width;
  for (Index first = 0; first < width; first += run) {
    const float scale = is_narrow ? op.factor[row][first / run] * op.scale : op.scale;
    for (Index i = first; i < first + run; i += kLanes) {
      const Index left = first + run - i;
      F32 y = activate<Kind>(load_up_to(op.x[row] + i, left)) * scale;
      if (is_wide) y *= load_up_to(op.factor[row] + i, left);
      if (op.residual.data) y += load_up_to(op.residual[row] + i, left);
      store_up_to(op.out[row] + i, left, clamp(y, op.low, op.high));
    }
  }
}

inline void elementwise(ThreadPool& pool, const Elementwise& op, Range rows) {
  constexpr auto kRows = activation_table([]<Activation Kind>() { return &elementwise_row<Kind>; });
  const auto run_row = kRows[static_cast<int>(op.activation)];
  pool.for_each_row_range(rows, op.x.width, [&](Range range, Scratch&) {
    for (Index row = range.begin; row < range.end; ++row) run_row(op, row);
  });
}

inline void rotary_row(const Rotary& op, Index row) {
  const Index pairs = op.angles.width / 2, distance = op.distance;
  const float *x = op.x[row], *cosines = op.angles[row], *sines = cosines + pairs;
  float* out = op.out[row];
  if (2 * pairs < op.head_dim && out != x) std::copy_n(x, op.x.width, out);
  if (distance == 1) {
    for (Index head = 0; head < op.x.width; head += op.head_dim) {
      for (Index i = 0, at = head; i < pairs; ++i, at += 2) {
        const float first = x[at], second = x[at + 1];
        out[at] = first * cosines[i] - second * sines[i];
        out[at + 1] = second * cosines[i] + first * sines[i];
      }
    }
    return;
  }
  for (Index run = 0; run < pairs; run += distance) {
    for (Index i = 0; i < distance; i += kLanes) {
      const Index left = distance - i;
      const F32 cos = load_up_to(cosines + run + i, left), sin = load_up_to(sines + run + i, left);
      for (Index at = 2 * run + i; at < op.x.width; at += op.head_dim) {
        const F32 first = load_up_to(x + at, left), second = load_up_to(x + at + distance, left);
        store_up_to(out + at, left, first * cos - second * sin);
        store_up_to(out + at + distance, left, second * cos + first * sin);
      }
    }
  }
}

inline void rotary(ThreadPool& pool, const Rotary& op, Range rows) {
  pool.for_each_row_range(rows, op.x.width, [&](Range range, Scratch&) {
    for (Index row = range.begin; row < range.end; ++row) rotary_row(op, row);
  });
}
