// Linear layers on packed bf16 weights, bit-identical to the plain bf16 layer. A few rows decode
// the weights as they multiply. More rows share a strip of panels that is decoded once.
#pragma once

#include "kernels/linear.h"

// Without a bf16 dot product, the decoding costs more time than the smaller weights save.
#if defined(FOVEAL_BF16_DOT)

using U16 = std::uint16_t __attribute__((vector_size(sizeof(F32))));

constexpr int kUnitLines = kUnitSteps / 2;
constexpr Index kLineValues = 2 * kPanel, kVectorValues = 2 * kLanes;
constexpr int kPackedDirectRows = std::min(kTileRows, kTileVectors / (4 * kPanelVectors));

// Decodes one unit of kLanes outputs into four lines of a plain panel.
FOVEAL_INLINE void decode_unit(const std::uint8_t* at, F32 table, F32 (&lines)[kUnitLines]) {
  const U16 nibbles = (U16)load(at + 2 * kLineBytes);
  FOVEAL_UNROLL for (int half = 0; half < 2; ++half) {
    const U16 lows = (U16)load(at + half * kLineBytes);
    const U16 highs = (U16)shuffle_bytes(table, (F32)(nibbles >> 4 * half & 0x0f0f));
    lines[2 * half] = (F32)((lows & 0x00ff) | (highs & 0xff00));
    lines[2 * half + 1] = (F32)(lows >> 8 | highs << 8);
  }
}

// A cursor that reads one packed panel, starting at some unit.
class PackedPanel {
 public:
  PackedPanel() = default;
  PackedPanel(const PackedBf16Matrix& w, Index panel, Index unit)
      : data_(w.units + panel * w.panel_bytes()),
        table_(w.tables.data() + panel * PackedBf16Matrix::kTableBytes),
        patch_(&*std::ranges::lower_bound(w.patches[panel], unit, {},
                                          &PackedBf16Matrix::Patch::unit)) {}

  Index next_patched_unit() const { return patch_->unit; }
  const std::uint8_t* at(Index unit) const { return data_ + unit * PackedBf16Matrix::kUnitBytes; }
  F32 table(int v) const { return load(table_ + v * sizeof(F32)); }

  // Decodes the next units into the layout of a plain panel, and applies their patches.
  FOVEAL_INLINE void decode(Range units, bf16* to) {
    FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const F32 own = table(v);
      const std::uint8_t* from = at(units.begin) + v * sizeof(F32);
      for (Index u = 0; u < units.size(); ++u, from += PackedBf16Matrix::kUnitBytes) {
        F32 lines[kUnitLines];
        decode_unit(from, own, lines);
        FOVEAL_UNROLL for (int i = 0; i < kUnitLines; ++i) {
          store(to + (u * kUnitLines + i) * kLineValues + v * kVectorValues, lines[i]);
        }
      }
    }
    for (; patch_->unit < units.end; ++patch_) {
      to[(patch_->unit - units.begin) * PackedBf16Matrix::kUnitValues + patch_->place] =
          patch_->value;
    }
  }

 private:
  const std::uint8_t *data_, *table_;
  const PackedBf16Matrix::Patch* patch_;
};

// Multiplies R rows by P panels over the whole depth, and decodes in registers.
template <int R, int P>
void packed_tile(const bf16* a, const PackedBf16Matrix& w, Index first, Rows<float> c) {
  constexpr int V = P * kPanelVectors;
  PackedPanel panels[P];
  FOVEAL_UNROLL for (int p = 0; p < P; ++p) panels[p] = {w, first + p, 0};
  F32 sums[R][V] = {};
  const Index depth = w.depth;
  for (Index unit = 0; unit < depth / kUnitSteps; ++unit, a += kUnitSteps) {
    FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
      alignas(kLineBytes) bf16 patched[PackedBf16Matrix::kUnitValues];
      const bool is_patched = panels[p].next_patched_unit() == unit;
      if (is_patched) [[unlikely]]
        panels[p].decode({unit, unit + 1}, patched);
      FOVEAL_UNROLL for (int line = 0; line < 3; ++line) {
        __builtin_prefetch(panels[p].at(unit) + (2 * kNearLines + line) * kLineBytes);
      }
      FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        F32 lines[kUnitLines];
        decode_unit(panels[p].at(unit) + v * sizeof(F32), panels[p].table(v), lines);
        if (is_patched) [[unlikely]] {
          FOVEAL_UNROLL for (int i = 0; i < kUnitLines; ++i) lines[i] =
              load(patched + i * kLineValues + v * kVectorValues);
        }
        FOVEAL_UNROLL for (int i = 0; i < kUnitLines; ++i) {
          FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
            F32& sum = sums[r][p * kPanelVectors + v];
            sum = accumulate_pairs(sum, splat_word(a + r * depth + 2 * i), lines[i]);
          }
        }
      }
    }
  }
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) store(c[r] + v * kLanes, sums[r][v]);
  }
}

template <int R = 1>
void multiply_packed_directly(const Linear& op, const PackedBf16Matrix& w, const Task& task) {
  if constexpr (R < kPackedDirectRows) {
    if (task.rows.size() > R) return multiply_packed_directly<R + 1>(op, w, task);
  }
  const auto [rows, panels, sums, scratch] = task;
  auto* inputs = scratch.take<bf16>(R * w.depth + kLanes);
  for (Index r = 0; r < R; ++r) copy_operands(op.x[rows.begin + r], w.depth, inputs + r * w.depth);
  const Index widest = std::min<Index>(2, widest_strip(R));
  for (Index p = 0; p < panels.size();) {
    const Index width = std::min(widest, panels.size() - p);
    (width == 2 ? packed_tile<R, 2> : packed_tile<R, 1>)(inputs, w, panels.begin + p,
                                                         {sums.data + p * kPanel, sums.stride});
    p += width;
  }
}

