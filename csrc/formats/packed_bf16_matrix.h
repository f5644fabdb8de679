// Packed bf16: a lossless format that stores bf16 weights in 12 bits each.
#pragma once

#include <vector>

#include "types.h"

namespace foveal {

inline constexpr Index kUnitSteps = 8;

// A weight's low byte is kept as it is. Its high byte, the sign and most of the exponent, becomes a
// 4-bit index into a table that a quartet of neighbouring outputs shares. The table covers the 16
// binades from their largest weight down. Any smaller weight is stored whole, as a patch.
//
// A unit packs kUnitSteps steps, four cache lines of a plain panel, into three lines. The first two
// each interleave the low bytes of two plain lines. The third has all the 4-bit indices.
struct PackedBf16Matrix {
  static constexpr Index kUnitValues = kUnitSteps * kPanel;
  static constexpr Index kUnitBytes = kUnitValues * 3 / 2;
  static constexpr Index kTableBytes = 64;

  struct Patch {
    std::int32_t unit;
    std::uint8_t place;  // The index among the unit's values, in the order of a plain panel.
    bf16 value;
  };

  Index panels = 0;
  Index depth = 0;                          // A multiple of kUnitSteps.
  std::uint8_t* units = nullptr;            // [panel][unit]
  std::vector<std::uint8_t> tables;         // [panel][4 quartets][16]
  std::vector<std::vector<Patch>> patches;  // Per panel, sorted, ending in a sentinel.

  Index panel_bytes() const { return depth / kUnitSteps * kUnitBytes; }
};

}  // namespace foveal
