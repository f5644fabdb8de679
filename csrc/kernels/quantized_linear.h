// Linear layers on quantized weights, which stay packed in memory.
//
// A matrix has one recipe for any number of rows, so a row's bits do not depend on its batch:
//   scaled groups  Sum value times input over a group of steps, then add that times the scale. A
//                  few rows decode as they multiply. More share a strip that is decoded once.
//   whole weights  Where blocks straddle rows, or float32 is asked for: multiply each value by its
//                  scale, and go on as a plain linear layer does.
#pragma once

#include "kernels/codes.h"
#include "kernels/linear.h"

constexpr Index kMaxGroup = 64;
constexpr Index kMinGroup = 32;
constexpr Index kStripDepth = 512;  // A decoded strip stays in a core's own cache.
constexpr Index kStripPanel = kStripDepth * kPanel;
constexpr int kDirectRows = std::min(kTileRows, 4);
static_assert(kStripDepth % kMaxGroup == 0 && kStripDepth <= kMaxDepth);

using Input = Operand<bf16>;
constexpr int kHalfWords = kHalfSteps / kDepthStep<Input>;

// Loads a vector of scales, from the one with this index on.
FOVEAL_INLINE F32 load_scales(const std::byte* scales, Index index, Index bytes) {
  if (bytes == sizeof(float)) return load(scales + index * sizeof(float));
  using Halves = std::uint16_t __attribute__((vector_size(sizeof(F32) / 2)));
  Halves halves;
  std::memcpy(&halves, scales + index * sizeof(bf16), sizeof halves);
  return (F32)(__builtin_convertvector(halves, U32) << 16);
}

// Where a tile finds its scales: a vector for each of its panels, and each of its groups.
struct Scales {
  const std::byte* data;
  Index bytes;
  Index panel_stride;
  Index group;
  Index block;
  Index done;  // How many steps of the current block have been summed.

  Scales(const QuantizedMatrix& w, Index panel, Index k)
      : data(w.scale(panel, k)),
        bytes(w.scale_bytes),
        panel_stride(w.blocks() * kPanel),
        group(std::gcd(w.block, kMaxGroup)),
        block(w.block),
        done(k % w.block) {}

  // Computes c += sums * scale, and advances to the next group.
  template <int R, int V>
  FOVEAL_INLINE void add(const F32 (&sums)[R][V], Rows<float> c) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      const F32 scale =
          load_scales(data, v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes, bytes);
      FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
        store(c[r] + v * kLanes, fmadd(sums[r][v], scale, load(c[r] + v * kLanes)));
      }
    }
    if ((done += group) == block) {
      done = 0;
      data += kPanel * bytes;
    }
  }
};

// Four vectors hide a sum's latency, and a row's worth of registers is left for decoding.
constexpr int direct_panels(Index rows) {
  return std::min(tile_panels(rows + 1), 4 / kPanelVectors);
}

// Multiplies R rows by P panels over the whole depth, and decodes in registers.
template <int R, int P, class Codes>
void direct_tile(Rows<const Input> a, const QuantizedMatrix& w, const Codes& shared, Index panel,
                 Rows<float> c) {
  constexpr int V = P * kPanelVectors;
  const Codes codes = shared;
  const Index stride = w.panel_bytes();
  const std::uint8_t* unit = w.unit(panel, 0);
  Scales scales(w, panel, 0);
  for (const Input *x = a.data, *end = x + w.depth; x < end;) {
    F32 sums[R][V] = {};
    for (const Input* group_end = x + scales.group; x < group_end; unit += Codes::kUnitBytes) {
      FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
        FOVEAL_UNROLL for (Index line = 0; line < Codes::kUnitBytes; line += kLineBytes) {
          __builtin_prefetch(unit + (P + p) * stride + line, 0, 2);  // The next tile's.
        }
      }
      FOVEAL_UNROLL for (int half = 0; half < 2; ++half, x += kHalfSteps) {
        FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
          Half<Input> b;
          codes.template decode<Input>(
              unit + v / kPanelVectors * stride + v % kPanelVectors * sizeof(F32), half, b);
          FOVEAL_UNROLL for (int i = 0; i < kHalfWords; ++i) {
            FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
              const F32 input = splat_word(x + r * a.stride + i * kDepthStep<Input>);
              sums[r][v] = accumulate_operands<Input>(sums[r][v], input, b[i]);
            }
          }
        }
        asm volatile("" ::: "memory");  // Keeping codes for the other half would spill sums.
      }
    }
    FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
      __builtin_prefetch(scales.data + (P + p) * scales.panel_stride * scales.bytes, 0, 2);
    }
    scales.add(sums, c);
  }
}

