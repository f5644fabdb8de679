// Products of quantized weights with inputs that are rounded to 8 bits.
//
// Each block of a row's inputs has a scale. A group is some steps with one such scale and one scale
// of the weights. Its sum is an exact integer, and groups are added in order, so a row's bits do
// not depend on its batch. Few rows unpack their codes in registers. More share an unpacked strip.
#pragma once

#include "kernels/integer_dots.h"
#include "kernels/product.h"
#include "kernels/scales.h"

constexpr int kIntegerPanels = tile_panels(kTileRows);
constexpr Index kIntegerStrip = kIntegerPanels > 1 ? kStripDepth / 2 : kStripDepth;
constexpr Index kRoundedBytes = 192 << 10;  // A task's inputs stay in the second-level cache.
constexpr Index kAheadBytes = 4096;         // How far ahead few rows prefetch their codes.
// The tallest tile that unpacks in registers, a third of which it needs for that.
constexpr int kUnpackingRows = std::min(8, 2 * kTileVectors / 3 / kPanelVectors);
// A few such tiles still beat a strip if they are tall, though each unpacks for itself.
constexpr Index kMostUnpackingRows = kUnpackingRows < 8 ? kUnpackingRows : 4 * kUnpackingRows;

constexpr Index kMaxInputBlock = 256;

struct InputGroup {
  float scale;
  union {
    std::int32_t start;  // Without minima: the sum starts here, which cancels the codes' zero.
    float sum;           // With minima: minus the sum of the rounded inputs, which they multiply.
  };
};

// The rows of one tile: inputs as [16 steps][row][16], and groups as [group][row].
template <class Dot>
struct RoundedRows {
  typename Dot::Input* inputs;
  InputGroup* groups;
};

// The largest magnitude of a block. As an integer, NaN is larger than any number.
FOVEAL_INLINE float peak_of(const float* block, Index count) {
  I32 peaks{};
  for (Index i = 0; i < count; i += kMinGroup) {
    FOVEAL_UNROLL for (Index j = 0; j < kMinGroup; j += kLanes) {
      peaks = max((I32)load(block + i + j) & 0x7fffffff, peaks);
    }
  }
  return std::bit_cast<float>(max_lane(peaks));
}

// Rounds `count` inputs into the first of a tile's `height` rows. Zeros pad them to whole blocks.
template <class Dot, bool kMinima>
void round_inputs(const QuantizedMatrix& w, Index group, const float* from, Index count,
                  RoundedRows<Dot> to, Index height) {
  const Index block = w.input_block;
  const float table_step = w.table_step;
  const int zero = w.zero;
  float padded[kMaxInputBlock];
  for (; count > 0; count -= block) {
    if (count < block) {
      std::fill(std::copy_n(from, count, padded), padded + block, 0.0f);
      from = padded;
    }
    const float peak = peak_of(from, block);
    const float inverse = peak > 1e-30f ? 127 / peak : 0, scale = peak * (1.0f / 127);
    for (const float* end = from + block; from < end; to.groups += height) {
      F32 sums{};
      for (const float* last = from + group; from < last; to.inputs += height * kMinGroup) {
        FOVEAL_UNROLL for (Index i = 0; i < kMinGroup; i += kLanes, from += kLanes) {
          const F32 shifted = load(from) * inverse + kRounder;
          store_narrow(to.inputs + i, (U32)shifted);
          sums += shifted - kRounder;
        }
      }
      const F32 quad = sum_quads(sums);
      const F32 pairs = quad + exchange<1>(quad, std::make_index_sequence<kLanes>{});
      to.groups->scale = scale * table_step;
      if constexpr (kMinima) {
        to.groups->sum = -scale * (pairs[0] + pairs[2]);
      } else {
        const I32 whole = (I32)((U32)(pairs + kRounder) << 10) >> 10;
        to.groups->start = Dot::start(zero, whole[0], whole[2]);
      }
    }
  }
}

template <int R, int V, class Visit>
FOVEAL_INLINE void for_each_sum(F32 (&sums)[R][V], Visit visit) {
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) visit(sums[r][v], r, v);
  }
}

// Changes every sum before the next change begins, so that no step waits for the one before it.
template <int R, int V, class Change>
FOVEAL_INLINE void in_lockstep(F32 (&sums)[R][V], Change change) {
  for_each_sum(sums, [&](F32& sum, int r, int v) { sum = change(sum, r, v); });
  keep_in_registers(sums);
}

