// AVX-512 without BF16: Xeons from Skylake to Ice Lake, the later ones with avx512_vnni.cpp.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace foveal::avx512 {

#include "targets/avx512_vector.h"

// Widening a weight competes with the FMAs, so a tall tile spreads that cost over more rows.
constexpr int kTileRows = 8, kTileVectors = 24;

#define FOVEAL_BROADCAST_FMA

FOVEAL_INLINE F32 accumulate_from(F32 sum, const float& a, F32 b) {
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(a));
  return sum;
}

#include "targets/byte_pairs.h"

#include "kernels/all.h"

}  // namespace foveal::avx512
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx512 = avx512::kKernels;
}
