// AMX's tile instructions. Each of its eight registers is set to 16 rows of 64 bytes.
#pragma once

// A thread may use the registers while it holds this. Releasing them keeps context switches small.
struct TileRegisters {
  TileRegisters() {
    alignas(64) static constexpr struct {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfig{};
    static_assert(sizeof kConfig == 64);
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }
};

template <int T>
FOVEAL_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(T));
}

template <int T>
FOVEAL_INLINE void load_tile(const void* from, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(T) : "memory");
}

template <int T>
FOVEAL_INLINE void store_tile(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(T) : "memory");
}

// Adds X times W to C. Both hold bf16, or else X holds signed bytes and W unsigned ones.
template <class A, int C, int X, int W>
FOVEAL_INLINE void accumulate_tile() {
  if constexpr (sizeof(A) == 2) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(X), "i"(W));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(X), "i"(W));
  }
}
