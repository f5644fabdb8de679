// AVX2 with FMA: Intel from Haswell on, and every AMD Zen.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma")
namespace foveal::avx2 {

using F32 = float __attribute__((vector_size(32)));
constexpr Index kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 12;

FOVEAL_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#include "kernels/all.h"

}  // namespace foveal::avx2
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx2 = avx2::kKernels;
}
