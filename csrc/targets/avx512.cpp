// AVX-512 without BF16: Xeons from Skylake to Ice Lake.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
namespace foveal::avx512 {

#include "targets/avx512_vector.h"

#include "kernels/all.h"

}  // namespace foveal::avx512
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx512 = avx512::kKernels;
}