// Turns a group's integer sums into the outputs with that group added. `before(r, v)` is an output.
template <class Dot, bool kMinima, int R, int V, class Before>
FOVEAL_INLINE void add_group(F32 (&sums)[R][V], const InputGroup* inputs, const float* scales,
                             Before before) {
  const auto scale = [&](int v, Index first) {
    return load(scales + first + StripScales::offset(v));
  };
  in_lockstep(sums, [&](F32 sum, int, int) { return (F32)Dot::total(sum); });
  in_lockstep(sums, [&](F32 sum, int, int) { return to_floats((I32)sum); });
  in_lockstep(sums, [&](F32 sum, int, int v) { return sum * scale(v, 0); });
  in_lockstep(sums, [&](F32 sum, int r, int v) {
    return fmadd(sum, splat(inputs[r].scale), before(r, v));
  });
  if constexpr (kMinima) {
    in_lockstep(sums, [&](F32 sum, int r, int v) {
      return fmadd(scale(v, StripScales::kMinima), splat(inputs[r].sum), sum);
    });
  }
}

// Multiplies R rows by some steps of one panel, whose codes it unpacks in registers.
template <class Dot, class Codes, bool kMinima, int R>
void unpacking_tile(const QuantizedMatrix& w, Index panel, Range steps, RoundedRows<Dot> rows,
                    const StripScales& strip, const Rows<float>& tile) {
  const Codes codes(w);
  const std::uint8_t* run = w.at(panel, steps.begin);
  const float* scales = strip.data;
  const Index group = strip.group;
  float* c[R];
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) c[r] = tile[r];
  // The outputs stay in registers between groups, if there are enough for that.
  constexpr bool kHolds = 3 * R * kPanelVectors <= kTileVectors;
  F32 sums[R][kPanelVectors] = {}, held[R][kPanelVectors];
  for_each_sum(held, [&](F32& output, int r, int v) { output = load(c[r] + v * kLanes); });
  const auto begin_group = [&] {
    in_lockstep(
        sums, [&](F32, int r, int) { return kMinima ? F32{} : splat_word(&rows.groups[r].start); });
  };
  begin_group();
  for (Index done = 0, count = steps.size(); done < count; run += Codes::kRunBytes) {
    FOVEAL_UNROLL for (Index line = 0; line < Codes::kRunBytes; line += kLineBytes) {
      __builtin_prefetch(run + kAheadBytes + line);
    }
    FOVEAL_UNROLL for (int quad = 0; quad < kRunQuads; ++quad) {
      FOVEAL_UNROLL for (int line = 0; line < Dot::kLines; ++line) {
        F32 b[kPanelVectors];
        FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          b[v] = Dot::operand(codes(run + v * sizeof(F32), quad), line);
        }
        const auto* x =
            rows.inputs + quad * kQuadSteps % kMinGroup + line * kQuadSteps / Dot::kLines;
        in_lockstep(sums, [&](F32 sum, int r, int v) {
          return Dot::add(sum, splat_word(x + r * kMinGroup), b[v]);
        });
      }
      if ((quad + 1) * kQuadSteps % kMinGroup) continue;
      rows.inputs += R * kMinGroup;
      if ((done += kMinGroup) & (group - 1) && done < count) continue;
      add_group<Dot, kMinima>(sums, rows.groups, scales, [&](int r, int v) {
        return kHolds ? held[r][v] : load(c[r] + v * kLanes);
      });
      for_each_sum(sums, [&](F32 sum, int r, int v) {
        held[r][v] = sum;
        if (!kHolds || done >= count) store(c[r] + v * kLanes, sum);
      });
      if (done >= count) return;
      scales += kPanel;
      rows.groups += R;
      begin_group();
    }
  }
}

// Indexed by a tile's rows less one.
template <class Dot, class Codes, bool kMinima>
constexpr auto kUnpackingTiles = []<int... R>(std::integer_sequence<int, R...>) {
  return std::array{&unpacking_tile<Dot, Codes, kMinima, R + 1>...};
}(std::make_integer_sequence<int, kUnpackingRows>{});

template <class Dot>
constexpr Index kUnpackedPanel = kIntegerStrip / kQuadSteps * Dot::kLines * kLineBytes;

