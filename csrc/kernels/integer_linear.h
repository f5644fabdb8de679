// Products of quantized weights with inputs that are rounded to 8 bits.
//
// Each block of a row's inputs has a scale. A group is some steps with one such scale and one scale
// of the weights. Its sum is an exact integer, and groups are added in order, so a row's bits do
// not depend on its batch. Few rows unpack their codes in registers. More share an unpacked strip.
#pragma once

#include "kernels/product.h"
#include "kernels/rounded_inputs.h"

// With wide vectors, a tile of this size can keep its outputs in registers beside its sums.
constexpr int kIntegerRows = std::min(kTileRows, 6), kIntegerPanels = kLanes == 16 ? 2 : 1;
constexpr Index kRoundedBytes = 192 << 10;  // A task's inputs stay in the second-level cache.
// The tallest tile that unpacks in registers, a third of which it needs for that.
constexpr int kUnpackingRows = std::min(8, 2 * kTileVectors / 3 / kPanelVectors);

// Whether a tile of this many sums has the registers to keep its outputs between groups.
constexpr bool holds_outputs(int sums) { return 2 * sums + 8 <= (kTileVectors > 12 ? 32 : 16); }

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
  constexpr bool kHolds = holds_outputs(R * kPanelVectors);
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

// A strip's steps, and the bytes of each of its panels.
template <class Dot>
constexpr Index kIntegerStrip = kStripDepth / std::min(kIntegerPanels, Dot::kLines);
template <class Dot>
constexpr Index kUnpackedPanel = kIntegerStrip<Dot> / kQuadSteps * Dot::kLines * kLineBytes;

struct UnpackedStrip {
  std::uint8_t* codes;
  const StripScales& scales;
};

// The words of 16 steps.
template <class Dot>
constexpr int kWords = kMinGroup / kQuadSteps * Dot::kLines;

// Multiplies one word of each row. With `begins`, the sums have no start.
template <class Dot, int R, int V>
FOVEAL_INLINE void multiply_word(const typename Dot::Input* x, const std::uint8_t* codes, int word,
                                 F32 (&sums)[R][V], bool begins = false) {
  F32 b[V];
  FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
    b[v] = load(codes + word * kLineBytes + v / kPanelVectors * kUnpackedPanel<Dot> +
                v % kPanelVectors * sizeof(F32));
  }
  in_lockstep(sums, [&](F32 sum, int r, int v) {
    const F32 a = splat_word(x + r * kMinGroup + word * kMinGroup / kWords<Dot>);
    return begins ? Dot::first(a, b[v]) : Dot::add(sum, a, b[v]);
  });
  asm volatile("" ::: "memory");  // Loads that were hoisted would spill the sums.
}

// The codes that a tile prefetches: with each group, this many lines of each panel.
struct FetchLines {
  const std::uint8_t* from;
  Index panel_bytes, lines;
};

