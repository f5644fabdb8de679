#include "device.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "isa.h"

namespace foveal {
namespace {

constexpr Index kCopiesPerTask = 16;

template <class A, class B>
bool same_shape(const A& a, const B& b) {
  return a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1);
}

// The leading sequences that cover `rows` rows. The rest of the buffer may be stale.
std::span<const Sequence> live_sequences(const Array2<const std::int32_t>& table, Index rows,
                                         Index capacity, const Device::Indices& block_ids,
                                         Index blocks) {
  const auto* sequences = reinterpret_cast<const Sequence*>(table.data());
  Index count = 0;
  for (Index covered = 0; covered < rows; covered += sequences[count++].rows) {
    require(count < extent(table), "the sequences do not cover the rows");
    const Sequence& sequence = sequences[count];
    const Range ids{sequence.first_block,
                    sequence.first_block + ceil_div(sequence.length, kBlockTokens)};
    require(sequence.first_row == covered && sequence.rows > 0 &&
                sequence.rows <= sequence.length && covered + sequence.rows <= capacity &&
                ids.begin >= 0 && ids.end <= extent(block_ids),
            "a sequence does not fit its rows or its blocks");
    require_indices(block_ids.data(), ids, blocks);
  }
  return {sequences, sequences + count};
}

}  // namespace

Device::Device(const std::string& isa, int threads) {
  for (const Isa& supported : supported_isas()) {
    if (supported.name == isa) kernels_ = supported.kernels;
  }
  require(kernels_ != nullptr, "this processor lacks the instruction set");
  require(threads > 0, "at least one thread is needed");
  pool_ = std::make_shared<ThreadPool>(threads);
}

Op Device::embed(Packed table, Indices ids, Out out) const {
  require(extent(ids) == extent(out), "one row per id is needed");
  const Matrix matrix = matrix_of(table, extent(out, 1));
  return {
      [device = *this, matrix, ids, to = rows_of(out), held = std::tuple(table, out)](Range rows) {
        require_indices(ids.data(), rows, matrix.panels * kPanel);
        device.pool().for_each_range(rows, kCopiesPerTask, [&](Range range, Scratch&) {
          for (Index r = range.begin; r < range.end; ++r) unpack_row(matrix, ids(r), to[r]);
        });
      },
      extent(out)};
}

Op Device::linear(In x, Packed weight, std::optional<Vector> bias, Activation activation,
                  bool gated, std::optional<In> residual, Out out) const {
  const Linear args{.x = rows_of(x),
                    .weight = matrix_of(weight, extent(x, 1)),
                    .bias = bias ? bias->data() : nullptr,
                    .activation = activation,
                    .gated = gated,
                    .residual = residual ? rows_of(*residual) : Rows<const float>{},
                    .out = rows_of(out)};
  require(extent(x) == extent(out) &&
              ceil_div(extent(out, 1), kPanel) * (gated ? 2 : 1) == args.weight.panels,
          "the output does not match the input and the weights");
  require(!bias || extent(*bias) == args.weight.panels * kPanel, "the bias must be packed");
  require(!residual || same_shape(*residual, out), "the residual does not match the output");
  return {[device = *this, args, held = std::tuple(x, weight, bias, residual, out)](Range rows) {
            device.kernels().linear(device.pool(), args, rows);
          },
          extent(out), 2.0 * args.weight.depth * args.weight.panels * kPanel};
}

Op Device::norm(In x, Vector weight, std::optional<Vector> bias, float epsilon, Out out) const {
  require(same_shape(x, out) && extent(weight) == extent(x, 1) &&
              (!bias || extent(*bias) == extent(x, 1)),
          "the norm's weights do not match its input");
  const Norm args{rows_of(x), weight.data(), bias ? bias->data() : nullptr, epsilon, rows_of(out)};
  return {[device = *this, args, held = std::tuple(x, weight, bias, out)](Range rows) {
            device.kernels().norm(device.pool(), args, rows);
          },
          extent(out)};
}

Op Device::rotary_angles(Indices positions, Vector frequencies, Out out) const {
  const Index half = extent(frequencies);
  require(extent(positions) == extent(out) && extent(out, 1) == 2 * half,
          "the output does not match the positions and frequencies");
  return {[device = *this, positions, frequencies, half, to = rows_of(out), out](Range rows) {
            device.pool().for_each_range(rows, kCopiesPerTask, [&](Range range, Scratch&) {
              for (Index r = range.begin; r < range.end; ++r) {
                for (Index i = 0; i < half; ++i) {
                  const float angle = static_cast<float>(positions(r)) * frequencies(i);
                  to[r][i] = std::cos(angle);
                  to[r][half + i] = std::sin(angle);
                }
              }
            });
          },
          extent(out)};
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
          extent(out)};
}

Op Device::gather_rows(In x, Array2<const std::int32_t> rows, Out out) const {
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
          extent(out)};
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

std::pair<Op, Op> Device::attention(In q, In k, In v, Packed cache,
                                    Array2<const std::int32_t> sequences, Indices block_ids,
                                    Index head_dim, float scale, bool causal, Out out) const {
  require(head_dim > 0 && head_dim % 2 == 0 && head_dim <= kMaxHeadDim,
          "the head size must be even, and at most 512");
  require(scale > 0, "the scale must be positive");
  require(same_shape(q, out) && same_shape(k, v) && extent(q) == extent(k) && extent(k, 1) > 0 &&
              extent(k, 1) % head_dim == 0 && extent(q, 1) % extent(k, 1) == 0,
          "queries, keys and values do not match");
  require(extent(sequences, 1) == 4 && sequences.stride(1) == 1 &&
              (extent(sequences) <= 1 || sequences.stride(0) == 4),
          "a sequence is four contiguous integers");
  const Attention args{.q = rows_of(q),
                       .k = rows_of(k),
                       .v = rows_of(v),
                       .out = rows_of(out),
                       .heads = extent(q, 1) / head_dim,
                       .kv_heads = extent(k, 1) / head_dim,
                       .head_dim = head_dim,
                       .scale = scale,
                       .causal = causal,
                       .cache = cache.data(),
                       .cache_is_bf16 = holds_bf16(cache),
                       .block_stride = cache.stride(0),
                       .block_ids = block_ids.data(),
                       .sequences = {}};
  require(extent(cache, 1) == args.kv_heads * kv_block_size(head_dim) && cache.stride(1) == 1,
          "the cache does not match the heads");
  const auto current = [=, held = std::tuple(q, k, v)](Index rows) {
    Attention now = args;
    now.sequences = live_sequences(sequences, rows, extent(out), block_ids, extent(cache));
    return now;
  };
  // Only towers are run in pieces, and their sequences are known by now.
  double pairs = 0;
  if (!causal) {
    for (const Sequence& s : current(extent(out)).sequences) pairs += double(s.rows) * s.length;
  }
  return {{[device = *this, current](Range rows) {
             device.kernels().store_kv(device.pool(), current(rows.end));
           },
           extent(out)},
          {[device = *this, current](Range rows) {
             device.kernels().attend(device.pool(), current(rows.end), rows);
           },
           extent(out), 4 * pairs * extent(q, 1) / std::max<Index>(1, extent(out))}};
}

}  // namespace foveal
