// AVX2 with FMA: Intel from Haswell on, and every AMD Zen.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c")
namespace foveal::avx2 {

#include "targets/avx2_vector.h"

#include "targets/byte_pairs.h"

#include "kernels/all.h"

}  // namespace foveal::avx2
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx2 = avx2::kKernels;
}
