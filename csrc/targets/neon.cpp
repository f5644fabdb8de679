// NEON, which every 64-bit Arm processor has.
#include "targets/target.h"

namespace foveal::neon {

#include "targets/neon_vector.h"

#define FOVEAL_BYTE_DOT
#define FOVEAL_SIGNED_BYTE_DOT

// No input is -128, so the sum of two products fits 16 bits.
FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  const int8x16_t x = (int8x16_t)a, w = (int8x16_t)b;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w)), vmull_high_s8(x, w));
  return (F32)vpadalq_s16((int32x4_t)sum, pairs);
}

#include "kernels/all.h"

}  // namespace foveal::neon

namespace foveal {
extern const Kernels kNeon = neon::kKernels;
}
