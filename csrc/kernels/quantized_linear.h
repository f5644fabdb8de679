// Linear layers on quantized weights, which stay packed in memory.
//
// A matrix has one recipe for any number of rows, so a row's bits do not depend on its batch:
//   scaled groups  Sum value times input over a group of steps, then add that times the scale. A
//                  few rows decode as they multiply. More share a strip that is decoded once.
//   whole weights  Where blocks straddle rows, or float32 is asked for: multiply each value by its
//                  scale, and go on as a plain linear layer does.
//   integers       Where the matrix asks for rounded inputs: see integer_linear.h.
// Where a target has int16 products, most matrices go through int16_linear.h instead.
#pragma once

#include "kernels/byte_codes.h"
#include "kernels/codes.h"
#include "kernels/linear.h"

constexpr Index kMaxGroup = 64;
static_assert(kStripDepth % kMaxGroup == 0 && kStripDepth <= kMaxDepth);

using Input = Operand<bf16>;

// The tallest tile that decodes in registers, and the most rows for which that beats a strip.
constexpr int kDirectRows = kPanelVectors == 1 ? 8 : std::min(kTileRows, 4);
constexpr Index kMostDirectRows = kDirectRows == 8 && sizeof(Input) == 2 ? 16 : kDirectRows;
constexpr int kQuadWords = kQuadSteps / kDepthStep<Input>;

inline Index exact_group(const QuantizedMatrix& w) { return w.whole_group(kMaxGroup); }

// Writes minus the sum of each group of a row's operands, `stride` floats apart.
inline void sum_groups(const float* x, Index count, Index group, float* to, Index stride) {
  for (Index k = 0; k < count; to += stride) {
    F32 sum{};
    for (const Index end = k + group; k < end; k += kLanes) {
      sum -= std::is_same_v<Input, bf16> ? (F32)(bf16_bits(load(x + k)) << 16) : load(x + k);
    }
    *to = sum_lanes(sum);
  }
}

// A tile's place in a strip's scales, and in its rows' sums of inputs, which are [group][row].
struct Groups {
  Index steps;
  const float* scales;
  const float* input_sums;  // Null without minima.
  Index rows;

  // Computes c += sums * scale - input sums * minimum, and advances to the next group.
  template <int R, int V>
  FOVEAL_INLINE void add(const F32 (&sums)[R][V], Rows<float> c) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      const F32 scale = load(scales + StripScales::offset(v));
      FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
        store(c[r] + v * kLanes, fmadd(sums[r][v], scale, load(c[r] + v * kLanes)));
      }
    }
    for (int r = 0; input_sums && r < R; ++r) {
      FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
        const F32 minimum = load(scales + StripScales::kMinima + StripScales::offset(v));
        store(c[r] + v * kLanes, fmadd(minimum, splat(input_sums[r]), load(c[r] + v * kLanes)));
      }
    }
    scales += kPanel;
    if (input_sums) input_sums += rows;
  }
};

// Four vectors hide a sum's latency, and a row's worth of registers is left for decoding. Tall
// tiles all take two panels, so that two of different heights can share them.
constexpr int direct_panels(Index rows) {
  return rows > 3 && kDirectRows > 4 ? 2 : std::min(tile_panels(rows + 1), 4 / kPanelVectors);
}

// Multiplies R rows by some steps of P panels, and decodes in registers.
template <int R, int P, class Codes>
void direct_tile(Rows<const Input> a, const QuantizedMatrix& w, const Codes& shared, Index panel,
                 Range steps, Groups groups, Rows<float> c) {
  constexpr int V = P * kPanelVectors;
  const Codes codes = shared;
  const Index stride = w.panel_bytes();
  const std::uint8_t* unit = w.at(panel, steps.begin);
  for (const Input *x = a.data + steps.begin, *end = a.data + steps.end; x < end;) {
    F32 sums[R][V] = {};
    for (const Input* group_end = x + groups.steps; x < group_end; unit += Codes::kUnitBytes) {
      FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
        FOVEAL_UNROLL for (Index line = 0; line < Codes::kUnitBytes; line += kLineBytes) {
          __builtin_prefetch(unit + (P + p) * stride + line, 0, 2);  // The next tile's.
        }
      }
      FOVEAL_UNROLL for (int half = 0; half < 2; ++half, x += kQuadSteps) {
        FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
          Quad<Input> b;
          codes.template decode<Input>(
              unit + v / kPanelVectors * stride + v % kPanelVectors * sizeof(F32), half, b);
          FOVEAL_UNROLL for (int i = 0; i < kQuadWords; ++i) {
            FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
              const F32 input = splat_word(x + r * a.stride + i * kDepthStep<Input>);
              sums[r][v] = accumulate_operands<Input>(sums[r][v], input, b[i]);
            }
          }
        }
        asm volatile("" ::: "memory");  // Keeping codes for the other half would spill sums.
      }
    }
    groups.add(sums, c);
  }
}

