// The int8 GEMM: linear layers with 8-bit weights, whose inputs are rounded to 8 bits too.
//
// Each group of a row's inputs has a scale. Within a group the sum is an exact integer, and groups
// are added in order, so a row's bits do not depend on its batch.
#pragma once

#include "kernels/codes.h"
#include "kernels/linear.h"

#if defined(FOVEAL_BYTE_DOT)

using RoundedInput = Operand<std::int8_t>;

// Each group of inputs has one of these, stored after the kMaxDepth operands of its row.
struct InputGroup {
  float scale;
  std::int32_t start;  // The sum starts here, which cancels the kByteOffset in the weights.
};
constexpr Index kGroupSize = sizeof(InputGroup) / sizeof(RoundedInput);
constexpr Index kScaleAt = offsetof(InputGroup, scale) / sizeof(RoundedInput);
constexpr Index kStartAt = offsetof(InputGroup, start) / sizeof(RoundedInput);
static_assert(kMaxDepth + kDepthBlock / kInputGroup * kGroupSize <= kOperandStride);

inline void round_inputs(const float* from, Index count, RoundedInput* to) {
  using Rounded = RoundedInput __attribute__((vector_size(kLanes * sizeof(RoundedInput))));
  for (Index first = 0; first < count; first += kInputGroup) {
    const Index end = std::min(first + kInputGroup, count);
    const auto [peak, poison] = magnitude_of(from, {first, end});
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    F32 total{};
    for (Index i = first; i < end; i += kLanes) {
      const F32 rounded = load_up_to(from + i, end - i) * inverse + kRounder;
      const auto narrow = __builtin_convertvector((U32)rounded, Rounded);
      std::memcpy(to + i, &narrow, sizeof narrow);
      total += rounded - kRounder;
    }
    const float excess = sum_lanes(total) * kByteOffset, scale = peak / 127 + poison;
    const InputGroup group{scale, scale == scale ? -static_cast<std::int32_t>(excess) : 0};
    std::memcpy(to + kMaxDepth + first / kInputGroup * kGroupSize, &group, sizeof group);
  }
}

// Multiplies like multiply_tile, with the inputs' scales. int8_linear applies the weights' scales.
template <int R, int P>
void byte_tile(const RoundedInput* a, const Panels<std::int8_t>& b, Index first_panel,
               Rows<float> c, bool resume, Fetch fetch) {
  constexpr int V = P * kPanelVectors;
  const std::int8_t* panels[P];
  FOVEAL_UNROLL for (int p = 0; p < P; ++p) panels[p] = b.data + b.offsets[first_panel + p];
  const RoundedInput* group = a + kMaxDepth;
  for (Index k = 0; k < b.depth; group += kGroupSize, resume = true) {
    F32 sums[R][V];
    FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
      const F32 start = splat_word(group + r * kOperandStride + kStartAt);
      FOVEAL_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = start;
    }
    for (const Index end = std::min(k + kInputGroup, b.depth); k < end; k += 4) {
      FOVEAL_UNROLL for (int p = 0; p < P; ++p)
          prefetch_near(panels[p] + (k * kPanel + kNearLines * kLineBytes));
      __builtin_prefetch(fetch.from += fetch.step, 0, 2);
      multiply_step<R, V, std::int8_t>(a + k, panels, k * kPanel, sums);
    }
    FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
      const F32 scale = splat_word(group + r * kOperandStride + kScaleAt);
      FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
        const F32 before = resume ? load(c[r] + v * kLanes) : F32{};
        store(c[r] + v * kLanes,
              fmadd(__builtin_convertvector((I32)sums[r][v], F32), scale, before));
      }
    }
  }
}

template <>
struct Recipe<std::int8_t> {
  static constexpr Index kGrain = kInputGroup;
  static constexpr auto prepare = round_inputs;
  static constexpr auto kTiles = tile_table([]<int R, int P>() { return &byte_tile<R, P>; });
};

inline void multiply_int8(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const auto* codes = reinterpret_cast<const std::int8_t*>(w.codes);
  multiply_panels<std::int8_t>(op, PlainPanels<std::int8_t>{codes, w.depth, w.panel_bytes()}, task);
  const auto* scales = reinterpret_cast<const float*>(w.scale(task.panels.begin, 0));
  for (Index r = 0; r < task.rows.size(); ++r) {
    for (Index i = 0; i < task.panels.size() * kPanel; i += kLanes) {
      store(task.sums[r] + i, load(task.sums[r] + i) * load(scales + i));
    }
  }
}

inline void int8_linear(ThreadPool& pool, const Linear& op, const QuantizedMatrix& w, Range rows) {
  for_each_task(pool, op, w.panels, rows, plain_shape(pool, rows),
                [&](const Task& task) { multiply_int8(op, w, task); });
}

#else
constexpr std::nullptr_t int8_linear{};
#endif