// Multiplies 16 steps. The first of them begins the sums if they have no start.
template <class Dot, bool kBegins, int R, int V>
FOVEAL_INLINE void multiply_sixteen(const typename Dot::Input*& x, const std::uint8_t*& codes,
                                    F32 (&sums)[R][V], Fetch& fetch) {
  constexpr int kWords = kMinGroup / kQuadSteps * Dot::kLines;
  FOVEAL_UNROLL for (int word = 0; word < kWords; ++word, codes += kLineBytes) {
    if (word % 2 == 0) __builtin_prefetch(fetch.from += fetch.step, 0, 2);
    F32 b[V];
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      b[v] =
          load(codes + v / kPanelVectors * kUnpackedPanel<Dot> + v % kPanelVectors * sizeof(F32));
    }
    FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
      const F32 a = splat_word(x + r * kMinGroup + word * kMinGroup / kWords);
      FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = kBegins && word == 0 ? Dot::first(a, b[v]) : Dot::add(sums[r][v], a, b[v]);
      }
    }
    keep_in_registers(sums);
    asm volatile("" ::: "memory");  // Loads that were hoisted would spill the sums.
  }
  x += R * kMinGroup;
}

// Multiplies R rows by P panels of an unpacked strip, and adds to `c`. If the last group goes past
// the codes, its inputs there are zeros. A group has kGroup steps, unless that is 0.
template <class Dot, bool kMinima, int R, int P, Index kGroup>
void integer_tile(RoundedRows<Dot> rows, const std::uint8_t* codes, const StripScales& strip,
                  Index steps, Rows<float> tile, Fetch given) {
  constexpr int V = P * kPanelVectors;
  const typename Dot::Input* x = rows.inputs;
  const InputGroup* inputs = rows.groups;
  const float* scales = strip.data;
  const Index group = kGroup ? kGroup : strip.group;
  Fetch fetch = given;
  float* c[R];
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) c[r] = tile[r];
  for (const auto* end = x + R * steps; x < end; scales += kPanel, inputs += R) {
    F32 sums[R][V];
    FOVEAL_UNROLL for (int r = 0; r < R * !kMinima; ++r) {
      FOVEAL_UNROLL for (F32& sum : sums[r]) sum = splat_word(&inputs[r].start);
    }
    multiply_sixteen<Dot, kMinima>(x, codes, sums, fetch);
    for (Index k = kMinGroup; k < group; k += kMinGroup) {
      multiply_sixteen<Dot, false>(x, codes, sums, fetch);
    }
    add_group<Dot, kMinima>(sums, inputs, scales,
                            [&](int r, int v) { return load(c[r] + v * kLanes); });
    for_each_sum(sums, [&](F32 sum, int r, int v) { store(c[r] + v * kLanes, sum); });
  }
}

// Indexed by a tile's rows less one, and by whether it has all kIntegerPanels panels, or only one.
template <class Dot, bool kMinima>
constexpr auto kIntegerTiles = []<int... R>(std::integer_sequence<int, R...>) {
  return std::array{std::array{&integer_tile<Dot, kMinima, R + 1, 1, 0>,
                               &integer_tile<Dot, kMinima, R + 1, kIntegerPanels, 0>}...};
}(std::make_integer_sequence<int, kTileRows>{});

// One task. It rounds its inputs a chunk of the depth at a time, and takes each through all panels.
template <class Dot, bool kMinima>
class IntegerProduct {
 public:
  IntegerProduct(const Linear& op, const QuantizedMatrix& w, const Task& task, Index group)
      : op_(op),
        w_(w),
        task_(task),
        is_few_(task.rows.size() <= kMostUnpackingRows),
        tiling_(task.rows.size(), is_few_ ? kUnpackingRows : kTileRows),
        chunk_(round_up(
            ceil_div(w.depth, ceil_div(task.rows.size() * w.depth * Dot::kLines, kRoundedBytes)),
            kStripDepth)),
        scales_(w, group, task.scratch),
        rounded_{task.scratch.take<typename Dot::Input>(task.rows.size() * chunk_),
                 task.scratch.take<InputGroup>(task.rows.size() * chunk_ / group)},
        unpacked_(task.scratch.take<std::uint8_t>(kIntegerPanels * kUnpackedPanel<Dot>)),
        gathered_(task.scratch.take<float>(w.order ? chunk_ : 0)) {}

  void run() {
    for (Index k = 0; k < w_.depth; k += chunk_) {
      steps_ = {k, std::min(k + chunk_, w_.depth)};
      for (Index tile = 0, row = 0; tile < tiling_.count; row += tiling_.height_of(tile++)) {
        round_tile(row, tiling_.height_of(tile));
      }
      is_few_ ? multiply_directly() : multiply_strips();
    }
  }

 private:
  // The tile that starts at `row`, from step `k` on.
  RoundedRows<Dot> rounded(Index row, Index height, Index k) const {
    const Index at = row * chunk_ + (k - steps_.begin) * height;
    return {rounded_.inputs + at,
            rounded_.groups + (at >> std::countr_zero(static_cast<std::uint64_t>(scales_.group)))};
  }