template <class Codes, int R = 1>
void multiply_directly(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  if constexpr (R < kDirectRows) {
    if (task.rows.size() > R) return multiply_directly<Codes, R + 1>(op, w, task);
  }
  const auto [rows, panels, sums, scratch] = task;
  Input* inputs = scratch.take<Input>(R * w.depth);
  for (Index r = 0; r < R; ++r) copy_operands(op.x[rows.begin + r], w.depth, inputs + r * w.depth);
  const Codes codes(w);
  constexpr int P = direct_panels(R);
  for (Index p = 0; p < panels.size();) {
    const bool is_full = p + P <= panels.size();
    const auto tile = is_full ? direct_tile<R, P, Codes> : direct_tile<R, 1, Codes>;
    tile({inputs, w.depth}, w, codes, panels.begin + p, {sums.data + p * kPanel, sums.stride});
    p += is_full ? P : 1;
  }
}

// Multiplies R rows by P panels of decoded values, and scales the sum of each group.
template <int R, int P>
void scaled_tile(const Input* a, const Input* strip, Index depth, Scales scales, Rows<float> c,
                 Fetch fetch) {
  constexpr int V = P * kPanelVectors;
  const Input* panels[P];
  FOVEAL_UNROLL for (int p = 0; p < P; ++p) panels[p] = strip + p * kStripPanel;
  for (Index k = 0; k < depth;) {
    F32 sums[R][V] = {};
    for (const Index end = k + scales.group; k < end; k += kUnitSteps) {
      __builtin_prefetch(fetch.from += fetch.step, 0, 2);
      FOVEAL_UNROLL for (Index i = 0; i < kUnitSteps; i += kDepthStep<Input>) {
        multiply_step<R, V, Input>(a + k + i, panels, (k + i) * kPanel, sums);
      }
    }
    scales.add(sums, c);
  }
}

constexpr auto kScaledTiles = tile_table([]<int R, int P>() { return &scaled_tile<R, P>; });

// Decodes `count` steps of one panel to unscaled values, in the order of a plain panel.
template <class Codes>
void decode_values(const Codes& shared, const std::uint8_t* unit, Index count, Input* to) {
  const Codes codes = shared;
  for (Index k = 0; k < count; k += kUnitSteps, unit += Codes::kUnitBytes) {
    FOVEAL_UNROLL for (int half = 0; half < 2; ++half, to += kHalfSteps * kPanel) {
      FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Half<Input> b;
        codes.template decode<Input>(unit + v * sizeof(F32), half, b);
        FOVEAL_UNROLL for (int i = 0; i < kHalfWords; ++i) {
          store(to + (i * kPanel + v * kLanes) * kDepthStep<Input>, b[i]);
        }
      }
    }
  }
}

// Decodes some steps of one panel to scaled weights. What lies past those steps is unspecified.
template <class A, class Codes>
void decode_weights(const Codes& codes, const QuantizedMatrix& w, Index panel, Range steps, A* to) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const I32 splits = w.splits ? (I32)load(w.splits + panel * kPanel + v * kLanes) : I32{};
    const std::byte* scale = w.scale(panel, steps.begin);
    const auto scales = [&](Index block) {
      return load_scales(scale, block * kPanel + v * kLanes, w.scale_bytes);
    };
    auto done = static_cast<std::int32_t>(steps.begin % w.block);
    const std::uint8_t* unit = w.unit(panel, steps.begin) + v * sizeof(F32);
    for (Index k = 0; k < steps.size(); k += kHalfSteps) {
      Half<float> b;
      codes.decode_whole(unit + k / kUnitSteps * Codes::kUnitBytes, k / kHalfSteps % 2, b);
      FOVEAL_UNROLL for (int i = 0; i < kHalfSteps; ++i) {
        if (k + i >= steps.size()) {
          b[i] = F32{};
          continue;
        }
        b[i] *= w.splits ? (done < splits ? scales(0) : scales(1)) : scales(0);
        if (++done == w.block) {
          done = 0;
          scale += kPanel * w.scale_bytes;
        }
      }
      FOVEAL_UNROLL for (int i = 0; i < kHalfSteps; i += kDepthStep<A>) {
        A* place = to + (k + i) * kPanel + v * kLanes * kDepthStep<A>;
        if constexpr (std::is_same_v<A, bf16>) {
          store(place, (F32)(bf16_bits(b[i]) | bf16_bits(b[i + 1]) << 16));
        } else {
          store(place, b[i]);
        }
      }
    }
  }
}

// Some panels over some steps, which all the rows of a task multiply once they are decoded.
template <class A>
struct Strip {
  const A* inputs;  // The rows' values at those steps.
  const Tiling& tiling;
  Range panels, steps;
  A* decoded;  // The panels lie kStripPanel values apart.
  Rows<float> sums;
};