// Multiplies R rows by P panels of an unpacked strip, and adds to `tile`. If the last group goes
// past the codes, its inputs there are zeros. A group has kGroup steps, unless that is 0.
template <class Dot, bool kMinima, int R, int P, Index kGroup = 0>
void integer_tile(RoundedRows<Dot> rows, const UnpackedStrip& strip, Index steps, Rows<float> tile,
                  const FetchLines& given) {
  constexpr int V = P * kPanelVectors;
  constexpr bool kHolds = holds_outputs(R * V);
  auto [x, inputs] = rows;
  const std::uint8_t* codes = strip.codes;
  const float* scales = strip.scales.data;
  const Index group = kGroup ? kGroup : strip.scales.group;
  FetchLines fetch = given;
  float* c[R];
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) c[r] = tile[r];
  F32 held[R][V];
  for_each_sum(held, [&](F32& output, int r, int v) { output = load(c[r] + v * kLanes); });
  for (const auto* end = x + R * steps; x < end; scales += kPanel, inputs += R) {
    for (Index line = 0; line < fetch.lines; ++line, fetch.from += kLineBytes) {
      FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
        __builtin_prefetch(fetch.from + p * fetch.panel_bytes, 0, 2);
      }
    }
    F32 sums[R][V];
    for_each_sum(sums, [&](F32& sum, int r, int) { sum = splat_word(&inputs[r].start); });
    const auto advance = [&] { x += R * kMinGroup, codes += kWords<Dot> * kLineBytes; };
    FOVEAL_UNROLL for (int word = 0; word < kWords<Dot>; ++word) {
      multiply_word<Dot>(x, codes, word, sums, kMinima && word == 0);
    }
    advance();
    for (Index k = kMinGroup; k < group; k += kMinGroup, advance()) {
      FOVEAL_UNROLL for (int word = 0; word < kWords<Dot>; ++word) {
        multiply_word<Dot>(x, codes, word, sums);
      }
    }
    add_group<Dot, kMinima>(sums, inputs, scales, [&](int r, int v) {
      return kHolds ? held[r][v] : load(c[r] + v * kLanes);
    });
    for_each_sum(sums, [&](F32 sum, int r, int v) {
      held[r][v] = sum;
      if (!kHolds) store(c[r] + v * kLanes, sum);
    });
  }
  if (kHolds) for_each_sum(held, [&](F32 sum, int r, int v) { store(c[r] + v * kLanes, sum); });
}

// Indexed by a tile's rows less one, and by whether it has all kIntegerPanels panels, or only one.
template <class Dot, bool kMinima>
constexpr auto kIntegerTiles = []<int... R>(std::integer_sequence<int, R...>) {
  return std::array{std::array{&integer_tile<Dot, kMinima, R + 1, 1>,
                               &integer_tile<Dot, kMinima, R + 1, kIntegerPanels>}...};
}(std::make_integer_sequence<int, kIntegerRows>{});

// One task. It rounds its inputs a chunk of the depth at a time, and takes each through all panels.
template <class Dot, bool kMinima>
class IntegerProduct {
 public:
  IntegerProduct(const Linear& op, const QuantizedMatrix& w, const Task& task, Index group)
      : op_(op),
        w_(w),
        task_(task),
        is_few_(task.rows.size() <= kUnpackingRows && !w.grid.entries),
        tiling_(task.rows.size(), is_few_ ? kUnpackingRows : kIntegerRows),
        chunk_(round_up(
            ceil_div(w.depth, ceil_div(task.rows.size() * w.depth * Dot::kLines, kRoundedBytes)),
            kStripDepth)),
        scales_(w, group, task.scratch),
        rounded_{task.scratch.take<typename Dot::Input>(task.rows.size() * chunk_),
                 task.scratch.take<InputGroup>(task.rows.size() * chunk_ / group)},
        strip_{task.scratch.take<std::uint8_t>(kIntegerPanels * kUnpackedPanel<Dot>), scales_},
        gathered_(task.scratch.take<float>(w.order || w.depth % w.input_block ? chunk_ : 0)) {}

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

  // Sums are cleared just before their first use, when that also brings them into the cache.
  void clear(Range panels) const {
    for (Index row = 0; steps_.begin == 0 && row < task_.rows.size(); ++row) {
      FOVEAL_UNROLL for (int v = 0; v < kIntegerPanels * kPanelVectors; ++v) {
        if (v < panels.size() * kPanelVectors) store(sums(row, panels.begin) + v * kLanes, F32{});
      }
    }
  }

  void round_tile(Index row, Index height) const {
    const auto [inputs, groups] = rounded(row, height, steps_.begin);
    const bool is_usual = w_.input_block == kRunSteps && scales_.group == kRunSteps;
    const auto round = is_usual ? round_inputs<Dot, kRunSteps> : round_inputs<Dot, 0>;
    for (Index r = 0; r < height; ++r) {
      const float* from = inputs_of(w_, op_.x[task_.rows.begin + row + r], steps_, gathered_);
      const Index count = steps_.size(), padded = round_up(count, w_.input_block);
      if (count < padded) {
        std::memmove(gathered_, from, count * sizeof(float));
        std::fill(gathered_ + count, gathered_ + padded, 0.0f);
        from = gathered_;
      }
      const Index own = task_.rows.begin + row + r, next = std::min(own + 1, task_.rows.end - 1);
      round(w_, scales_.group, from, padded, {inputs + r * kMinGroup, groups + r}, height,
            op_.x[next] - op_.x[own]);
    }
  }

