// NumPy arrays as the kernels' plain views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <variant>
#include <vector>

#include "formats/matrix.h"
#include "formats/quantized_matrix.h"
#include "kernels.h"
#include "runtime/shared_memory_group.h"
#include "types.h"

namespace foveal {

namespace nb = nanobind;

template <class T>
using Array1 = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array2 = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
// Of float32, or of bf16 held as uint16.
using Packed = nb::ndarray<nb::ndim<2>, nb::device::cpu>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <class... Traits>
Index extent(const nb::ndarray<Traits...>& array, std::size_t axis = 0) {
  return static_cast<Index>(array.shape(axis));
}

template <class A, class B>
bool same_shape(const A& a, const B& b) {
  return a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1);
}

template <class T, class... Traits>
Rows<T> rows_as(const nb::ndarray<Traits...>& array) {
  require(array.size() == 0 || array.shape(1) == 1 || array.stride(1) == 1,
          "rows must be contiguous");
  return {static_cast<T*>(array.data()), array.stride(0), extent(array, 1)};
}

template <class T>
Rows<T> rows_of(const Array2<T>& array) {
  return rows_as<T>(array);
}

template <class... Traits>
bool holds_bf16(const nb::ndarray<Traits...>& array) {
  const bool is_bf16 = array.dtype() == nb::dtype<std::uint16_t>();
  require(is_bf16 || array.dtype() == nb::dtype<float>(), "expected uint16 or float32");
  return is_bf16;
}

inline Matrix matrix_of(const Packed& panels, Index depth) {
  const Matrix matrix{panels.data(), holds_bf16(panels), extent(panels), depth};
  require(extent(panels, 1) == matrix.panel_size() && panels.stride(1) == 1 &&
              (matrix.panels == 1 || panels.stride(0) == matrix.panel_size()),
          "the weights do not match the input's width");
  return matrix;
}

// A QuantizedMatrix that keeps its arrays alive.
struct Quantized {
  template <class T>
  using Dense = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
  using Table = std::optional<Array1<const float>>;
  using Scales = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;  // Of float32 or bf16.
  using Splits = std::optional<Dense<const std::int32_t>>;

  Quantized(Dense<std::uint8_t> codes, Table table, Scales scales, Splits splits, Index depth,
            Index block, bool is_bf16, bool rounds_inputs)
      : matrix{codes.data(),
               table ? table->data() : nullptr,
               scales.data(),
               splits ? splits->data() : nullptr,
               codes.ndim() ? extent(codes) : 0,
               depth,
               block,
               is_bf16,
               rounds_inputs,
               holds_bf16(scales) ? 2 : 4},
        held(codes, table, scales, splits) {
    const auto holds = [&](const auto& array, Index each) {
      return Index(array.size()) == matrix.panels * each;
    };
    require(depth > 0 && block > 0 && (!table || extent(*table) == kTableSize) &&
                holds(codes, matrix.panel_bytes()) && holds(scales, matrix.blocks() * kPanel) &&
                (!splits || holds(*splits, kPanel)) &&
                (!rounds_inputs || (!table && !splits && block == depth && !holds_bf16(scales))),
            "the codes, their table and their scales do not match");
  }

  QuantizedMatrix matrix;
  std::tuple<Dense<std::uint8_t>, Table, Scales, Splits> held;
};

// One projection of every expert of a layer, which keeps their arrays alive.
struct ExpertList {
  using Entry = std::tuple<std::variant<Quantized, Packed>, std::optional<Array1<const float>>>;

  ExpertList(std::vector<Entry> entries, Index depth, Index panels)
      : depth(depth), panels(panels), held(std::move(entries)) {
    for (const auto& [weight, bias] : held) {
      const auto add = [&, &bias = bias](const auto& matrix) {
        require(matrix.depth == depth && matrix.panels == panels &&
                    (!bias || extent(*bias) == panels * kPanel),
                "the experts differ in shape");
        experts.push_back({matrix, bias ? bias->data() : nullptr});
      };
      const Quantized* quantized = std::get_if<Quantized>(&weight);
      quantized ? add(quantized->matrix) : add(matrix_of(std::get<Packed>(weight), depth));
      rounds_inputs |= quantized && quantized->matrix.rounds_inputs;
    }
  }

  Index depth, panels;
  bool rounds_inputs = false;
  std::vector<Expert> experts;
  std::vector<Entry> held;
};

// A PackedBf16Matrix that keeps its units alive.
struct PackedBf16 {
  std::shared_ptr<PackedBf16Matrix> matrix;
  Array1<std::uint8_t> held;
};

// A matrix with its Screen, which keeps their arrays alive.
struct Screened {
  Screened(Packed panels, Index depth, Array1<std::uint8_t> codes, Array1<float> scales,
           Array1<float> bounds)
      : matrix(matrix_of(panels, depth)),
        screen{{.codes = codes.data(),
                .scales = scales.data(),
                .panels = matrix.panels,
                .depth = depth,
                .block = depth,
                .is_bf16 = true},
               scales.data(),
               bounds.data()},
        held(panels, codes, scales, bounds) {
    require(matrix.is_bf16 && depth % kGrain == 0 &&
                extent(codes) == matrix.panels * screen.copy.panel_bytes() &&
                extent(scales) == matrix.panels * kPanel && extent(bounds) == extent(scales),
            "the screen does not match the weights");
  }

  // At any other depth, the copy's weights would be rounded to bf16, which the bounds leave out.
  static constexpr Index kGrain = 32;

  Matrix matrix;
  Screen screen;
  std::tuple<Packed, Array1<std::uint8_t>, Array1<float>, Array1<float>> held;
};

// A SharedMemoryGroup that keeps its memory alive.
struct MappedGroup : SharedMemoryGroup {
  MappedGroup(Array1<std::uint8_t> memory, Index rank, Index ranks)
      : SharedMemoryGroup(memory.data(), rank, ranks), held(memory) {
    require(rank >= 0 && rank < ranks && extent(memory) == bytes(ranks) &&
                reinterpret_cast<std::uintptr_t>(memory.data()) % 4096 == 0,
            "the memory does not match the ranks");
  }

  Array1<std::uint8_t> held;
};

inline void require_indices(const std::int32_t* indices, Range range, Index limit) {
  for (Index i = range.begin; i < range.end; ++i) {
    require(indices[i] >= 0 && indices[i] < limit, "an index is out of range");
  }
}

}  // namespace foveal
