// What amx.h has, in plain vector code. Only test builds have it.
#pragma once

struct TileRegisters {
  TileRegisters() { held = this; }
  ~TileRegisters() { held = nullptr; }

  // A use without the registers faults here, as it would on the processor.
  static inline thread_local TileRegisters* held = nullptr;
  mutable float tiles[8][16][16];
};

template <int T>
void zero_tile() {
  std::memset(TileRegisters::held->tiles[T], 0, sizeof TileRegisters::held->tiles[T]);
}

template <int T>
void load_tile(const void* from, Index stride) {
  for (Index r = 0; r < 16; ++r) {
    std::memcpy(TileRegisters::held->tiles[T][r], static_cast<const char*>(from) + r * stride, 64);
  }
}

template <int T>
void store_tile(void* to, Index stride) {
  for (Index r = 0; r < 16; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, TileRegisters::held->tiles[T][r], 64);
  }
}

// The instruction sums the even and the odd products of bf16 apart, and adds both to C at the end.
template <class A, int C, int X, int W>
void accumulate_tile() {
  auto& tiles = TileRegisters::held->tiles;
  for (Index r = 0; r < 16; ++r) {
    for (Index n = 0; n < 16; n += kLanes) {
      F32 sum = load(&tiles[C][r][n]), even{}, odd{};
      for (Index k = 0; k < 16; ++k) {
        const F32 x = splat_word(&tiles[X][r][k]), w = load(&tiles[W][k][n]);
        if constexpr (sizeof(A) == 2) {
          even = fmadd(even_bf16(x), even_bf16(w), even);
          odd = fmadd(odd_bf16(x), odd_bf16(w), odd);
        } else {
          sum = accumulate_bytes(sum, x, w);
        }
      }
      store(&tiles[C][r][n], sizeof(A) == 2 ? sum + (even + odd) : sum);
    }
  }
}
