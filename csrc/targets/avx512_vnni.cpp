// The integer products for AVX-512 with VNNI but no BF16: Cascade Lake and Ice Lake.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace foveal::avx512_vnni {

#include "targets/avx512_vector.h"
#include "targets/vnni.h"

// These are as in avx512.cpp, whose kernels cut the tasks.
constexpr int kTileRows = 8, kTileVectors = 24;

#define FOVEAL_INT16_DOT

#include "kernels/attention.h"
#include "kernels/int16_linear.h"
#include "kernels/int8_linear.h"
#include "kernels/integer_linear.h"

}  // namespace foveal::avx512_vnni
FOVEAL_END_TARGET

namespace foveal {
extern const IntegerKernels kAvx512Vnni{avx512_vnni::multiply_integers, avx512_vnni::kInt16Kernels,
                                        avx512_vnni::int8_linear, avx512_vnni::attend_int8};
}
