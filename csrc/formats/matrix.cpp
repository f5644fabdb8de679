#include "formats/matrix.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace foveal {
namespace {

// Converts fp16 to float. It uses masks instead of branches, so that a loop of it is vectorised.
float widen(fp16 x) {
  const auto bits = static_cast<std::uint32_t>(x);
  const std::int32_t magnitude = (bits & 0x7fff) << 13;
  constexpr std::int32_t kRebias = 112 << 23;  // The difference of the exponents' biases.
  const std::int32_t is_special = -(magnitude >= 31 << 23), is_tiny = -(magnitude < 1 << 23);
  const std::int32_t normal = magnitude + kRebias + (is_special & kRebias);
  const auto tiny = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-37f);
  return std::bit_cast<float>((is_tiny & tiny) | (~is_tiny & normal) | (bits & 0x8000) << 16);
}

template <class W, class Stored>
W convert(Stored x) {
  if constexpr (std::is_same_v<Stored, fp16>) {
    return convert<W>(widen(x));
  } else if constexpr (std::is_same_v<W, float>) {
    return to_float(x);
  } else {
    return to_bf16(to_float(x));
  }
}

template <class W, class Stored>
void pack_row(const Stored* row, Index depth, W* panel, Index lane) {
  if constexpr (std::is_same_v<W, Stored>) {
    Index k = 0;
    for (; k + kDepthStep<W> <= depth; k += kDepthStep<W>) {
      std::memcpy(panel + k * kPanel + lane * kDepthStep<W>, row + k, sizeof(float));
    }
    if (k < depth) panel[panel_index<W>(k, lane)] = row[k];
  } else {
    constexpr Index kRun = 256;
    for (Index k = 0; k < depth; k += kRun) {
      W converted[kRun];
      const Index count = std::min(kRun, depth - k);
      std::transform(row + k, row + k + count, converted, [](Stored x) { return convert<W>(x); });
      pack_row(+converted, count, panel + k * kPanel, lane);
    }
  }
}

template <class W>
void unpack(const Matrix& matrix, Index output, float* row) {
  const W* panel = static_cast<const W*>(matrix.data) + output / kPanel * matrix.panel_size();
  for (Index k = 0; k < matrix.depth; ++k) {
    row[k] = to_float(panel[panel_index<W>(k, output % kPanel)]);
  }
}

}  // namespace

template <class Stored>
void pack_rows(ThreadPool& pool, const Matrix& matrix, Rows<const Stored> rows,
               PanelPosition position) {
  position.for_each(pool, [&](Index row, Index panel, Index lane) {
    const Index offset = panel * matrix.panel_size();
    if (matrix.is_bf16) {
      pack_row(rows[row], matrix.depth, static_cast<bf16*>(matrix.data) + offset, lane);
    } else {
      pack_row(rows[row], matrix.depth, static_cast<float*>(matrix.data) + offset, lane);
    }
  });
}

template void pack_rows(ThreadPool&, const Matrix&, Rows<const bf16>, PanelPosition);
template void pack_rows(ThreadPool&, const Matrix&, Rows<const fp16>, PanelPosition);
template void pack_rows(ThreadPool&, const Matrix&, Rows<const float>, PanelPosition);

void unpack_row(const Matrix& matrix, Index output, float* row) {
  matrix.is_bf16 ? unpack<bf16>(matrix, output, row) : unpack<float>(matrix, output, row);
}

}  // namespace foveal