// A source of panels for multiply_panels, which decodes each strip into scratch memory.
class PackedPanels {
 public:
  PackedPanels(const PackedBf16Matrix& w, const Task& task)
      : depth(w.depth),
        most_steps(task.rows.size() <= kFewRows ? 192 : 576),
        w_(w),
        decoded_(task.scratch.take<bf16>(kMaxTilePanels * panel_size())) {}

  const Index depth, most_steps;

  Index panel_size() const { return (most_steps + 2) * kPanel; }
  const bf16* strip(Range panels, Range steps) const {
    const Range units{steps.begin / kUnitSteps, steps.end / kUnitSteps};
    for (Index p = 0; p < panels.size(); ++p) {
      PackedPanel(w_, panels.begin + p, units.begin).decode(units, decoded_ + p * panel_size());
    }
    return decoded_;
  }
  NextStrip<bf16> next(Index panel, Index k) const {
    const std::uint8_t* at =
        w_.units + panel * w_.panel_bytes() + k / kUnitSteps * PackedBf16Matrix::kUnitBytes;
    return {reinterpret_cast<const bf16*>(at), w_.panel_bytes() / 2};
  }

 private:
  const PackedBf16Matrix& w_;
  bf16* decoded_;
};

inline void packed_bf16_linear(ThreadPool& pool, const Linear& op, const PackedBf16Matrix& w,
                               Range rows) {
  for_each_task(pool, op, w.panels, rows, kTallTask, [&](const Task& task) {
    if (task.rows.size() <= kPackedDirectRows) return multiply_packed_directly(op, w, task);
    multiply_panels<bf16>(op, PackedPanels(w, task), task);
  });
}

inline void packed_panel(const bf16* plain, PackedBf16Matrix& w, Index panel) {
  std::vector<PackedBf16Matrix::Patch>& patches = w.patches[panel];
  const auto line = [&](Index i, int v) {
    return (U16)load(plain + i * kLineValues + v * kVectorValues);
  };
  U16 tops[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) {
    U16 top = U16{} + 7;
    for (Index i = 0; i < w.depth / 2; ++i) {
      const U16 high = line(i, v) >> 8 & 0x7f;
      top = high > top ? high : top;
    }
    std::uint8_t* table = &w.tables[panel * PackedBf16Matrix::kTableBytes + v * sizeof(F32)];
    for (Index i = 0; i < kVectorValues; ++i) {
      tops[v][i] = 0;
      for (Index other = i & -8; other < (i | 7) + 1; ++other)
        tops[v][i] = std::max<int>(tops[v][i], top[other]);
      for (Index code = 2 * i; code < 2 * i + 2; ++code)
        table[code] = (tops[v][i] - code % 8) | (code & 8) << 4;
    }
  }
  for (std::int32_t unit = 0; unit < w.depth / kUnitSteps; ++unit) {
    for (int v = 0; v < kPanelVectors; ++v) {
      U16 x[kUnitLines], below[kUnitLines], nibbles{}, any{};
      FOVEAL_UNROLL for (int i = 0; i < kUnitLines; ++i) {
        x[i] = line(unit * kUnitLines + i, v);
        any |= below[i] = tops[v] - (x[i] >> 8 & 0x7f);
        nibbles |= ((below[i] & 7) | (x[i] >> 12 & 8)) << (i / 2 * 4 + (i % 2 ? 0 : 8));
      }
      std::uint8_t* to =
          w.units + panel * w.panel_bytes() + unit * PackedBf16Matrix::kUnitBytes + v * sizeof(F32);
      store(to, (F32)((x[0] & 0xff) | x[1] << 8));
      store(to + kLineBytes, (F32)((x[2] & 0xff) | x[3] << 8));
      store(to + 2 * kLineBytes, (F32)nibbles);
      if (max_lane((U32)(any >> 3) != 0 ? splat(1) : F32{}) == 0) continue;
      for (Index n = 0; n < kUnitLines * kVectorValues; ++n) {
        const Index i = n / kVectorValues, lane = n % kVectorValues;
        const auto place = static_cast<std::uint8_t>(i * kLineValues + v * kVectorValues + lane);
        if (below[i][lane] > 7) patches.push_back({unit, place, static_cast<bf16>(x[i][lane])});
      }
    }
  }
  patches.push_back({std::numeric_limits<std::int32_t>::max(), 0, {}});
}

inline void pack_bf16(ThreadPool& pool, const Matrix& plain, PackedBf16Matrix& w) {
  w.tables.resize(w.panels * PackedBf16Matrix::kTableBytes);
  w.patches.assign(w.panels, {});
  pool.for_each_range({0, w.panels}, ceil_div(w.panels, pool.size()), [&](Range panels, Scratch&) {
    for (Index p = panels.begin; p < panels.end; ++p) {
      packed_panel(static_cast<const bf16*>(plain.data) + p * plain.panel_size(), w, p);
    }
  });
}

#else
constexpr std::nullptr_t packed_bf16_linear{}, pack_bf16{};
#endif
