// Weights as bytes with one scale an output, for inputs that are rounded to bytes too.
#pragma once

#include "types.h"

namespace foveal {

// A few large values would take up a byte's whole range. So inputs and weights are both rotated
// first (kernels/rotation.h), which keeps their product and spreads such values over many others.
// Before that, an input is multiplied by the root of its weights' norm, and they are divided by it.
struct Int8Matrix {
  static constexpr Index kGrain = 64;  // The depth is padded to a multiple of this.
  static constexpr Index kMostSteps = 1024;
  static constexpr int kZero = 128;

  std::uint8_t* codes = nullptr;  // [panel][depth / 4][16][4], each a weight plus kZero.
  float* scales = nullptr;        // [panel][16]
  float* factors = nullptr;       // What each input is multiplied by before it is rotated.
  Index panels = 0;
  Index inputs = 0;

  Index depth() const { return round_up(inputs, kGrain); }
  Index panel_size() const { return depth() * kPanel; }
};

}  // namespace foveal
