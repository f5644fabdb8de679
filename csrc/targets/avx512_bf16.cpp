// AVX-512 with BF16 and VNNI: AMD from Zen 4 on, and Xeons from Sapphire Rapids on. Those
// Xeons have AMX too, whose target differs only in its linear layers.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
namespace foveal::avx512_bf16 {

#include "targets/avx512_vector.h"

constexpr int kTileRows = 6, kTileVectors = 24;

#define FOVEAL_NO_NEAR_PREFETCH  // That prefetch costs Zen 4 a tenth of its decode bandwidth.

#define FOVEAL_BF16_DOT

// Each lane of `a` and `b` holds two bf16 values. Adds both of their products to `sum`.
FOVEAL_INLINE F32 accumulate_pairs(F32 sum, F32 a, F32 b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FOVEAL_INLINE __m256i narrow_to_bf16(F32 x) { return (__m256i)_mm512_cvtneps_pbh(x); }

#include "targets/vnni.h"

#include "kernels/all.h"

#include "targets/amx.h"

#include "kernels/tile_linear.h"

}  // namespace foveal::avx512_bf16
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx512Bf16 = avx512_bf16::kKernels;
extern const Kernels kAmx = avx512_bf16::with_tiles(avx512_bf16::kKernels);
}  // namespace foveal
