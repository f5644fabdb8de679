// NEON, which every 64-bit Arm processor has.
#include "targets/target.h"

namespace foveal::neon {

#include "targets/neon_vector.h"

#include "kernels/all.h"

}  // namespace foveal::neon

namespace foveal {
extern const Kernels kNeon = neon::kKernels;
}