// Indexed by a tile's rows less one, and by whether it has several panels.
template <class Codes>
constexpr auto kDirectShapes = []<int... R>(std::integer_sequence<int, R...>) {
  return std::array{std::array{&direct_tile<R + 1, 1, Codes>,
                               &direct_tile<R + 1, direct_panels(R + 1), Codes>}...};
}(std::make_integer_sequence<int, kDirectRows>{});

template <class Codes>
void multiply_directly(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const auto [rows, panels, sums, scratch] = task;
  const Index group = exact_group(w), count = rows.size();
  const Index stride = w.depth + kLineBytes / sizeof(Input);  // Rows get different cache sets.
  const StripScales scales(w, group, scratch);
  Input* inputs = scratch.take<Input>(count * stride);
  float* gathered = scratch.take<float>(w.order ? w.depth : 0);
  float* input_sums = w.has_minima() ? scratch.take<float>(count * w.depth / group) : nullptr;
  for (Index r = 0; r < count; ++r) {
    const float* x = inputs_of(w, op.x[rows.begin + r], {0, w.depth}, gathered);
    copy_operands(x, w.depth, inputs + r * stride);
    if (input_sums) sum_groups(x, w.depth, group, input_sums + r, count);
  }
  const Codes codes(w);
  const Tiling tiling(count, kDirectRows);
  const Index widest = direct_panels(tiling.height_of(0));
  for (Index first = panels.begin; first < panels.end;) {
    const Range own{first, first + (first + widest <= panels.end ? widest : 1)};
    for (Index k = 0; k < w.depth; k += kStripDepth) {
      const Range steps{k, std::min(k + kStripDepth, w.depth)};
      scales.decode(own, steps);
      for (Index tile = 0, row = 0; tile < tiling.count; row += tiling.height_of(tile++)) {
        const float* own_sums = input_sums ? input_sums + k / group * count + row : nullptr;
        kDirectShapes<Codes>[tiling.height_of(tile) - 1][own.size() > 1](
            {inputs + row * stride, stride}, w, codes, first, steps,
            {group, scales.data, own_sums, count},
            {sums[row] + (first - panels.begin) * kPanel, sums.stride});
      }
    }
    first = own.end;
  }
}

// Multiplies R rows by P panels of decoded values, and scales the sum of each group.
template <int R, int P>
void scaled_tile(const Input* a, const Input* strip, Index depth, Groups groups, Rows<float> c,
                 Fetch fetch) {
  constexpr int V = P * kPanelVectors;
  const Input* panels[P];
  FOVEAL_UNROLL for (int p = 0; p < P; ++p) panels[p] = strip + p * kStripPanel;
  for (Index k = 0; k < depth;) {
    F32 sums[R][V] = {};
    for (const Index end = k + groups.steps; k < end; k += kUnitSteps) {
      __builtin_prefetch(fetch.from += fetch.step, 0, 2);
      FOVEAL_UNROLL for (Index i = 0; i < kUnitSteps; i += kDepthStep<Input>) {
        multiply_step<R, V, Input>(a + k + i, panels, (k + i) * kPanel, sums);
      }
    }
    groups.add(sums, c);
  }
}

constexpr auto kScaledTiles = tile_table([]<int R, int P>() { return &scaled_tile<R, P>; });

// Decodes up to a strip's steps of one panel, in the order of a plain panel.
template <class Codes>
class Decoder {
 public:
  Decoder(const QuantizedMatrix& w, Scratch& scratch)
      : w_(w),
        codes_(w),
        units_(w, scratch),
        scales_(w.scales, w.depth, block_),
        minima_(w.minima, w.depth, block_),
        factors_(scratch.take<float>(2 * most_factors_)) {}

