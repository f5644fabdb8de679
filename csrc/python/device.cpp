#include "python/device.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "runtime/isa.h"

namespace foveal {
namespace {

constexpr Index kCopiesPerTask = 16;
// About what could be multiplied in the time that it takes to move one value through memory.
constexpr double kFlopsPerMove = 256;

template <class A, class B>
bool same_shape(const A& a, const B& b) {
  return a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1);
}

Rows<const float> rows_like(const std::optional<Device::In>& operand, const Device::Out& out) {
  require(!operand || same_shape(*operand, out), "a residual or factor does not match the output");
  return operand ? rows_of(*operand) : Rows<const float>{};
}

// The arrays behind a Paging. Their contents change between the runs of an op.
class PagingArrays {
 public:
  // The ops have `capacity` rows. With `rows_are_keys`, those are among the sequences' tokens.
  PagingArrays(Packed cache, Device::Table sequences, Device::Indices block_ids, Index head_dim,
               Index capacity, bool rows_are_keys)
      : cache_(cache),
        sequences_(sequences),
        block_ids_(block_ids),
        head_dim_(head_dim),
        capacity_(capacity),
        rows_are_keys_(rows_are_keys) {
    require(head_dim > 0 && head_dim % 2 == 0 && head_dim <= kMaxHeadDim,
            "the head size must be even, and at most 512");
    require(extent(sequences, 1) == 4 && sequences.stride(1) == 1 &&
                (extent(sequences) <= 1 || sequences.stride(0) == 4),
            "a sequence is four contiguous integers");
    require(
        kv_heads() > 0 && extent(cache, 1) % kv_block_size(head_dim) == 0 && cache.stride(1) == 1,
        "the cache does not match the heads");
  }

  Index kv_heads() const { return extent(cache_, 1) / kv_block_size(head_dim_); }

  // With the leading sequences that cover `rows` rows. The rest of their buffer may be stale.
  Paging read(Index rows) const {
    const auto* sequences = reinterpret_cast<const Sequence*>(sequences_.data());
    Index count = 0;
    for (Index covered = 0; covered < rows; covered += sequences[count++].rows) {
      require(count < extent(sequences_), "the sequences do not cover the rows");
      const Sequence& sequence = sequences[count];
      const Range ids{sequence.first_block,
                      sequence.first_block + ceil_div(sequence.length, kBlockTokens)};
      require(sequence.first_row == covered && sequence.rows > 0 &&
                  sequence.length >= (rows_are_keys_ ? sequence.rows : 1) &&
                  covered + sequence.rows <= capacity_ && ids.begin >= 0 &&
                  ids.end <= extent(block_ids_),
              "a sequence does not fit its rows or its blocks");
      require_indices(block_ids_.data(), ids, extent(cache_));
    }
    return {cache_.data(),
            holds_bf16(cache_),
            cache_.stride(0),
            kv_heads(),
            head_dim_,
            block_ids_.data(),
            {sequences, sequences + count}};
  }

 private:
  Packed cache_;
  Device::Table sequences_;
  Device::Indices block_ids_;
  Index head_dim_, capacity_;
  bool rows_are_keys_;
};

}  // namespace

Device::Device(const std::string& isa, int threads) {
  for (const Isa& supported : supported_isas()) {
    if (supported.name == isa) kernels_ = supported.kernels;
  }
  require(kernels_ != nullptr, "this processor lacks the instruction set");
  require(threads > 0, "at least one thread is needed");
  pool_ = std::make_shared<ThreadPool>(threads);
}

Op Device::embed(Packed table, Index first, Index last, Index all, Indices ids, float scale,
                 Out out) const {
  require(extent(ids) == extent(out), "one row per id is needed");
  const Matrix matrix = matrix_of(table, extent(out, 1));
  require(first >= 0 && last >= first && last - first < matrix.panels * kPanel,
          "the table does not have those rows");
  return {[=, device = *this, to = rows_of(out), held = std::tuple(table, out)](Range rows) {
            require_indices(ids.data(), rows, all);
            device.pool().for_each_range(rows, kCopiesPerTask, [&](Range range, Scratch&) {
              for (Index r = range.begin; r < range.end; ++r) {
                if (ids(r) < first || ids(r) > last) {
                  std::fill_n(to[r], to.width, 0.0f);
                  continue;
                }
                unpack_row(matrix, ids(r) - first, to[r]);
                for (Index i = 0; scale != 1 && i < to.width; ++i) to[r][i] *= scale;
              }
            });
          },
          extent(out)};
}

