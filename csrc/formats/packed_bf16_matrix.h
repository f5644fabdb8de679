// bf16 weights in 12 bits each, with nothing lost.
#pragma once

#include <vector>

#include "formats/quantized_matrix.h"
#include "types.h"

namespace foveal {

// A weight's low byte is kept as it is. Its high byte, the sign and most of the exponent, is one of
// 16 that four neighbouring outputs share: those of the 16 binades from their largest weight down.
// A weight that is smaller still has a patch.
//
// A unit is kUnitSteps steps, or four lines of a plain panel, in three lines. Two hold the low
// bytes of two plain lines each, in turn. The third has a nibble for every high byte.
struct PackedBf16Matrix {
  static constexpr Index kUnitValues = kUnitSteps * kPanel;
  static constexpr Index kUnitBytes = kUnitValues * 3 / 2;
  static constexpr Index kTableBytes = 64;

  struct Patch {
    std::int32_t unit;
    std::uint8_t place;  // Among the unit's values, in the order of a plain panel.
    bf16 value;
  };

  Index panels = 0;
  Index depth = 0;                          // A multiple of kUnitSteps.
  std::uint8_t* units = nullptr;            // [panel][unit]
  std::vector<std::uint8_t> tables;         // [panel][4 quartets][16]
  std::vector<std::vector<Patch>> patches;  // Per panel, by unit. The last lies past the end.

  Index panel_bytes() const { return depth / kUnitSteps * kUnitBytes; }
};

}  // namespace foveal
