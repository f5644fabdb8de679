// Quantized matrices over NumPy arrays, which they keep alive.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "formats/quantized_matrix.h"
#include "python/arrays.h"

namespace foveal {

struct HeldFactors {
  HeldFactors(Array1<std::uint8_t> bytes, Number type, Index span, Index count, Index panels)
      : factors{reinterpret_cast<std::byte*>(bytes.data()), type, span, count},
        panels(panels),
        held(bytes) {
    require(span > 0 && count > 0 && extent(bytes) == panels * factors.panel_bytes(),
            "the scales do not match their shape");
  }

  Factors factors;
  Index panels;
  Array1<std::uint8_t> held;
};

struct Quantized {
  using Table = std::optional<Array1<const float>>;
  using Indices = std::optional<Array1<const std::int32_t>>;
  using Entries = std::optional<std::tuple<Array1<const std::uint16_t>, int, int>>;  // See Grid.
  using Pair = std::vector<HeldFactors>;

  Quantized(Array1<std::uint8_t> codes, int bits, int zero, Table table, float table_step,
            bool is_fp8, Pair scales, Pair minima, Indices splits, Indices order, Index inputs,
            Index input_block, bool is_bf16, Entries grid);

  QuantizedMatrix matrix;
  std::tuple<Array1<std::uint8_t>, Table, Pair, Pair, Indices, Indices, Entries> held;
};

// Adds these two classes, and the Device's methods that fill them.
void bind_quantized(nb::module_& module, nb::handle device);

}  // namespace foveal
