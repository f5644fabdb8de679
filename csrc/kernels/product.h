// The one product under linear layers and attention: rows times panels.
//
// Every output is one running sum, taken in order along the depth, whatever the tile's shape. That
// is why a row's bits do not depend on the rows around it or on how threads share the outputs.
#pragma once

#include "kernels/vector.h"

// What rows are held as when they multiply panels of W.
#if defined(FOVEAL_BF16_DOT)
template <class W>
using Operand = W;

FOVEAL_INLINE void store_operand(bf16* to, F32 x) {
  const auto narrow = narrow_to_bf16(x);
  std::memcpy(to, &narrow, sizeof narrow);
}
#else
template <class W>
using Operand = float;
#endif

FOVEAL_INLINE void store_operand(float* to, F32 x) { store(to, x); }

// Pads with zeros up to a whole vector.
template <class A>
FOVEAL_INLINE void copy_operands(const float* from, Index count, A* to) {
  for (Index i = 0; i < count; i += kLanes) store_operand(to + i, load_up_to(from + i, count - i));
}

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kMaxTilePanels = 4;
constexpr Index kLineBytes = 64;
constexpr Index kOnePiece[] = {0};

constexpr int tile_panels(Index rows) {
  return std::clamp<Index>(kTileVectors / (rows * kPanelVectors), 1, kMaxTilePanels);
}

// Panel p comes in pieces along its depth, and piece s starts at data + offsets[p] + pieces[s].
// That describes weights and keys (one piece) as well as values (a piece per cache block).
template <class W>
struct Panels {
  const W* data;
  const Index* offsets;
  Index count;
  Index piece_depth;  // A multiple of kDepthStep<W>, as is `depth`.
  Index depth;
  const Index* pieces = kOnePiece;
  Index prefetch = 0;  // How far beyond each load lies memory that is needed soon.
};

template <int R, int V, class W>
FOVEAL_INLINE void multiply_step(const Operand<W>* a, Index stride, const W* const* lines, Index k,
                                 F32 (&sums)[R][V]) {
  F32 b[V];
  FOVEAL_UNROLL for (int half = 0; half < kDepthStep<W> / kDepthStep<Operand<W>>; ++half) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      const W* line = lines[v / kPanelVectors] + k * kPanel;
      b[v] = load(line + v % kPanelVectors * kLanes * kDepthStep<W>);
      if constexpr (!std::is_same_v<W, Operand<W>>) b[v] = half ? odd_bf16(b[v]) : even_bf16(b[v]);
    }
    FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
      float word;  // One float, or a pair of bf16.
      std::memcpy(&word, a + r * stride + k + half, sizeof word);
      const F32 x = splat(word);
      FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
#if defined(FOVEAL_BF16_DOT)
        if constexpr (std::is_same_v<W, bf16>) {
          sums[r][v] = dot_pairs(x, b[v], sums[r][v]);
          continue;
        }
#endif
        sums[r][v] = fmadd(x, b[v], sums[r][v]);
      }
    }
    // Loading the pairs again is free. Keeping them would push sums out of registers.
    asm volatile("" ::: "memory");
  }
}

// R rows by P panels, summed in registers.
template <int R, int P, class W>
void multiply_tile(const Operand<W>* a, Index stride, const Panels<W>& b, Index first_panel,
                   float* c, Index c_stride, bool resume) {
  constexpr int V = P * kPanelVectors;
  F32 sums[R][V];
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) {
      sums[r][v] = resume ? load(c + r * c_stride + v * kLanes) : F32{};
    }
  }
  const Index prefetch = b.prefetch;
  for (Index piece = 0, left = b.depth; left > 0; ++piece) {
    const W* lines[P];
    FOVEAL_UNROLL for (int p = 0; p < P; ++p) {
      lines[p] = b.data + b.offsets[first_panel + p] + b.pieces[piece];
    }
    const Index depth = std::min(left, b.piece_depth);
    for (Index k = 0; k < depth; k += kDepthStep<W>) {
      FOVEAL_UNROLL for (int p = 0; p < P; ++p)
          __builtin_prefetch(lines[p] + prefetch + k * kPanel);
      multiply_step<R, V, W>(a, stride, lines, k, sums);
    }
    a += depth;
    left -= depth;
  }
  FOVEAL_UNROLL for (int r = 0; r < R; ++r) {
    FOVEAL_UNROLL for (int v = 0; v < V; ++v) store(c + r * c_stride + v * kLanes, sums[r][v]);
  }
}

template <class W, std::size_t... I>
constexpr auto make_tiles(std::index_sequence<I...>) {
  return std::array{
      &multiply_tile<I / kMaxTilePanels + 1,
                     std::min<int>(I % kMaxTilePanels + 1, tile_panels(I / kMaxTilePanels + 1)),
                     W>...};
}

// Indexed by (rows - 1) * kMaxTilePanels + panels - 1.
template <class W>
constexpr auto kTiles = make_tiles<W>(std::make_index_sequence<kTileRows * kMaxTilePanels>{});

// c = a b for `rows` rows. With `resume`, goes on from the sums in `c`.
template <class W>
void multiply(Rows<const Operand<W>> a, Index rows, const Panels<W>& b, Rows<float> c,
              bool resume = false) {
  const Index tiles = ceil_div(rows, kTileRows);
  const Index strip = tile_panels(ceil_div(rows, tiles));
  for (Index panel = 0; panel < b.count; panel += strip) {
    const Index width = std::min(strip, b.count - panel);
    for (Index tile = 0, row = 0; tile < tiles; ++tile) {
      const Index height = rows / tiles + (tile < rows % tiles);
      kTiles<W>[(height - 1) * kMaxTilePanels + width - 1](
          a[row], a.stride, b, panel, c[row] + panel* kPanel, c.stride, resume);
      row += height;
    }
  }
}
