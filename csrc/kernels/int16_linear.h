// Linear layers in 16-bit integers, which x86 multiplies two at a time even without BF16, and Zen
// faster than bf16.
//
// A block's sum is an exact integer, and blocks are scaled and added in order, so a row's bits
// depend on nothing but that row.
#pragma once

#include "kernels/linear.h"

#if defined(FOVEAL_INT16_DOT)

#include "kernels/int16_codes.h"

static_assert(Int16Matrix::kMostSteps == kStripDepth);

// This keeps a length from being too short where squares underflow, and from being zero.
constexpr float kLeastSquares = 1e-30f;

// Winograd's rule adds an input to a weight, so each may have only half of the range.
constexpr float kLargestWeight = kUsesWinograd ? 16383 : 32767;

// A value that is not finite makes the scale so too, and with it all of the row's outputs.
inline Rounding round_block(const float* x, Index count, std::int16_t* to, bool has_start) {
  F32 squares{}, older{};  // Two sums take turns, so that neither waits for its last step.
  for (Index i = 0; i < count; i += kLanes) {
    const F32 values = load_up_to(x + i, count - i);
    const F32 newest = fmadd(values, values, older);
    older = squares;
    squares = newest;
  }
  float total = sum_lanes(squares + older) + kLeastSquares;
  // No value's square exceeds its lane's sum, so this keeps every value within half the length.
  if constexpr (kUsesWinograd) total = std::max(total, 4 * max_lane(max(squares, older)));
  const float length = std::sqrt(total);
  const F32 inverse = splat(Int16Matrix::kInputLength / length);
  for (Index i = 0; i < count; i += kLanes) {
    const F32 rounded = fmadd(load_up_to(x + i, count - i), inverse, splat(kRounder));
    store_narrow(to + i, (U32)rounded);
  }
  return {length / Int16Matrix::kInputLength, has_start ? row_start(to, ceil_div(count, 2)) : 0};
}

// A source of panels for multiply_panels, which also rounds the inputs.
class Int16Panels : public PlainPanels<std::int16_t> {
 public:
  Int16Panels(const Int16Matrix& w, const Task& task)
      : PlainPanels{w.data, w.depth, w.panel_size()},
        w_(w),
        rows_(task.rows.size()),
        panel_scales_(w.panel_scales()),
        roundings_(task.scratch.take<Rounding>(rows_ * w.blocks())) {}

  Index block() const { return w_.block(); }

  void round_inputs(const float* x, Index count, Index row, Index block, std::int16_t* to) const {
    roundings_[block * rows_ + row] = round_block(x, count, to, kUsesWinograd);
  }

  Scaling scaling(Index panel, Index block) const {
    return {roundings_ + block * rows_,
            w_.scales + panel * panel_scales_ + block * w_.block_scales(), panel_scales_};
  }

 private:
  const Int16Matrix& w_;
  Index rows_, panel_scales_;
  Rounding* roundings_;  // [block][row]
};

// The tallest tile that decodes in registers.
constexpr int kDecodingRows = 8 / kPanelVectors;

// Multiplies R rows by the decoder's block. Integer sums may be taken in any order, so few rows
// have several, which need not wait for each other.
template <int R, class Codes>
void decoding_tile(const std::int16_t* a, const ShortDecoder<Codes>& decoder, const Sums& to) {
  constexpr int N =
      std::min<int>(4, std::bit_ceil<unsigned>(ceil_div(kLanes / kPanelVectors / 2, R)));
  F32 sums[N][R][kPanelVectors] = {};
  decoder.for_each_line(kAheadBytes, [&](Index k, int line, int v, F32 weights) {
    FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
      F32& sum = sums[line % N][r][v];
      sum = accumulate_shorts(sum, splat_word(a + r * kOperandStride + k + 2 * line), weights);
    }
  });
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
    FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      U32 total{};
      FOVEAL_UNROLL for (int n = 0; n < N; ++n) total += (U32)sums[n][r][v];
      float* output = to.rows[r] + v * kLanes;
      store(output, to.scaling.add(to.resume ? load(output) : F32{}, (F32)total, r, v));
    }
  }
}

// The same source for a matrix of codes. It decodes a strip when that is asked for.
template <class Codes>
class DecodedPanels {
 public:
  DecodedPanels(const Int16Matrix& w, const Task& task)
      : depth(w.depth),
        w_(w),
        rows_(task.rows.size()),
        decoder_(*w.codes, task.scratch),
        roundings_(task.scratch.take<Rounding>(rows_ * w.blocks())),
        gathered_(task.scratch.take<float>(kStripDepth)),
        strip_(task.scratch.take<std::int16_t>(kMaxTilePanels * kStripPanel)),
        columns_(task.scratch.take<float>(kMaxTilePanels * 2 * kPanel)) {}

