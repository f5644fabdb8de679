// Weights as 16-bit integers, for processors that multiply those faster than floats.
#pragma once

#include <optional>

#include "formats/quantized_matrix.h"

namespace foveal {

// The depth is cut into blocks. In each, an output's weights have one scale, and so do a row's
// inputs. The scales bound the two vectors' lengths, and so by Cauchy and Schwarz their product
// fits 32 bits. That leaves each value three bits more than bf16 has, unless it is tiny beside the
// others in its block.
struct Int16Matrix {
  static constexpr Index kMostSteps = 512;
  // Rounding lengthens a vector by half the root of kMostSteps at most.
  static constexpr float kInputLength = 32750, kWeightLength = 65500;
  static_assert((kInputLength + 12.0) * (kWeightLength + 12.0) < 0x1p31 && kMostSteps <= 24 * 24);

  std::int16_t* data = nullptr;  // In the layout of bf16 panels.
  float* scales = nullptr;       // [panel][block][16]. The starts, if any, follow each 16.
  Index panels = 0;
  Index depth = 0;
  bool has_starts = false;  // They are the integers at which Winograd's sums start.
  // In place of `data`, weights that stay packed, and become int16 as they are multiplied.
  std::optional<QuantizedMatrix> codes{};

  Index panel_size() const { return round_up(depth, 2) * kPanel; }
  Index block() const { return codes ? kMostSteps : even_block(depth, kMostSteps); }
  Index blocks() const { return ceil_div(depth, block()); }
  Index block_scales() const { return kPanel * (1 + has_starts); }
  Index panel_scales() const { return blocks() * block_scales(); }
  float* scales_of(Index panel, Index block) const {
    return scales + panel * panel_scales() + block * block_scales();
  }

  void decode(Index output, float* row) const {
    const std::int16_t* panel = data + output / kPanel * panel_size();
    for (Index k = 0, lane = output % kPanel, steps = block(); k < depth; ++k) {
      row[k] =
          panel[panel_index<std::int16_t>(k, lane)] * scales_of(output / kPanel, k / steps)[lane];
    }
  }
};

}  // namespace foveal
