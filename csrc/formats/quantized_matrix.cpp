#include "formats/quantized_matrix.h"

#include <algorithm>
#include <cstring>

namespace foveal {
namespace {

static_assert(std::endian::native == std::endian::little);

void pack_unit(std::uint64_t codes, bool are_nibbles, std::uint8_t* unit, Index lane) {
  const auto first = static_cast<std::uint32_t>(codes),
             second = static_cast<std::uint32_t>(codes >> 32);
  if (are_nibbles) {
    const std::uint32_t both = (first & 0x0f0f0f0f) | (second & 0x0f0f0f0f) << 4;
    const std::uint16_t pairs[] = {static_cast<std::uint16_t>(both),
                                   static_cast<std::uint16_t>(both >> 16)};
    std::uint8_t* place = unit + lane / 4 * 16 + lane % 4 * 2;
    std::memcpy(place, &pairs[0], 2);
    std::memcpy(place + 8, &pairs[1], 2);
  } else {
    std::memcpy(unit + lane * kHalfSteps, &first, kHalfSteps);
    std::memcpy(unit + (kPanel + lane) * kHalfSteps, &second, kHalfSteps);
  }
}

void pack_row(const QuantizedMatrix& matrix, const std::uint8_t* row, std::uint8_t* unit,
              Index lane) {
  const Index depth = matrix.depth, unit_bytes = matrix.unit_bytes();
  const bool are_nibbles = matrix.table;
  for (Index k = 0; k < depth; k += kUnitSteps, unit += unit_bytes) {
    std::uint64_t codes = 0;
    if (k + kUnitSteps <= depth) {
      std::memcpy(&codes, row + k, kUnitSteps);
    } else {
      std::memcpy(&codes, row + k, depth - k);
    }
    pack_unit(codes, are_nibbles, unit, lane);
  }
}

}  // namespace

void pack_codes(ThreadPool& pool, const QuantizedMatrix& matrix, Rows<const std::uint8_t> rows,
                PanelPosition position) {
  position.for_each(pool, [&](Index row, Index panel, Index lane) {
    pack_row(matrix, rows[row], matrix.codes + panel * matrix.panel_bytes(), lane);
  });
}

}  // namespace foveal