  void multiply_directly() const {
    const Index height = task_.rows.size();
    const auto tile = for_codes_of(
        w_, [&]<class Codes>() { return kUnpackingTiles<Dot, Codes, kMinima>[height - 1]; });
    for (Index panel = task_.panels.begin; panel < task_.panels.end; ++panel) {
      clear({panel, panel + 1});
      for (Index k = steps_.begin; k < steps_.end; k += kStripDepth) {
        const Range steps{k, std::min(k + kStripDepth, steps_.end)};
        scales_.decode({panel, panel + 1}, steps);
        tile(w_, panel, steps, rounded(0, height, k), scales_, {sums(0, panel), task_.sums.stride});
      }
    }
  }

  void multiply_strips() const {
    for (Index first = task_.panels.begin; first < task_.panels.end;) {
      const bool is_full = first + kIntegerPanels <= task_.panels.end;
      const Range panels{first, first + (is_full ? kIntegerPanels : 1)};
      clear(panels);
      for (Index k = steps_.begin; k < steps_.end; k += kIntegerStrip<Dot>) {
        multiply_strip(panels, {k, std::min(k + kIntegerStrip<Dot>, steps_.end)});
      }
      first = panels.end;
    }
  }

  void multiply_strip(Range panels, Range steps) const {
    scales_.decode(panels, steps);
    for (Index p = 0; p < panels.size(); ++p) {
      unpack_(w_, panels.begin + p, steps, strip_.codes + p * kUnpackedPanel<Dot>);
    }
    // The tiles share the fetching of the next strip.
    const bool is_last = steps.end == steps_.end;
    const auto* next = is_last ? w_.at(panels.end, steps_.begin) : w_.at(panels.begin, steps.end);
    const auto* next_end = next + w_.bytes_of(kIntegerStrip<Dot>);
    FetchLines fetch{next, w_.panel_bytes(),
                     ceil_div(scales_.group * (next_end - next),
                              kIntegerStrip<Dot> * kLineBytes * tiling_.count)};
    const Index fetched = ceil_div(steps.size(), scales_.group) * fetch.lines * kLineBytes;
    for (Index tile = 0, row = 0; tile < tiling_.count; row += tiling_.height_of(tile++)) {
      const Index height = tiling_.height_of(tile);
      // Most tiles are whole and have groups of 32, which is worth code of its own.
      const bool is_usual =
          height == kIntegerRows && panels.size() == kIntegerPanels && scales_.group == kRunSteps;
      (is_usual ? &integer_tile<Dot, kMinima, kIntegerRows, kIntegerPanels, kRunSteps>
                : kIntegerTiles<Dot, kMinima>[height - 1][panels.size() > 1])(
          rounded(row, height, steps.begin), strip_, steps.size(),
          {sums(row, panels.begin), task_.sums.stride}, fetch);
      if ((fetch.from += fetched) >= next_end) fetch.lines = 0;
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
  const UnpackedStrip strip_;
  float* const gathered_;
  const decltype(unpacker_of<Dot>(w_)) unpack_ = unpacker_of<Dot>(w_);
  Range steps_;  // The current chunk's.
};

inline void multiply_integers(const Linear& op, const QuantizedMatrix& w, const Task& task) {
  const Index group = w.group(w.input_block);
  if (w.zero == 128) return IntegerProduct<WideDot, false>(op, w, task, group).run();
  const Index narrow = std::min(group, kNarrowReach / (w.has_minima() ? 1 << w.bits : w.zero));
  if (w.has_minima()) return IntegerProduct<NarrowDot, true>(op, w, task, narrow).run();
  IntegerProduct<NarrowDot, false>(op, w, task, narrow).run();
}
