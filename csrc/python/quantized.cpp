#include "python/quantized.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "python/device.h"

namespace foveal {
namespace {

using namespace nb::literals;

FactorPair pair_of(const Quantized::Pair& given, const QuantizedMatrix& w) {
  FactorPair pair{};
  require(given.size() <= pair.size(), "a scale has at most two factors");
  for (std::size_t i = 0; i < given.size(); ++i) {
    pair[i] = given[i].factors;
    require(given[i].panels == w.panels &&
                pair[i].count == ceil_div(w.depth, pair[i].span) + (w.splits != nullptr),
            "the codes and their scales do not match");
  }
  const auto& [fine, coarse] = pair;
  require(!coarse.data || (coarse.type <= Number::kF16 && !w.splits &&
                           (coarse.span % fine.span == 0 || coarse.span >= w.depth)),
          "a coarse factor must be a float for whole spans of the fine one");
  return pair;
}

void fill_byte_table(QuantizedMatrix& w) {
  for (Index i = 0; w.table && i < kTableSize; ++i) {
    const float steps = std::round(w.table[i] / w.table_step);
    require(steps >= -w.zero && steps < w.zero, "the table does not fit its bytes");
    w.byte_table[i] = static_cast<std::uint8_t>(steps + w.zero);
  }
}

// From here on the matrix is one of integers, as wide as its table's.
void attach_grid(QuantizedMatrix& w, Array1<const std::uint16_t> entries, int steps,
                 int high_bits) {
  w.grid = {entries.data(), steps, high_bits};
  const bool is_known =
      steps == 4 ? high_bits <= 1 : steps == 8 && high_bits <= 4 && high_bits != 3;
  require(is_known && high_bits >= 0 && extent(entries) == w.grid.size() && w.table &&
              w.table_step == 1 && (w.zero == 16 || w.zero == 128) && w.depth % kGridSteps == 0,
          "the grid does not match the matrix");
  fill_byte_table(w);
  w.table = nullptr, w.bits = std::bit_width(static_cast<unsigned>(w.zero));
}

// What integer_linear.h assumes.
void prepare_for_integers(QuantizedMatrix& w) {
  const Index block = w.input_block;
  require(block >= 16 && block <= 256 && (block & -block) == block && !w.is_fp8 &&
              w.group(block) >= 16 && (w.zero <= 32 || w.zero == 128) &&
              (w.has_minima() ? w.zero == 0 && w.bits <= 5 : w.zero > 0),
          "these weights cannot take rounded inputs");
  fill_byte_table(w);
}

using FieldArguments = std::tuple<Device::Indices, int, int>;

void pack_quantized(const Device& device, const Quantized& quantized,
                    Array2<const std::uint8_t> rows, const std::vector<FieldArguments>& given,
                    std::uint8_t flip, const PositionArguments& place) {
  const QuantizedMatrix& w = quantized.matrix;
  const PanelPosition position = position_of(place, extent(rows), w.panels);
  std::vector<BitField> fields;
  require(!w.grid.entries, "a grid's codes are packed as words");
  int filled = 0;
  for (const auto& [starts, stride, width] : given) {
    require(extent(starts) == ceil_div(w.depth, kQuadSteps) && width > 0 && stride >= width &&
                stride <= 8 && (filled += width) <= 8,
            "the rows do not match the matrix");
    require_indices(starts.data(), {0, extent(starts)}, 8 * extent(rows, 1));
    fields.push_back({starts.data(), stride, width});
  }
  const nb::gil_scoped_release unlocked;
  pack_codes(device.pool(), w, rows_of(rows), fields, flip, position);
}

void pack_numbers(const Device& device, const HeldFactors& held,
                  nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu> rows,
                  const PositionArguments& place) {
  const Index bytes = held.factors.item_bytes();
  const PanelPosition position = position_of(place, extent(rows), held.panels);
  require(extent(rows, 1) == held.factors.count && Index(rows.itemsize()) == bytes,
          "the rows do not match the scales");
  const nb::gil_scoped_release unlocked;
  pack_factors(device.pool(), held.factors,
               {static_cast<const std::byte*>(rows.data()), rows.stride(0) * bytes},
               rows.stride(1) * bytes, position);
}

}  // namespace

Quantized::Quantized(Array1<std::uint8_t> codes, int bits, int zero, Table table, float table_step,
                     bool is_fp8, Pair scales, Pair minima, Indices splits, Indices order,
                     Index inputs, Index input_block, bool is_bf16, Entries grid)
    : matrix{.codes = codes.data(),
             .bits = bits,
             .zero = zero,
             .table = table ? table->data() : nullptr,
             .table_step = table_step,
             .is_fp8 = is_fp8,
             .splits = splits ? splits->data() : nullptr,
             .order = order ? order->data() : nullptr,
             .panels = scales.empty() ? 0 : scales[0].panels,
             .depth = order ? extent(*order) : inputs,
             .inputs = inputs,
             .input_block = input_block,
             .is_bf16 = is_bf16},
      held(codes, table, scales, minima, splits, order, grid) {
  QuantizedMatrix& w = matrix;
  require(w.depth > 0 && w.panels > 0 && bits >= 2 && bits <= 8 && bits != 7 &&
              (!table || (bits == 4 && extent(*table) == kTableSize)) && (!is_fp8 || bits == 8) &&
              (!splits || extent(*splits) == w.panels * kPanel),
          "the codes, their table and their scales do not match");
  if (grid) std::apply([&](auto... own) { attach_grid(w, own...); }, *grid);
  require(extent(codes) == w.panels * w.panel_bytes(), "the codes do not match their shape");
  w.scales = pair_of(scales, w);
  w.minima = pair_of(minima, w);
  require(!w.has_minima() || (w.minima[0].span == w.scales[0].span && !splits && !table),
          "the minima do not match the scales");
  for (Index k = 0; order && k < w.depth; ++k) {
    require(w.order[k] >= -1 && w.order[k] < inputs, "an index is out of range");
  }
  if (input_block) prepare_for_integers(w);
}

void bind_quantized(nb::module_& module, nb::handle device) {
  module.attr("RUN_STEPS") = kRunSteps;

  nb::enum_<Number>(module, "Number")
      .value("F32", Number::kF32)
      .value("BF16", Number::kBf16)
      .value("F16", Number::kF16)
      .value("F8_E4M3", Number::kE4m3)
      .value("F8_E8M0", Number::kE8m0)
      .value("I8", Number::kI8)
      .value("U8", Number::kU8)
      .value("U4", Number::kU4)
      .value("ODD4", Number::kOdd4);

  nb::class_<HeldFactors>(module, "Factors")
      .def(nb::init<Array1<std::uint8_t>, Number, Index, Index, Index>(), exact("bytes"), "type"_a,
           "span"_a, "count"_a, "panels"_a);

  using Table = Quantized::Table;
  using Pair = Quantized::Pair;
  using Indices = Quantized::Indices;
  nb::class_<Quantized>(module, "Quantized")
      .def(nb::init<Array1<std::uint8_t>, int, int, Table, float, bool, Pair, Pair, Indices,
                    Indices, Index, Index, bool, Quantized::Entries>(),
           exact("codes"), "bits"_a, "zero"_a, exact("table").none(), "table_step"_a, "is_fp8"_a,
           "scales"_a, "minima"_a, exact("splits").none(), exact("order").none(), "inputs"_a,
           "input_block"_a, "is_bf16"_a, exact("grid").none());

  nb::borrow<nb::class_<Device>>(device)
      .def("pack_codes", pack_quantized, "quantized"_a, exact("rows"), "fields"_a, "flip"_a,
           "position"_a)
      .def("pack_factors", pack_numbers, "factors"_a, exact("rows"), "position"_a);
}

}  // namespace foveal
