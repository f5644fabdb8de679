// Linear layers by Winograd's rule, for AMD from Zen 4 on. Two of its four vector pipes can only
// add, so int16 runs faster this way than bf16 can. Every other kernel is avx512_bf16's.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace foveal::avx512_zen {

#include "targets/avx512_vector.h"
#include "targets/vnni.h"

// The rule holds two lines of each panel at once, which leaves fewer registers for sums.
constexpr int kTileRows = 8, kTileVectors = 16;

#define FOVEAL_NO_NEAR_PREFETCH
#define FOVEAL_INT16_DOT
#define FOVEAL_WINOGRAD

#include "kernels/int16_linear.h"

}  // namespace foveal::avx512_zen
FOVEAL_END_TARGET

namespace foveal {
extern const Int16Kernels kAvx512Zen = avx512_zen::kInt16Kernels;
}