Op Device::linear(In x, std::variant<Quantized, PackedBf16, Packed> weight,
                  std::optional<Vector> bias, Activation activation, bool gated,
                  std::optional<In> factor, std::optional<In> residual, Out out) const {
  const Linear args{.x = rows_of(x),
                    .bias = bias ? bias->data() : nullptr,
                    .activation = activation,
                    .gated = gated,
                    .factor = rows_like(factor, out),
                    .residual = rows_like(residual, out),
                    .out = rows_of(out)};
  const auto bind = [&](auto kernel, auto held_matrix) -> Op {
    const auto& matrix = *held_matrix;
    require(extent(x, 1) == matrix.depth, "the weights do not match the input's width");
    require(extent(x) == extent(out) &&
                ceil_div(extent(out, 1), kPanel) * (gated ? 2 : 1) == matrix.panels,
            "the output does not match the input and the weights");
    require(!bias || extent(*bias) == matrix.panels * kPanel, "the bias must be packed");
    return {[=, device = *this, held = std::tuple(x, weight, bias, factor, residual, out)](
                Range rows) { kernel(device.pool(), args, *held_matrix, rows); },
            extent(out), 2.0 * matrix.depth * matrix.panels * kPanel};
  };
  if (const Quantized* quantized = std::get_if<Quantized>(&weight)) {
    const auto kernel =
        quantized->matrix.rounds_inputs ? kernels().int8_linear : kernels().quantized_linear;
    require(kernel != nullptr, "this instruction set has no 8-bit products");
    return bind(kernel, std::optional(quantized->matrix));
  }
  if (const PackedBf16* packed = std::get_if<PackedBf16>(&weight)) {
    require(kernels().packed_bf16_linear != nullptr, "this instruction set has no 12-bit weights");
    return bind(kernels().packed_bf16_linear, packed->matrix);
  }
  const Matrix plain = matrix_of(std::get<Packed>(weight), extent(x, 1));
  return bind(kernels().linear, std::optional(plain));
}

Op Device::screened_linear(In x, const Screened& weight, Out out) const {
  const Matrix& matrix = weight.matrix;
  require(extent(x, 1) == matrix.depth && extent(x) == extent(out) &&
              ceil_div(extent(out, 1), kPanel) == matrix.panels,
          "the output does not match the input and the weights");
  const Linear args{rows_of(x), nullptr, Activation::kNone, false, {}, {}, rows_of(out)};
  return {[device = *this, args, weight, held = std::tuple(x, out)](Range rows) {
            device.kernels().screened_linear(device.pool(), args, weight.matrix, weight.screen,
                                             rows);
          },
          extent(out), 2.0 * matrix.depth * matrix.panels * kPanel};
}

Op Device::norm(In x, Vector weight, std::optional<Vector> bias, float epsilon,
                std::optional<In> residual, Out out) const {
  require(same_shape(x, out) && extent(weight) > 0 && extent(x, 1) % extent(weight) == 0 &&
              (!bias || extent(*bias) == extent(weight)),
          "the norm's weights do not match its input");
  const Norm args{.x = rows_of(x),
                  .size = extent(weight),
                  .weight = weight.data(),
                  .bias = bias ? bias->data() : nullptr,
                  .epsilon = epsilon,
                  .residual = rows_like(residual, out),
                  .out = rows_of(out)};
  return {[device = *this, args, held = std::tuple(x, weight, bias, residual, out)](Range rows) {
            device.kernels().norm(device.pool(), args, rows);
          },
          extent(out), kFlopsPerMove * extent(out, 1)};
}

Op Device::soft_cap(In x, float cap, Out out) const {
  require(same_shape(x, out) && cap > 0, "the output does not match, or the cap is not positive");
  const SoftCap args{rows_of(x), cap, rows_of(out)};
  return {[device = *this, args, held = std::tuple(x, out)](Range rows) {
            device.kernels().soft_cap(device.pool(), args, rows);
          },
          extent(out)};
}

Op Device::rotary_angles(Table positions, In frequencies, Out out) const {
  const Index axes = extent(frequencies), half = extent(frequencies, 1);
  require(extent(positions) == extent(out) && extent(positions, 1) == axes &&
              extent(out, 1) == 2 * half,
          "the output does not match the positions and frequencies");
  return {[=, device = *this](Range rows) {
            device.pool().for_each_range(rows, kCopiesPerTask, [&](Range range, Scratch&) {
              for (Index r = range.begin; r < range.end; ++r) {
                for (Index i = 0; i < half; ++i) {
                  float angle = 0;
                  for (Index a = 0; a < axes; ++a) angle += positions(r, a) * frequencies(a, i);
                  out(r, i) = std::cos(angle);
                  out(r, half + i) = std::sin(angle);
                }
              }
            });
          },
          extent(out), 8 * kFlopsPerMove * extent(out, 1)};
}

Op Device::rotary(In x, In angles, Out out) const {
  const Index head_dim = extent(angles, 1);
  require(same_shape(x, out) && extent(angles) == extent(x) && head_dim > 0 && head_dim % 2 == 0 &&
              extent(x, 1) % head_dim == 0,
          "the angles do not match the heads");
  const Rotary args{rows_of(x), rows_of(angles), rows_of(out)};
  return {[device = *this, args, held = std::tuple(x, angles, out)](Range rows) {
            device.kernels().rotary(device.pool(), args, rows);
          },
          extent(out), kFlopsPerMove * extent(out, 1)};
}

