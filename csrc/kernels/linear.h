// Linear layers, with their bias, activation, gate and residual.
#pragma once

#include "kernels/product.h"

// A task is sized so that its inputs, sums and current weights stay in a core's own cache.
struct TaskShape {
  Index rows, panels;
  Index tile_rows = kTileRows;
};
constexpr TaskShape kTallTask{96, 48};     // Reads or decodes the weights half as often.
constexpr TaskShape kWideTask{48, 96};     // Copies the inputs half as often.
constexpr Index kFewRows = 3 * kTileRows;  // Up to this many rows, a GEMM is memory-bound.
constexpr Index kRowsAhead = 3;
constexpr Index kDepthBlock = 768;
static_assert(kDepthBlock <= kMaxDepth);

template <Activation Kind>
void finish_rows(const Linear& op, Rows<float> sums, Range rows, Range panels) {
  const Index step = op.gated ? 2 : 1;
  const Range outputs{panels.begin / step * kPanel,
                      std::min(panels.end / step * kPanel, op.out.width)};
  const float* bias = op.bias ? op.bias + panels.begin * kPanel : nullptr;
  const bool gated = op.gated;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* sum = sums[row - rows.begin];
    const float* residual = op.residual.data ? op.residual[row] + outputs.begin : nullptr;
    const float* factor = op.factor.data ? op.factor[row] + outputs.begin : nullptr;
    const float* addend = op.addend.data ? op.addend[row] + outputs.begin : nullptr;
    float* out = op.out[row] + outputs.begin;
    for (Index i = 0; i < outputs.size(); i += kLanes) {
      const Index at = gated ? i + (i & -kPanel) : i;  // This skips the interleaved up panels.
      F32 y = load(sum + at);
      if (addend) y += load_up_to(addend + i, outputs.size() - i);
      y = activate<Kind>(bias ? y + load(bias + at) : y);
      if (gated) {
        F32 up = load(sum + at + kPanel);
        if (addend) up += load_up_to(addend + op.out.width + i, outputs.size() - i);
        if (bias) up += load(bias + at + kPanel);
        y *= Kind == Activation::kClampedSwiglu ? clamp(up, -kSwigluLimit, kSwigluLimit) + 1 : up;
      }
      if (factor) y *= load_up_to(factor + i, outputs.size() - i);
      if (residual) y += load_up_to(residual + i, outputs.size() - i);
      store_up_to(out + i, outputs.size() - i, y);
    }
  }
}

constexpr auto kFinishRows = activation_table([]<Activation Kind>() { return &finish_rows<Kind>; });

// A strip is the panels multiplied together. Few rows get the narrowest that still hides fetching.
inline Index widest_strip(Index rows) {
  if (rows > kTileRows) return ceil_div(rows, std::min(kTileRows, 6));
  if (kUsesWinograd) return 1;
  return rows <= kGemvRows && best_reading() == Reading::kOneStream ? 1 : kMaxTilePanels;
}

// A source of panels for multiply_panels, whose weights need no decoding.
template <class W>
struct PlainPanels {
  const W* data;
  Index depth, stride;

  Index block() const { return even_block(depth, kDepthBlock); }
  Index panel_size() const { return stride; }
  const W* at(Index panel, Index k) const { return data + panel * stride + k * kPanel; }
  const W* strip(Range panels, Range steps) const { return at(panels.begin, steps.begin); }
  NextStrip next(Index panel, Index k) const { return {at(panel, k), stride * Index{sizeof(W)}}; }
};

// With many rows, each block of the depth goes through all strips, so its inputs stay in cache.
// With few, each strip goes through all blocks, so the weights are read in memory order.
template <class W, class Source>
void multiply_panels(const Linear& op, const Source& w, const Task& task) {
  const auto [rows, panels, sums, scratch] = task;
  const bool is_few = rows.size() <= kFewRows;
  const Index block = w.block();
  // Panels as shallow as an adapter's lie so close that several are still one stream.
  const Tiling tiling(rows.size(), kTileRows,
                      w.depth <= 64 ? kMaxTilePanels : widest_strip(rows.size()));
  const Index blocks = ceil_div(w.depth, block), strips = ceil_div(panels.size(), tiling.panels);
  const Index block_inputs = rows.size() * kOperandStride;
  auto* inputs = scratch.take<Operand<W>>(block_inputs * (is_few ? blocks : 1));
  const bool prefetches = rows.size() > kGemvRows || best_reading() != Reading::kStreams;
  const bool decodes = !std::derived_from<Source, PlainPanels<W>>;
  const bool fetches = decodes || (kUsesWinograd ? rows.size() > kGemvRows : tiling.count > 1);
  Index offsets[kMaxTilePanels];
  for (Index p = 0; p < kMaxTilePanels; ++p) offsets[p] = p * w.panel_size();

  // A turn multiplies one strip by one block. This returns its first panel and its first step.
  const auto place = [&](Index turn) {
    return std::pair(panels.begin + (is_few ? turn / blocks : turn % strips) * tiling.panels,
                     (is_few ? turn % blocks : turn / strips) * block);
  };
  for (Index turn = 0; turn < blocks * strips; ++turn) {
    const auto [first, k] = place(turn);
    const auto [next_first, next_k] = place(turn + 1);
    const Range own{first, std::min(first + tiling.panels, panels.end)},
        steps{k, std::min(k + block, w.depth)};
    Operand<W>* a = inputs + (is_few ? k / block * block_inputs : 0);
    for (Index r = 0; first == panels.begin && r < rows.size(); ++r) {
      const float* x = op.x[rows.begin + r] + k;
      if constexpr (kHasIntegerSums<W>) {
        // Rounding waits for a whole row, so the processor would not reach the next ones by itself.
        const float* later = op.x[std::min(rows.begin + r + kRowsAhead, rows.end - 1)] + k;
        for (Index i = 0; i < steps.size(); i += kPanel) __builtin_prefetch(later + i, 0, 2);
        w.round_inputs(x, steps.size(), r, k / block, a + r * kOperandStride);
      } else {
        copy_operands(x, steps.size(), a + r * kOperandStride);
      }
    }
    const Index padded = round_up(steps.size(), kDepthStep<W>);
    Panels<W> strip{w.strip(own, steps), offsets, own.size(), padded, padded};
    strip.prefetches = prefetches;
    const Rows<float> own_sums{sums.data + (first - panels.begin) * kPanel, sums.stride};
    const NextStrip next =
        fetches && turn + 1 < blocks * strips ? w.next(next_first, next_k) : NextStrip{};
    Scaling scaling;
    if constexpr (kHasIntegerSums<W>) scaling = w.scaling(first, k / block);
    multiply_strip<W>(a, tiling, strip, 0, {own_sums, k > 0, scaling}, next);
  }
}

