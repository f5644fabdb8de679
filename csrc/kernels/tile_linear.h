// Linear layers on AMX's tile registers, in bf16 and in bytes.
//
// Sixteen lines of a panel are just the tile that the instructions want on their right. Every row
// count takes this path, since tiles add in an order of their own, and a row's bits must not
// depend on its batch.
#pragma once

#include "kernels/int8_linear.h"
#include "kernels/screen.h"

constexpr Index kAmxRows = 16, kAmxBytes = kAmxRows * kLineBytes;
constexpr TaskShape kAmxTask{96, 48, kAmxRows};

// Some steps of one or two panels. Each has `whole` tiles, and perhaps a last one in `ends`.
struct TileStrip {
  const char* panels[2];
  Index whole;
  const char* ends;
};

// Multiplies R tiles of rows by P panels. Registers 0 to 3 hold sums, 4 and 5 inputs, 6 and 7
// weights.
template <class A, int R, int P>
void multiply_amx_tiles(const A* a, const TileStrip& b, Rows<float> c) {
  constexpr Index kStride = kOperandStride * sizeof(A);
  const auto each_sum = [](auto act) {
    act.template operator()<0, 0>();
    if constexpr (P > 1) act.template operator()<0, 1>();
    if constexpr (R > 1) act.template operator()<1, 0>();
    if constexpr (R > 1 && P > 1) act.template operator()<1, 1>();
  };
  each_sum([]<int r, int p>() { zero_tile<2 * r + p>(); });
  for (Index i = 0; i < b.whole + (b.ends != nullptr); ++i, a += kLineBytes / sizeof(A)) {
    each_sum([&]<int r, int p>() {
      if constexpr (p == 0) load_tile<4 + r>(a + r * kAmxRows * kOperandStride, kStride);
      if constexpr (r == 0) {
        load_tile<6 + p>(i < b.whole ? b.panels[p] + i * kAmxBytes : b.ends + p * kAmxBytes,
                         kLineBytes);
      }
      accumulate_tile<A, 2 * r + p, 4 + r, 6 + p>();
    });
  }
  each_sum([&]<int r, int p>() {
    store_tile<2 * r + p>(c[r * kAmxRows] + p * kPanel, c.stride * sizeof(float));
  });
}

// A source of bf16 panels, which rounds its inputs as Int8Panels does.
struct Bf16Panels : PlainPanels<bf16> {
  Index block() const { return round_up(PlainPanels::block(), 2 * kAmxRows); }

  // Zeros pad the inputs to a whole tile.
  void round_inputs(const float* x, Index count, Index, Index, bf16* to) const {
    copy_operands(x, count, to);
    std::fill(to + count, to + round_up(count, 2 * kAmxRows), bf16{});
  }
};

// Adds one block's part of some rows and panels to their sums.
template <class W, class Source>
void add_parts(const Source& w, Rows<float> parts, Range panels, Index block, Range rows,
               Rows<float> sums) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (int v = 0; v < panels.size() * kPanelVectors; ++v) {
      float* to = sums[row] + v * kLanes;
      const F32 part = load(parts[row - rows.begin] + v * kLanes), sum = block ? load(to) : F32{};
      if constexpr (kHasIntegerSums<W>) {
        store(to, w.scaling(panels.begin, block).add(sum, part, row, v));
      } else {
        store(to, part + sum);
      }
    }
  }
}

// A tile's rows beyond the task's hold anything, and their sums are dropped.
template <class W, class Source>
void multiply_by_tiles(const Linear& op, const Source& w, const Task& task) {
  using A = Operand<W>;
  constexpr std::array kShapes{&multiply_amx_tiles<A, 1, 1>, &multiply_amx_tiles<A, 1, 2>,
                               &multiply_amx_tiles<A, 2, 1>, &multiply_amx_tiles<A, 2, 2>};
  const auto [rows, panels, sums, scratch] = task;
  A* inputs = scratch.take<A>(round_up(rows.size(), kAmxRows) * kOperandStride);
  const Rows<float> parts{scratch.take<float>(4 * kAmxRows * kPanel), 2 * kPanel};
  char* ends = scratch.take<char>(2 * kAmxBytes);
  [[maybe_unused]] const TileRegisters registers;
  for (Index block = 0, k = 0; k < w.depth; ++block, k += w.block()) {
    const Index steps = std::min(w.block(), w.depth - k);
    for (Index r = 0; r < rows.size(); ++r) {
      w.round_inputs(op.x[rows.begin + r] + k, steps, r, block, inputs + r * kOperandStride);
    }
    const Index bytes = ceil_div(steps, kDepthStep<W>) * kLineBytes, rest = bytes % kAmxBytes;
    std::fill_n(ends, 2 * kAmxBytes, 0);
    for (Index first = panels.begin; first < panels.end; first += 2) {
      const Range own{first, std::min(first + 2, panels.end)};
      TileStrip strip{{}, bytes / kAmxBytes, rest ? ends : nullptr};
      for (Index p = 0; p < own.size(); ++p) {
        strip.panels[p] = reinterpret_cast<const char*>(w.at(first + p, k));
        std::copy_n(strip.panels[p] + bytes - rest, rest, ends + p * kAmxBytes);
      }
      for (Index r = 0; r < rows.size(); r += 2 * kAmxRows) {
        const Range tall{r, std::min(r + 2 * kAmxRows, rows.size())};
        kShapes[2 * (tall.size() > kAmxRows) + own.size() - 1](inputs + r * kOperandStride, strip,
                                                               parts);
        add_parts<W>(w, parts, own, block, tall,
                     {sums.data + (first - panels.begin) * kPanel, sums.stride});
      }
    }
  }
}

inline void multiply_bf16_tiles(const Linear& op, const Matrix& w, const Task& task) {
  const Bf16Panels source{{static_cast<const bf16*>(w.data), w.depth, w.panel_size()}};
  multiply_by_tiles<bf16>(op, source, task);
}

inline void tile_linear(ThreadPool& pool, const Linear& op, const Matrix& w, Range rows) {
  if (!w.is_bf16) return linear(pool, op, w, rows);
  for_each_task(pool, op, w.panels, rows, kAmxTask,
                [&](const Task& task) { multiply_bf16_tiles(op, w, task); });
}

inline void int8_tile_linear(ThreadPool& pool, const Linear& op, const Int8Matrix& w, Range rows) {
  for_each_task(pool, op, w.panels, rows, kAmxTask, [&](const Task& task) {
    multiply_by_tiles<std::uint8_t>(op, Int8Panels(w, task), task);
  });
}

constexpr Kernels with_tiles(Kernels kernels) {
  kernels.linear = tile_linear;
  kernels.int8_linear = int8_tile_linear;
  kernels.screened_linear = screened_linear<multiply_bf16_tiles>;
  return kernels;
}
