// NEON with 8-bit dot products: from Apple's M1, Neoverse N1 and Cortex-A75 on.
#include "targets/target.h"

#if defined(__clang__)
FOVEAL_BEGIN_TARGET("dotprod")
#else
FOVEAL_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace foveal::neon_dot {

#include "targets/neon_vector.h"

#include "targets/neon_bytes.h"

#include "kernels/all.h"

}  // namespace foveal::neon_dot
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kNeonDot = neon_dot::kKernels;
}
