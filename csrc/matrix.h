// Weight matrices in panel order.
#pragma once

#include "thread_pool.h"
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

// Copies `count` checkpoint rows into `matrix` as its outputs from `first_output` on. Those fill
// the panels `first_panel`, `first_panel + panel_step`, and so on.
template <class Stored>
void pack_rows(ThreadPool& pool, const Matrix& matrix, Rows<const Stored> rows, Index count,
               Index first_output, Index first_panel, Index panel_step);

// Reads one output's weights back, which makes a packed matrix an embedding table too.
void unpack_row(const Matrix& matrix, Index output, float* row);

}  // namespace foveal
