// NumPy arrays as the kernels' plain views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <array>
#include <stdexcept>

#include "formats/matrix.h"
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

// The first output, the first panel and the step of a PanelPosition.
using PositionArguments = std::array<Index, 3>;

inline PanelPosition position_of(const PositionArguments& given, Index rows, Index panels) {
  const PanelPosition position{rows, given[0], given[1], given[2]};
  require(position.first_output >= 0 && position.first_panel >= 0 && position.panel_step > 0 &&
              position.panel(rows - 1) < panels,
          "the rows do not fit the matrix");
  return position;
}

// An op reads its arrays later, so a converted copy would silently go stale.
inline auto exact(const char* name) { return nb::arg(name).noconvert(); }

inline void require_indices(const std::int32_t* indices, Range range, Index limit) {
  for (Index i = range.begin; i < range.end; ++i) {
    require(indices[i] >= 0 && indices[i] < limit, "an index is out of range");
  }
}

}  // namespace foveal