// `multiply(strip)` must decode a strip, and add its product to its sums.
template <class A, class Multiply>
void for_each_strip(const Linear& op, const QuantizedMatrix& w, const Task& task,
                    const Multiply& multiply) {
  const auto [rows, panels, sums, scratch] = task;
  const Tiling tiling(rows.size(), kTileRows);
  A* inputs = scratch.take<A>(rows.size() * kOperandStride);
  A* decoded = scratch.take<A>(tiling.panels * kStripPanel);
  for (Index k = 0; k < w.depth; k += kStripDepth) {
    const Range steps{k, std::min(k + kStripDepth, w.depth)};
    for (Index r = 0; r < rows.size(); ++r) {
      copy_operands(op.x[rows.begin + r] + k, steps.size(), inputs + r * kOperandStride);
    }
    for (Index first = panels.begin; first < panels.end; first += tiling.panels) {
      const Range own{first, std::min(first + tiling.panels, panels.end)};
      multiply(Strip<A>{inputs,
                        tiling,
                        own,
                        steps,
                        decoded,
                        {sums.data + (first - panels.begin) * kPanel, sums.stride}});
    }
  }
}

// The first tiles of a strip each fetch a panel of the next strip while they multiply.
inline Fetch plan_fetch(const QuantizedMatrix& w, Range panels, const Strip<Input>& strip,
                        Index tile) {
  if (tile >= strip.tiling.panels) return {reinterpret_cast<const char*>(strip.inputs), 0};
  const bool is_last = strip.panels.end == panels.end;
  const Index panel = (is_last ? panels.begin : strip.panels.end) + tile;
  const Index k = is_last ? strip.steps.end : strip.steps.begin;
  const std::byte* scale = w.scale(panel, k);
  for (Index i = 0; i * w.block < kStripDepth; ++i) {
    __builtin_prefetch(scale + i * kPanel * w.scale_bytes, 0, 2);
  }
  return {reinterpret_cast<const char*>(w.unit(panel, k)) - w.unit_bytes(), w.unit_bytes()};
}

template <class Codes>
void multiply_scaled_groups(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Codes codes(w);
  for_each_strip<Input>(op, w, task, [&](const Strip<Input>& strip) {
    const auto& [inputs, tiling, panels, steps, decoded, sums] = strip;
    for (Index p = 0; p < panels.size(); ++p) {
      decode_values(codes, w.unit(panels.begin + p, steps.begin), steps.size(),
                    decoded + p * kStripPanel);
    }
    const Scales scales(w, panels.begin, steps.begin);
    for (Index tile = 0, row = 0; tile < tiling.count; row += tiling.height_of(tile++)) {
      const auto run_tile = kScaledTiles[tile_index(tiling.height_of(tile), panels.size())];
      run_tile(inputs + row * kOperandStride, decoded, steps.size(), scales,
               {sums[row], sums.stride}, plan_fetch(w, task.panels, strip, tile));
    }
  });
}

template <class A, class Codes>
void multiply_whole_weights(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Codes codes(w);
  Index offsets[kMaxTilePanels];
  for (Index p = 0; p < kMaxTilePanels; ++p) offsets[p] = p * kStripPanel;
  for_each_strip<A>(op, w, task, [&](const Strip<A>& strip) {
    const auto& [inputs, tiling, panels, steps, decoded, sums] = strip;
    for (Index p = 0; p < panels.size(); ++p)
      decode_weights(codes, w, panels.begin + p, steps, decoded + offsets[p]);
    const Index depth = round_up(steps.size(), kDepthStep<A>);
    multiply_strip<A>(inputs, tiling, {decoded, offsets, panels.size(), depth, depth}, 0, sums,
                      true);
  });
}

using Product = void (*)(const Linear&, const QuantizedMatrix&, const Task&);

template <class Codes>
Product choose_product(const QuantizedMatrix& w, Index rows) {
  if (!w.is_bf16) return multiply_whole_weights<float, Codes>;
  if (w.splits || w.block % kMinGroup || w.depth % w.block)
    return multiply_whole_weights<Input, Codes>;
  return rows <= kDirectRows ? multiply_directly<Codes> : multiply_scaled_groups<Codes>;
}

inline void multiply_quantized(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const auto choose = w.table ? choose_product<NibbleCodes> : choose_product<ByteCodes>;
  std::fill_n(task.sums.data, task.rows.size() * task.sums.stride, 0);
  choose(w, task.rows.size())(op, w, task);
}

inline void quantized_linear(ThreadPool& pool, const Linear& op, const QuantizedMatrix& w,
                             Range rows) {
  for_each_task(pool, op, w.panels, rows, kTallTask,
                [&](const Task& task) { multiply_quantized(op, w, task); });
}