  // The values are not scaled.
  void values(Index panel, Range steps, Input* to) const {
    const Codes codes = codes_;
    const std::uint8_t* unit = units_.read(panel, steps);
    for (Index k = 0; k < steps.size(); k += kUnitSteps, unit += Codes::kUnitBytes) {
      FOVEAL_UNROLL for (int half = 0; half < 2; ++half, to += kQuadSteps * kPanel) {
        FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Quad<Input> b;
          codes.template decode<Input>(unit + v * sizeof(F32), half, b);
          FOVEAL_UNROLL for (int i = 0; i < kQuadWords; ++i) {
            store(to + (i * kPanel + v * kLanes) * kDepthStep<Input>, b[i]);
          }
        }
      }
    }
  }

  // What lies past the steps is unspecified.
  template <class A>
  void weights(Index panel, Range steps, A* to) const {
    const Range blocks{steps.begin / block_, ceil_div(steps.end, block_) + (w_.splits != nullptr)};
    scales_.read(panel, blocks, factors_, 1);
    if (w_.has_minima()) minima_.read(panel, blocks, factors_ + most_factors_, 1);
    const std::uint8_t* unit = units_.read(panel, steps);
    for (int v = 0; v < kPanelVectors; ++v) {
      const I32 splits = w_.splits ? (I32)load(w_.splits + panel * kPanel + v * kLanes) : I32{};
      scale_lanes(unit + v * sizeof(F32), factors_ + v * kLanes, splits, steps,
                  to + v * kLanes * kDepthStep<A>);
    }
  }

 private:
  template <class A>
  void scale_lanes(const std::uint8_t* unit, const float* scale, I32 splits, Range steps,
                   A* to) const {
    auto done = static_cast<std::int32_t>(steps.begin % block_);
    for (Index k = 0; k < steps.size(); k += kQuadSteps) {
      Quad<float> b;
      codes_.decode_whole(unit + k / kUnitSteps * Codes::kUnitBytes, k / kQuadSteps % 2, b);
      FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; ++i) {
        if (k + i >= steps.size()) {
          b[i] = F32{};
          continue;
        }
        b[i] *= w_.table_step;
        b[i] *= w_.splits ? (done < splits ? load(scale) : load(scale + kPanel)) : load(scale);
        if (w_.has_minima()) b[i] -= load(scale + most_factors_);
        if (++done == block_) {
          done = 0;
          scale += kPanel;
        }
      }
      FOVEAL_UNROLL for (int i = 0; i < kQuadSteps; i += kDepthStep<A>) {
        if constexpr (std::is_same_v<A, bf16>) {
          store(to + (k + i) * kPanel, (F32)(bf16_bits(b[i]) | bf16_bits(b[i + 1]) << 16));
        } else {
          store(to + (k + i) * kPanel, b[i]);
        }
      }
    }
  }

  const QuantizedMatrix& w_;
  const Codes codes_;
  const Units units_;
  const Index block_ = w_.scales[0].span;
  const Index most_factors_ = (kStripDepth / block_ + 3) * kPanel;
  const FactorReader scales_, minima_;
  float* const factors_;
};

// Some panels over some steps, which all the rows of a task multiply once they are decoded.
template <class A>
struct Strip {
  const A* inputs;  // The rows' values at those steps.
  const Tiling& tiling;
  Range panels, steps;
  A* decoded;  // The panels lie kStripPanel values apart.
  Rows<float> sums;
};

// `multiply(strip)` must decode a strip, and add its product to its sums. `input_sums` may be null.
template <class A, class Multiply>
void for_each_strip(const Linear& op, const QuantizedMatrix& w, const Task& task, float* input_sums,
                    const Multiply& multiply) {
  const auto [rows, panels, sums, scratch] = task;
  const Tiling tiling(rows.size(), kTileRows);
  A* inputs = scratch.take<A>(rows.size() * kOperandStride);
  A* decoded = scratch.take<A>(tiling.panels * kStripPanel);
  float* gathered = scratch.take<float>(kStripDepth);
  for (Index k = 0; k < w.depth; k += kStripDepth) {
    const Range steps{k, std::min(k + kStripDepth, w.depth)};
    for (Index r = 0; r < rows.size(); ++r) {
      const float* x = inputs_of(w, op.x[rows.begin + r], steps, gathered);
      copy_operands(x, steps.size(), inputs + r * kOperandStride);
      if (input_sums) sum_groups(x, steps.size(), exact_group(w), input_sums + r, rows.size());
    }
    for (Index first = panels.begin; first < panels.end; first += tiling.panels) {
      const Range own{first, std::min(first + tiling.panels, panels.end)};
      const Rows<float> own_sums{sums.data + (first - panels.begin) * kPanel, sums.stride};
      multiply(Strip<A>{inputs, tiling, own, steps, decoded, own_sums});
    }
  }
}

// The first tiles of a strip each fetch a panel of the next strip while they multiply.
inline Fetch plan_fetch(const QuantizedMatrix& w, Range panels, const Strip<Input>& strip,
                        Index tile) {
  if (tile >= strip.tiling.panels) return {reinterpret_cast<const char*>(strip.inputs), 0};
  const bool is_last = strip.panels.end == panels.end;
  const Index panel = (is_last ? panels.begin : strip.panels.end) + tile;
  const Index k = is_last ? strip.steps.end : strip.steps.begin, step = kPanel * w.bits;
  return {reinterpret_cast<const char*>(w.at(panel, k)) - step, step};
}