  float* sums(Index row, Index panel) const {
    return task_.sums[row] + (panel - task_.panels.begin) * kPanel;
  }

  void round_tile(Index row, Index height) const {
    const auto [inputs, groups] = rounded(row, height, steps_.begin);
    for (Index r = 0; r < height; ++r) {
      const float* from = inputs_of(w_, op_.x[task_.rows.begin + row + r], steps_, gathered_);
      round_inputs<Dot, kMinima>(w_, scales_.group, from, steps_.size(),
                                 {inputs + r * kMinGroup, groups + r}, height);
    }
  }

  void multiply_directly() const {
    const auto* tiles =
        for_codes_of(w_, []<class Codes>() { return kUnpackingTiles<Dot, Codes, kMinima>.data(); });
    for (Index panel = task_.panels.begin; panel < task_.panels.end; ++panel) {
      for (Index k = steps_.begin; k < steps_.end; k += kStripDepth) {
        const Range steps{k, std::min(k + kStripDepth, steps_.end)};
        scales_.decode({panel, panel + 1}, steps);
        for (Index tile = 0, row = 0; tile < tiling_.count; row += tiling_.height_of(tile++)) {
          const Index height = tiling_.height_of(tile);
          tiles[height - 1](w_, panel, steps, rounded(row, height, k), scales_,
                            {sums(row, panel), task_.sums.stride});
        }
      }
    }
  }

  void multiply_strips() const {
    for (Index first = task_.panels.begin; first < task_.panels.end;) {
      const bool is_full = first + kIntegerPanels <= task_.panels.end;
      const Range panels{first, first + (is_full ? kIntegerPanels : 1)};
      for (Index k = steps_.begin; k < steps_.end; k += kIntegerStrip) {
        multiply_strip(panels, {k, std::min(k + kIntegerStrip, steps_.end)});
      }
      first = panels.end;
    }
  }

  void multiply_strip(Range panels, Range steps) const {
    scales_.decode(panels, steps);
    for (Index p = 0; p < panels.size(); ++p) {
      unpack_(w_, panels.begin + p, steps, unpacked_ + p * kUnpackedPanel<Dot>);
    }
    // Each tile prefetches a part of the next strip, one panel after another.
    const bool is_last = steps.end == steps_.end;
    const Index parts = tiling_.tiles_per_panel, bytes = kIntegerStrip * kPanel * w_.bits / 8;
    const Index step = std::min(kLineBytes, ceil_div(kPanel * w_.bits, Dot::kLines * parts));
    for (Index tile = 0, row = 0, panel = 0, part = 0; tile < tiling_.count; ++tile) {
      const auto* next = is_last ? w_.at(panels.end + panel, steps_.begin)
                                 : w_.at(panels.begin + panel, steps.end);
      const Fetch fetch{reinterpret_cast<const char*>(next) + part * bytes / parts - step, step};
      if (++part == parts) part = 0, panel = std::min(panel + 1, panels.size() - 1);
      const Index height = tiling_.height_of(tile);
      // Most tiles are whole and have groups of 32, which is worth code of its own.
      const bool is_usual =
          height == kTileRows && panels.size() == kIntegerPanels && scales_.group == 32;
      (is_usual ? &integer_tile<Dot, kMinima, kTileRows, kIntegerPanels, 32>
                : kIntegerTiles<Dot, kMinima>[height - 1][panels.size() > 1])(
          rounded(row, height, steps.begin), unpacked_, scales_, steps.size(),
          {sums(row, panels.begin), task_.sums.stride}, fetch);
      row += height;
    }
  }

  const Linear& op_;
  const QuantizedMatrix& w_;
  const Task& task_;
  const bool is_few_;
  const Tiling tiling_;
  const Index chunk_;
  const StripScales scales_;
  const RoundedRows<Dot> rounded_;
  std::uint8_t* const unpacked_;
  float* const gathered_;
  const decltype(unpacker_of<Dot>(w_)) unpack_ = unpacker_of<Dot>(w_);
  Range steps_;  // The current chunk's.
};

// Adds a task's products to its sums.
inline void multiply_integers(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Index group = w.group(w.input_block);
  if (w.zero == 128) return IntegerProduct<WideDot, false>(op, w, task, group).run();
  const Index narrow = std::min(group, kNarrowReach / (w.has_minima() ? 1 << w.bits : w.zero));
  if (w.has_minima()) return IntegerProduct<NarrowDot, true>(op, w, task, narrow).run();
  IntegerProduct<NarrowDot, false>(op, w, task, narrow).run();
}