Op Device::gather_rows(In x, Table rows, Out out) const {
  require(extent(rows) == extent(out) && extent(rows, 1) * extent(x, 1) == extent(out, 1),
          "the output does not match the gathered rows");
  return {[device = *this, from = rows_of(x), picks = rows_of(rows), to = rows_of(out), x,
           held = std::tuple(rows, out)](Range all) {
            for (Index r = all.begin; r < all.end; ++r) {
              require_indices(picks[r], {0, picks.width}, extent(x));
            }
            device.pool().for_each_range(all, kCopiesPerTask, [&](Range range, Scratch&) {
              for (Index r = range.begin; r < range.end; ++r) {
                for (Index i = 0; i < picks.width; ++i) {
                  std::copy_n(from[picks[r][i]], from.width, to[r] + i * from.width);
                }
              }
            });
          },
          extent(out), kFlopsPerMove * extent(out, 1)};
}

Op Device::scatter_rows(In values, Indices rows, Out out) const {
  require(extent(rows) == extent(values) && extent(values, 1) == extent(out, 1),
          "the values do not match their rows");
  return {[from = rows_of(values), to = rows_of(out), values, rows, out](Range range) {
            require_indices(rows.data(), range, extent(out));
            for (Index r = range.begin; r < range.end; ++r) {
              std::copy_n(from[r], from.width, to[rows(r)]);
            }
          },
          extent(values)};
}

Op Device::store_kv(In k, In v, Packed cache, Table sequences, Indices block_ids,
                    Index head_dim) const {
  const PagingArrays arrays(cache, sequences, block_ids, head_dim, extent(k), true);
  require(same_shape(k, v) && extent(k, 1) == arrays.kv_heads() * head_dim,
          "the keys and values do not match the cache");
  return {[device = *this, arrays, k, v](Range rows) {
            device.kernels().store_kv(device.pool(),
                                      {arrays.read(rows.end), rows_of(k), rows_of(v)}, rows);
          },
          extent(k), kFlopsPerMove * 2 * extent(k, 1)};
}

Op Device::attend(In q, Packed cache, Table sequences, Indices block_ids, Index head_dim,
                  float scale, float cap, bool causal, Index window, Out out) const {
  const PagingArrays arrays(cache, sequences, block_ids, head_dim, extent(q), causal);
  require(scale > 0 && cap >= 0 && window >= 0, "the scale, cap or window is out of range");
  require(
      same_shape(q, out) && extent(q, 1) > 0 && extent(q, 1) % (arrays.kv_heads() * head_dim) == 0,
      "the queries do not match the cache");
  // Only towers are run in pieces, and their sequences are known by now.
  double pairs = 0;
  if (!causal) {
    for (const Sequence& s : arrays.read(extent(q)).sequences) pairs += double(s.rows) * s.length;
  }
  return {[=, device = *this](Range rows) {
            const Attention args{arrays.read(rows.end),
                                 rows_of(q),
                                 rows_of(out),
                                 extent(q, 1) / head_dim,
                                 scale,
                                 cap,
                                 causal,
                                 window};
            device.kernels().attend(device.pool(), args, rows);
          },
          extent(out), 4 * pairs * extent(q, 1) / std::max<Index>(1, extent(out))};
}

Op Device::all_reduce(std::shared_ptr<MappedGroup> group, Out x) const {
  require(extent(x, 1) > 0 && extent(x, 1) <= SharedMemoryGroup::kSlotValues,
          "the rows do not fit the group");
  return {[device = *this, group, sums = rows_of(x), x](Range rows) {
            group->all_reduce(device.pool(), sums, rows);
          },
          extent(x), kFlopsPerMove * group->size() * extent(x, 1)};
}

Op Device::all_gather(std::shared_ptr<MappedGroup> group, In x, std::vector<Index> widths,
                      Out out) const {
  const auto fits = [](Index width) {
    return width > 0 && width <= SharedMemoryGroup::kSlotValues;
  };
  require(std::ssize(widths) == group->size() && std::ranges::all_of(widths, fits) &&
              widths[group->rank()] == extent(x, 1) && extent(x) == extent(out) &&
              std::reduce(widths.begin(), widths.end()) == extent(out, 1),
          "the widths do not match the group, the input and the output");
  return {[device = *this, group, widths, from = rows_of(x), to = rows_of(out),
           held = std::tuple(x, out)](Range rows) {
            group->all_gather(device.pool(), from, widths, to, rows);
          },
          extent(out), kFlopsPerMove * extent(out, 1)};
}

}  // namespace foveal
