// Linear layers, with their bias, activation, gate and residual.
#pragma once

#include "kernels/product.h"

// A task's inputs, sums and current weights stay in a core's own cache.
constexpr Index kTaskRows = 96;
constexpr Index kTaskPanels = 48;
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
    float* out = op.out[row] + outputs.begin;
    for (Index i = 0; i < outputs.size(); i += kLanes) {
      const Index at = gated ? i + (i & -kPanel) : i;  // Past the up panels so far.
      F32 y = load(sum + at);
      y = activate<Kind>(bias ? y + load(bias + at) : y);
      if (gated) {
        const F32 up = load(sum + at + kPanel);
        y *= bias ? up + load(bias + at + kPanel) : up;
      }
      if (residual) y += load_up_to(residual + i, outputs.size() - i);
      store_up_to(out + i, outputs.size() - i, y);
    }
  }
}

// In the order of Activation.
constexpr std::array kFinishRows = {
    finish_rows<Activation::kNone>, finish_rows<Activation::kSilu>, finish_rows<Activation::kGelu>,
    finish_rows<Activation::kGeluTanh>, finish_rows<Activation::kQuickGelu>};

template <class W>
void linear_task(const Linear& op, Range rows, Range panels, Scratch& scratch) {
  const Index depth = op.weight.depth, panel_size = op.weight.panel_size();
  const Index block = round_up(ceil_div(depth, ceil_div(depth, kDepthBlock)), kPanel);
  const Tiling tiling(rows.size(), kTileRows);
  const Index strip = tiling.panels, sums_stride = (panels.size() + 1) * kPanel;
  auto* inputs = scratch.take<Operand<W>>(rows.size() * kOperandStride);
  const Rows<float> sums{scratch.take<float>(rows.size() * sums_stride), sums_stride};
  Index offsets[kTaskPanels];
  for (Index p = 0; p < panels.size(); ++p) offsets[p] = p * panel_size;

  for (Index k = 0; k < depth; k += block) {
    const Index count = std::min(block, depth - k), padded = round_up(count, kDepthStep<W>);
    for (Index r = 0; r < rows.size(); ++r) {
      copy_operands(op.x[rows.begin + r] + k, count, inputs + r * kOperandStride);
    }
    const W* data = static_cast<const W*>(op.weight.data) + panels.begin * panel_size + k * kPanel;
    const Panels<W> weights{data, offsets, panels.size(), padded, padded};
    for (Index first = 0; first < panels.size(); first += strip) {
      const bool last = first + strip >= panels.size();
      const W* next = last ? data + block * kPanel : data + offsets[first + strip];
      const bool fetches = tiling.count > 1 && !(last && k + block >= depth);
      multiply_strip(inputs, tiling, weights, first, {sums.data + first * kPanel, sums.stride},
                     k > 0, {fetches ? next : nullptr, panel_size});
    }
  }
  kFinishRows[static_cast<int>(op.activation)](op, sums, rows, panels);
}

// Part `index` of `range` cut into `parts` nearly equal parts, at multiples of `unit`.
inline Range share(Range range, Index index, Index parts, Index unit) {
  const Index units = ceil_div(range.size(), unit);
  return {range.begin + units * index / parts * unit,
          std::min(range.end, range.begin + units * (index + 1) / parts * unit)};
}

inline void linear(ThreadPool& pool, const Linear& op, Range rows) {
  const Index panels = op.weight.panels;
  // Few rows are bound by memory, where equal shares matter more than whole tiles.
  const Index unit = rows.size() <= kTileRows ? 2 : std::lcm(2, tile_panels(kTileRows));
  const Index row_parts = ceil_div(rows.size(), kTaskRows);
  Index panel_parts = ceil_div(panels, kTaskPanels);
  // With few tasks, one left over would keep the other threads waiting.
  if (row_parts * panel_parts < 8 * pool.size()) {
    while (row_parts * panel_parts % pool.size() != 0) ++panel_parts;
    panel_parts = std::min(panel_parts, ceil_div(panels, unit));
  }
  const auto run_task = op.weight.is_bf16 ? linear_task<bf16> : linear_task<float>;
  pool.for_each(row_parts * panel_parts, [&](Index task, Scratch& scratch) {
    run_task(op, share(rows, task % row_parts, row_parts, kTileRows),
             share({0, panels}, task / row_parts, panel_parts, unit), scratch);
  });
}
