// NEON with BF16 and 8-bit dot products: from Apple's M2 and Neoverse V1 on.
#include "targets/target.h"

#if defined(__clang__)
FOVEAL_BEGIN_TARGET("dotprod,bf16")
#else
FOVEAL_BEGIN_TARGET("arch=armv8.2-a+dotprod+bf16")
#endif
namespace foveal::neon_bf16 {

#include "targets/neon_vector.h"

#include "targets/neon_bytes.h"

#define FOVEAL_BF16_DOT
#define FOVEAL_ROUNDS_TO_ODD

// Adds the two products to each other and then to `sum`. Both sums round to odd.
FOVEAL_INLINE F32 accumulate_pairs(F32 sum, F32 a, F32 b) {
  asm("bfdot %0.4s, %2.8h, %1.2h[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
  return sum;
}

FOVEAL_INLINE uint16x4_t narrow_to_bf16(F32 x) {
  uint16x4_t narrow;
  asm("bfcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
  return narrow;
}

#include "kernels/all.h"

}  // namespace foveal::neon_bf16
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kNeonBf16 = neon_bf16::kKernels;
}
