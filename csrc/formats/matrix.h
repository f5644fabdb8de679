// Weight matrices in panels. A panel interleaves 16 outputs along the depth, which is the inputs.
#pragma once

#include "runtime/thread_pool.h"
#include "types.h"

namespace foveal {

// A view of [panels][padded depth * 16] weights, zero wherever padded. In a gated matrix, gate and
// up panels alternate.
struct Matrix {
  void* data = nullptr;
  bool is_bf16 = false;
  Index panels = 0;
  Index depth = 0;

  Index panel_size() const { return round_up(depth, 2) * kPanel; }
};

enum class fp16 : std::uint16_t {};

// Where `count` checkpoint rows go: they are the outputs from `first_output` on, and outputs fill
// the panels `first_panel`, `first_panel + panel_step`, and so on.
struct PanelPosition {
  Index count, first_output, first_panel, panel_step;

  Index panel(Index row) const { return first_panel + (first_output + row) / kPanel * panel_step; }

  // Calls `pack(first_row, panel, lanes)` for each panel that has some of the rows, in parallel.
  template <class Pack>
  void for_each_panel(ThreadPool& pool, const Pack& pack) const {
    const Range all{first_output / kPanel, ceil_div(first_output + count, kPanel)};
    // Each thread takes one long run, so that threads fault in different huge pages.
    pool.for_each_range(all, ceil_div(all.size(), pool.size()), [&](Range range, Scratch&) {
      for (Index start = range.begin * kPanel; start < range.end * kPanel; start += kPanel) {
        const Range lanes{std::max<Index>(first_output - start, 0),
                          std::min(first_output + count - start, kPanel)};
        const Index row = start + lanes.begin - first_output;
        pack(row, panel(row), lanes);
      }
    });
  }

  // Calls `pack(row, panel, lane)` for each of the rows.
  template <class Pack>
  void for_each(ThreadPool& pool, const Pack& pack) const {
    for_each_panel(pool, [&](Index row, Index panel, Range lanes) {
      for (Index lane = lanes.begin; lane < lanes.end; ++lane) pack(row++, panel, lane);
    });
  }
};

template <class Stored>
void pack_rows(ThreadPool& pool, const Matrix& matrix, Rows<const Stored> rows,
               PanelPosition position);

// Reads one output's weights back, which makes a packed matrix an embedding table too.
void unpack_row(const Matrix& matrix, Index output, float* row);

}  // namespace foveal