  Index block() const { return kStripDepth; }
  Index panel_size() const { return kStripPanel; }

  void round_inputs(const float* x, Index count, Index row, Index block, std::int16_t* to) const {
    const Index k = block * kStripDepth;
    roundings_[block * rows_ + row] =
        round_block(inputs_of(*w_.codes, x - k, {k, k + count}, gathered_), count, to,
                    kUsesWinograd && rows_ > kDecodingRows);
  }

  const std::int16_t* strip(Range panels, Range steps) const {
    for (Index p = 0; p < panels.size(); ++p) {
      std::int16_t* to = strip_ + p * kStripPanel;
      float* columns = columns_ + p * 2 * kPanel;
      std::copy_n(start(panels.begin + p, steps, panels.size()), kPanel, columns);
      decoder_.for_each_line(0, [&](Index k, int line, int v, F32 weights) {
        store(to + (k + 2 * line) * kPanel + 2 * v * kLanes, weights);
      });
      for (Index lane = 0; kUsesWinograd && lane < kPanel; lane += kLanes) {
        store(columns + kPanel + lane, (F32)column_starts(to + 2 * lane, steps.size() / 2));
      }
    }
    return strip_;
  }

  NextStrip next(Index panel, Index k) const {
    const QuantizedMatrix& codes = *w_.codes;
    return {codes.at(panel, k), codes.panel_bytes(), codes.bits * kLineBytes / 16};
  }

  Scaling scaling(Index, Index block) const {
    return {roundings_ + block * rows_, columns_, 2 * kPanel};
  }

  // For few rows, which decode in registers.
  void multiply_directly(const Linear& op, const Task& task) const {
    constexpr auto kTiles = []<int... R>(std::integer_sequence<int, R...>) {
      return std::array{&decoding_tile<R + 1, Codes>...};
    }(std::make_integer_sequence<int, kDecodingRows>{});
    auto* inputs = task.scratch.take<std::int16_t>(w_.blocks() * rows_ * kOperandStride);
    for (Index panel = task.panels.begin; panel < task.panels.end; ++panel) {
      const Rows<float> sums{task.sums.data + (panel - task.panels.begin) * kPanel,
                             task.sums.stride};
      for (Index block = 0, k = 0; k < depth; ++block, k += kStripDepth) {
        const Range steps{k, std::min(k + kStripDepth, depth)};
        // Two blocks share the room of a row of operands.
        std::int16_t* a = inputs + block / 2 * rows_ * kOperandStride + block % 2 * kStripDepth;
        for (Index r = 0; panel == task.panels.begin && r < rows_; ++r) {
          round_inputs(op.x[task.rows.begin + r] + k, steps.size(), r, block,
                       a + r * kOperandStride);
        }
        const Scaling scaling{roundings_ + block * rows_, start(panel, steps, 1)};
        kTiles[rows_ - 1](a, decoder_, {sums, k > 0, scaling});
      }
    }
  }

  const Index depth;

 private:
  // Readies the decoder for a block, and returns its scales.
  const float* start(Index panel, Range steps, Index ahead) const {
    const Index block = steps.begin / kStripDepth;
    __builtin_prefetch(w_.scales_of(panel + ahead, block), 0, 2);
    decoder_.read(panel, steps, ahead);
    decoder_.set_scales(w_.scales_of(panel, block));
    return w_.scales_of(panel, block);
  }

  const Int16Matrix& w_;
  Index rows_;
  mutable ShortDecoder<Codes> decoder_;
  Rounding* roundings_;  // [block][row]
  float* gathered_;
  std::int16_t* strip_;
  float* columns_;  // For each panel of the strip, its scales and then its starts.
};

inline void multiply_int16(const Linear& op, const Int16Matrix& w, const Task& task) {
  if (!w.codes) return multiply_panels<std::int16_t>(op, Int16Panels(w, task), task);
  for_shorts_of(*w.codes, [&]<class Codes>() {
    const DecodedPanels<Codes> panels(w, task);
    if (task.rows.size() <= kDecodingRows) return panels.multiply_directly(op, task);
    multiply_panels<std::int16_t>(op, panels, task);
  });
}

