// Measures the machine's peak FLOPs and memory bandwidth, for benchmarks to compare against.
#pragma once

#include "kernels/product.h"

// Makes the compiler produce `x`, without an instruction that uses it.
FOVEAL_INLINE void keep(F32& x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

// Repeats the instruction that multiplies bf16 weights, on independent sums in registers.
inline void multiply_in_registers(Index repeats) {
  F32 sums[kTileVectors] = {}, x = splat(1);
  // The loop is unrolled, or its own instructions would slow a core that shares its front end.
  FOVEAL_PRAGMA(GCC unroll 4) for (Index i = 0; i < repeats; ++i) {
    FOVEAL_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      keep(x);
      F32 sum = accumulate_operands<Operand<bf16>>(sums[v], x, x);
      keep(sum);
      sums[v] = sum;
    }
  }
}

inline double multiply_only(ThreadPool& pool, Index repeats) {
  pool.for_each(pool.size(), [&](Index, Scratch&) { multiply_in_registers(repeats); });
  return 2.0 * kDepthStep<Operand<bf16>> * kLanes * kTileVectors * repeats * pool.size();
}

template <bool kPrefetches>
void read_streams(const float* data, Index length, Index streams) {
  constexpr Index kLine = kLineBytes / sizeof(float), kAhead = kNearLines * kLine;
  for (Index i = 0; i + kLine <= length; i += kLine) {
    for (const float* line = data + i; line < data + streams * length; line += length) {
      if constexpr (kPrefetches) __builtin_prefetch(line + kAhead);
      FOVEAL_UNROLL for (Index lane = 0; lane < kLine; lane += kLanes) {
        F32 x = load(line + lane);
        keep(x);
      }
    }
  }
}

// Each thread reads several interleaved streams, since one alone may not saturate its bandwidth.
inline void read_only(ThreadPool& pool, std::span<const float> memory, Index streams,
                      bool prefetches) {
  const Index length = std::ssize(memory) / (pool.size() * streams) / kPanel * kPanel;
  pool.for_each(pool.size(), [&](Index thread, Scratch&) {
    (prefetches ? read_streams<true>
                : read_streams<false>)(memory.data() + thread * streams * length, length, streams);
  });
}
