// Quantized weight matrices in panel order. A weight is its code's value times its block's scale.
#pragma once

#include "formats/matrix.h"
#include "runtime/thread_pool.h"
#include "types.h"

namespace foveal {

// A panel's codes come in units of eight steps along the sum, and a unit has two halves.
//   8 bits: [half][16 outputs][4 steps]
//   4 bits: [4 quartets][2 pairs of steps][4 outputs][2 steps], with a half in each nibble. A byte
//           shuffle and an interleave turn that into pairs of bf16, one output to a lane.
inline constexpr Index kUnitSteps = 8;
inline constexpr Index kHalfSteps = 4;
inline constexpr Index kTableSize = 16;
inline constexpr Index kInputGroup = 128;  // The int8 GEMM rounds this many inputs per scale.

struct QuantizedMatrix {
  std::uint8_t* codes = nullptr;  // [panel][unit]
  const float* table = nullptr;   // The values of 4-bit codes. Null for signed 8-bit ones.
  const void* scales = nullptr;   // [panel][blocks()][16]
  // [panel][16], or null. Where blocks straddle rows, this is how many steps of each `block` use
  // that block's scale. The remaining steps use the next block's.
  const std::int32_t* splits = nullptr;
  Index panels = 0;
  Index depth = 0;
  Index block = 0;
  bool is_bf16 = false;  // Whether values may be rounded to bf16.
  // Whether this is for the int8 GEMM. The codes are then stored plus 128, with one scale a row.
  bool rounds_inputs = false;
  Index scale_bytes = sizeof(float);  // Or 2, for scales in bf16.

  Index unit_bytes() const { return kPanel * (table ? 4 : 8); }
  Index panel_bytes() const { return ceil_div(depth, kUnitSteps) * unit_bytes(); }
  Index blocks() const { return ceil_div(depth, block) + (splits != nullptr); }
  const std::uint8_t* unit(Index panel, Index k) const {
    return codes + panel * panel_bytes() + k / kUnitSteps * unit_bytes();
  }
  const std::byte* scale(Index panel, Index k) const {
    return static_cast<const std::byte*>(scales) +
           (panel * blocks() + k / block) * kPanel * scale_bytes;
  }
};

// Packs rows of codes, which are given one to a byte, into the matrix's panels.
void pack_codes(ThreadPool& pool, const QuantizedMatrix& matrix, Rows<const std::uint8_t> rows,
                PanelPosition position);

}  // namespace foveal