inline void int16_linear(ThreadPool& pool, const Linear& op, const Int16Matrix& w, Range rows) {
  TaskShape wide = kUsesWinograd ? TaskShape{64, 192} : kWideTask;
  if (w.codes) wide = {128, 64};  // More rows share each decoded strip.
  for_each_task(pool, op, w.panels, rows, plain_shape(pool, rows, wide),
                [&](const Task& task) { multiply_int16(op, w, task); });
}

// The least scale that keeps weights of this length and this peak in range.
FOVEAL_INLINE F32 weight_scale(F32 length, F32 peak) {
  return max(peak / kLargestWeight, length / Int16Matrix::kWeightLength);
}

// Rounds kLanes outputs' part of a block, in which each line has a pair of bf16 for each.
inline F32 round_weights(std::int16_t* first, Index lines) {
  const auto line = [&](Index i) { return first + i * 2 * kPanel; };
  F32 squares = splat(kLeastSquares), peak{};
  for (Index i = 0; i < lines; ++i) {
    const F32 even = even_bf16(load(line(i))), odd = odd_bf16(load(line(i)));
    squares += fmadd(even, even, odd * odd);
    peak = max(max(max(even, -even), max(odd, -odd)), peak);
  }
  const F32 scale = weight_scale(sqrt(squares), peak), inverse = 1 / scale;
  for (Index i = 0; i < lines; ++i) {
    store(line(i), round_pairs(even_bf16(load(line(i))), odd_bf16(load(line(i))), inverse));
  }
  return scale;
}

// Finds the scales of a block of codes. It measures the weights at a scale that no code can exceed.
template <class Codes>
void measure_codes(ShortDecoder<Codes>& decoder, float* scales) {
  constexpr float kSlack = 2;  // The most by which a decoded weight is off.
  F32 squares[kPanelVectors] = {}, peaks[kPanelVectors] = {};
  for (int v = 0; v < kPanelVectors; ++v) {
    store(scales + v * kLanes, max(splat(1e-30f), decoder.reach(v) / 32700));
  }
  decoder.set_scales(scales);
  decoder.for_each_line(kAheadBytes, [&](Index, int, int v, F32 weights) {
    const F32 pair = to_floats((I32)accumulate_shorts(F32{}, weights, weights));
    squares[v] += pair, peaks[v] = max(peaks[v], pair);
  });
  for (int v = 0; v < kPanelVectors; ++v) {
    // The first slack is for this decoding, and the second for the one at the new scale.
    const F32 least = weight_scale(sqrt(squares[v]) + 24 * kSlack, sqrt(peaks[v]) + kSlack) *
                      (1 + 24 * kSlack / Int16Matrix::kWeightLength);
    store(scales + v * kLanes, load(scales + v * kLanes) * max(least, splat(Codes::kHasFractions)));
  }
}

inline void measure_panels(const Int16Matrix& w, Range panels, Scratch& scratch) {
  for_shorts_of(*w.codes, [&]<class Codes>() {
    ShortDecoder<Codes> decoder(*w.codes, scratch);
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      for (Index block = 0, k = 0; k < w.depth; ++block, k += kStripDepth) {
        decoder.read(panel, {k, std::min(k + kStripDepth, w.depth)});
        measure_codes(decoder, w.scales_of(panel, block));
      }
    }
  });
}

// Sets the scales. Unless the matrix has codes, it holds bf16 weights, and is overwritten.
inline void round_to_int16(ThreadPool& pool, const Int16Matrix& w) {
  pool.for_each_range(
      {0, w.panels}, ceil_div(w.panels, pool.size()), [&](Range panels, Scratch& scratch) {
        if (w.codes) return measure_panels(w, panels, scratch);
        for (Index panel = panels.begin; panel < panels.end; ++panel) {
          for (Index block = 0, k = 0, steps = w.block(); k < w.depth; ++block, k += steps) {
            std::int16_t* first = w.data + panel * w.panel_size() + k * kPanel;
            const Index lines = ceil_div(std::min(steps, w.depth - k), 2);
            for (Index lane = 0; lane < kPanel; lane += kLanes) {
              float* scales = w.scales_of(panel, block) + lane;
              store(scales, round_weights(first + 2 * lane, lines));
              if (w.has_starts) store(scales + kPanel, (F32)column_starts(first + 2 * lane, lines));
            }
          }
        }
      });
}

constexpr Int16Kernels kInt16Kernels{round_to_int16, int16_linear, multiply_int16, kUsesWinograd};

#else
constexpr Int16Kernels kInt16Kernels{};
#endif
