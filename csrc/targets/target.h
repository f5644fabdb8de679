// What a target file includes first. A target then defines, in a namespace of its own:
//   F32, kLanes                   its float vector
//   max(a, b), min(a, b)          `b` if either is NaN
//   fmadd(a, b, c)                a * b + c
//   accumulate(sum, a, b)         the same, in the register of `sum`, which an intrinsic may not be
//                                 (here and in every other accumulate, the lanes of `a` are equal)
//   shuffle_bytes, interleave_bytes   within each 16 bytes
//   kTileRows, kMaxTilePanels     the tallest register tile, and the widest
//   kTileVectors                  the sums that a tile may hold
//   FOVEAL_BROADCAST_FMA          if accumulate_from(sum, a, b) broadcasts `a` from memory
//   FOVEAL_BF16_DOT               if it has accumulate_pairs and narrow_to_bf16, for bf16 pairs
//   FOVEAL_ROUNDS_TO_ODD          if accumulate_pairs does, and not to nearest
//   FOVEAL_INT16_DOT              if accumulate_shorts, for int16 pairs, is its fastest in 16 bits,
//                                 which also needs scale_shorts
//   FOVEAL_WINOGRAD               if that is faster still by Winograd's rule (kernels/winograd.h)
//   FOVEAL_BYTE_DOT               if it has accumulate_bytes, for signed `a` and unsigned `b`, and
//                                 otherwise what byte_pairs.h defines
//   FOVEAL_SIGNED_BYTE_DOT        if that takes `b` as signed too
//   FOVEAL_WIDENING_LOADS         if it has its own load_integers and load_fp16
//   FOVEAL_NARROWING_STORES       if it has its own store_narrow
//   FOVEAL_SHORT_LOOKUP           if it has its own look_up_shorts
//   FOVEAL_NO_NEAR_PREFETCH       if the processor's own prefetching feeds a tile better
//   FOVEAL_FEW_REGISTERS          if it has its own odd_bf16_frugally and keep_in_registers
// and includes kernels/all.h, or just the integer kernels if only they differ from another
// target's.
//
// The instruction set is switched on by pragma, after the headers below. With a compiler flag, the
// linker could keep an AVX-512 copy of some standard library function for every target to call.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"
#include "runtime/isa.h"

#define FOVEAL_PRAGMA(text) _Pragma(#text)
#define FOVEAL_UNROLL FOVEAL_PRAGMA(GCC unroll 32)
#define FOVEAL_INLINE [[gnu::always_inline]] inline

#if defined(__clang__)
#define FOVEAL_BEGIN_TARGET(features) \
  FOVEAL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FOVEAL_END_TARGET FOVEAL_PRAGMA(clang attribute pop)
#else
#define FOVEAL_BEGIN_TARGET(features) \
  FOVEAL_PRAGMA(GCC push_options) FOVEAL_PRAGMA(GCC target(features))
#define FOVEAL_END_TARGET FOVEAL_PRAGMA(GCC pop_options)
#endif
