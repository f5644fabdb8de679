// Winograd's rule on AVX2, where it gains nothing, so that it is tested on machines without
// AVX-512. Only test builds have this target.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c")
namespace foveal::zen_emulated {

#include "targets/avx2_vector.h"

#include "targets/byte_pairs.h"

#define FOVEAL_WINOGRAD

#include "kernels/int16_linear.h"

}  // namespace foveal::zen_emulated
FOVEAL_END_TARGET

namespace foveal {
extern const Int16Kernels kZenEmulated = zen_emulated::kInt16Kernels;
}