template <class Codes>
void multiply_scaled_groups(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Decoder<Codes> decoder(w, task.scratch);
  const StripScales scales(w, exact_group(w), task.scratch);
  const Index rows = task.rows.size();
  float* input_sums = task.scratch.take<float>(rows * kStripDepth / kMinGroup);
  if (!w.has_minima()) input_sums = nullptr;
  for_each_strip<Input>(op, w, task, input_sums, [&](const Strip<Input>& strip) {
    const auto& [inputs, tiling, panels, steps, decoded, sums] = strip;
    scales.decode(panels, steps);
    for (Index p = 0; p < panels.size(); ++p) {
      decoder.values(panels.begin + p, steps, decoded + p * kStripPanel);
    }
    for (Index tile = 0, row = 0; tile < tiling.count; row += tiling.height_of(tile++)) {
      const auto run_tile = kScaledTiles[tile_index(tiling.height_of(tile), panels.size())];
      run_tile(inputs + row * kOperandStride, decoded, steps.size(),
               {scales.group, scales.data, input_sums ? input_sums + row : nullptr, rows},
               {sums[row], sums.stride}, plan_fetch(w, task.panels, strip, tile));
    }
  });
}

template <class A, class Codes>
void multiply_whole_weights(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Decoder<Codes> decoder(w, task.scratch);
  Index offsets[kMaxTilePanels];
  for (Index p = 0; p < kMaxTilePanels; ++p) offsets[p] = p * kStripPanel;
  for_each_strip<A>(op, w, task, nullptr, [&](const Strip<A>& strip) {
    const auto& [inputs, tiling, panels, steps, decoded, sums] = strip;
    for (Index p = 0; p < panels.size(); ++p) {
      decoder.weights(panels.begin + p, steps, decoded + offsets[p]);
    }
    const Index depth = round_up(steps.size(), kDepthStep<A>);
    multiply_strip<A>(inputs, tiling, {decoded, offsets, panels.size(), depth, depth}, 0,
                      {sums, true});
  });
}

// Returns `pick<Codes>()` for the class that decodes this matrix.
template <class Pick>
auto for_values_of(const QuantizedMatrix& w, Pick pick) {
  if (w.is_fp8) return pick.template operator()<Fp8Codes>();
  if (w.pairs_nibbles()) return pick.template operator()<NibbleCodes>();
  return pick.template operator()<ByteCodes>();
}

inline void multiply_quantized(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  if (w.input_block) return op.integer_product(op, w, task);
  std::fill_n(task.sums.data, task.rows.size() * task.sums.stride, 0);
  const bool is_whole = !w.is_bf16 || exact_group(w) < kMinGroup;
  const QuantizedProduct multiply = for_values_of(w, [&]<class Codes>() -> QuantizedProduct {
    if (!w.is_bf16) return multiply_whole_weights<float, Codes>;
    if (is_whole) return multiply_whole_weights<Input, Codes>;
    const bool is_direct = task.rows.size() <= kMostDirectRows && w.is_direct();
    return is_direct ? multiply_directly<Codes> : multiply_scaled_groups<Codes>;
  });
  multiply(op, w, task);
  if (is_whole || w.table_step == 1) return;
  for (float& sum : std::span(task.sums.data, task.rows.size() * task.sums.stride)) {
    sum *= w.table_step;
  }
}

// Each task rounds its inputs, which costs about as much as three panels do. It is therefore as
// wide as its sums allow: processors with AVX-512 have a second-level cache of a megabyte or more.
inline TaskShape integer_shape(const ThreadPool& pool, Range rows) {
  if (rows.size() <= 32) return {kTallTask.rows, 4 * kTallTask.panels};
  return {kTallTask.rows, (1 + (kLanes == 16 && pool.size() <= 8)) * kTallTask.panels};
}

inline void quantized_linear(ThreadPool& pool, const Linear& op, const QuantizedMatrix& w,
                             Range rows) {
  for_each_task(pool, op, w.panels, rows, w.input_block ? integer_shape(pool, rows) : kTallTask,
                [&](const Task& task) { multiply_quantized(op, w, task); });
}

// Decoding the output's whole panel in vectors is no slower than decoding one lane by itself.
inline void decode_row(const QuantizedMatrix& w, Index output, float* row, Scratch& scratch) {
  for_values_of(w, [&]<class Codes>() {
    const Decoder<Codes> decoder(w, scratch);
    float* decoded = scratch.take<float>(kStripPanel);
    for (Index k = 0; k < w.depth; k += kStripDepth) {
      const Range steps{k, std::min(k + kStripDepth, w.depth)};
      decoder.weights(output / kPanel, steps, decoded);
      for (Index i = 0; i < steps.size(); ++i) row[k + i] = decoded[i * kPanel + output % kPanel];
    }
  });
}
