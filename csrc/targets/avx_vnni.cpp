// The integer products for AVX2 with VNNI: Intel's desktops and laptops from Alder Lake on.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
namespace foveal::avx_vnni {

#include "targets/avx2_vector.h"

#define FOVEAL_BYTE_DOT

// Without the prefix, the assembler would pick the encoding of AVX-512.
FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  asm("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#define FOVEAL_INT16_DOT

FOVEAL_INLINE F32 accumulate_shorts(F32 sum, F32 a, F32 b) {
  asm("%{vex%} vpdpwssd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#include "kernels/attention.h"
#include "kernels/int16_linear.h"
#include "kernels/int8_linear.h"
#include "kernels/integer_linear.h"

}  // namespace foveal::avx_vnni
FOVEAL_END_TARGET

namespace foveal {
extern const IntegerKernels kAvxVnni{avx_vnni::multiply_integers, avx_vnni::kInt16Kernels,
                                     avx_vnni::int8_linear, avx_vnni::attend_int8};
}