template <class W>
void multiply_task(const Linear& op, const Matrix& w, const Task& task) {
  multiply_panels<W>(op, PlainPanels<W>{static_cast<const W*>(w.data), w.depth, w.panel_size()},
                     task);
}

inline void multiply_plain(const Linear& op, const Matrix& w, const Task& task) {
  (w.is_bf16 ? multiply_task<bf16> : multiply_task<float>)(op, w, task);
}

// Lets `multiply` compute a task's sums, then applies the bias, activation, gate and residual.
template <class Multiply>
void run_task(const Linear& op, Range rows, Range panels, Scratch& scratch,
              const Multiply& multiply) {
  const Index stride = (panels.size() + 1) * kPanel;
  const Rows<float> sums{scratch.take<float>(rows.size() * stride), stride};
  multiply(Task{rows, panels, sums, scratch});
  kFinishRows[static_cast<int>(op.activation)](op, sums, rows, panels);
}

// The counts of parts, by rows and by panels, with which the last task ends soonest. `unit` is the
// fewest panels of a part.
inline std::pair<Index, Index> cut_layer(Index rows, Index panels, Index unit, TaskShape shape,
                                         Index threads) {
  const Index fewest = ceil_div(rows, shape.rows), panel_parts = ceil_div(panels, shape.panels);
  std::pair best(fewest, panel_parts);
  if (fewest * panel_parts >= 16 * threads) return best;
  const Index tiles = ceil_div(rows, shape.tile_rows), units = ceil_div(panels, unit);
  const Index most = rows <= kFewRows ? 1 : std::min(tiles, 2 * fewest + 2);
  for (Index parts = fewest, least = std::numeric_limits<Index>::max(); parts <= most; ++parts) {
    const Index waves = ceil_div(parts * panel_parts, threads);
    const Index across = std::min(units, waves * threads / parts);
    // Reading the weights costs about as much as 12 more rows, and the inputs as 6 more panels.
    const Index height = ceil_div(waves * tiles, parts) * shape.tile_rows + waves * 12;
    const Index time = height * (ceil_div(units, across) * unit + 6);
    if (time < least) least = time, best = {parts, across};
  }
  return best;
}

// Splits a layer into tasks by rows and panels, and runs them on the pool.
template <class Multiply>
void for_each_task(ThreadPool& pool, const Linear& op, Index panels, Range rows, TaskShape shape,
                   const Multiply& multiply) {
  // Few rows are bound by memory, where equal shares matter more than whole tiles.
  const Index unit = rows.size() <= kTileRows ? 1 + op.gated : std::lcm(2, tile_panels(kTileRows));
  const auto parts = cut_layer(rows.size(), panels, unit, shape, pool.size());
  pool.for_each(parts.first * parts.second, [&](Index task, Scratch& scratch) {
    const Range own_rows = share(rows, task % parts.first, parts.first, shape.tile_rows);
    const Range own_panels = share({0, panels}, task / parts.first, parts.second, unit);
    run_task(op, own_rows, own_panels, scratch, multiply);
  });
}

// Wide tasks are a little faster, until many cores share the memory's bandwidth.
inline TaskShape plain_shape(const ThreadPool& pool, Range rows, TaskShape wide = kWideTask) {
  return rows.size() > kFewRows && pool.size() <= 8 ? wide : kTallTask;
}

inline void linear(ThreadPool& pool, const Linear& op, const Matrix& w, Range rows) {
  for_each_task(pool, op, w.panels, rows, plain_shape(pool, rows),
                [&](const Task& task) { multiply_plain(op, w, task); });
}
