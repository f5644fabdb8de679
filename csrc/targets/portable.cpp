// The fallback target, which uses whatever 128-bit vectors the compiler's baseline has.
#include "targets/target.h"

namespace foveal::portable {

using F32 = float __attribute__((vector_size(16)));
constexpr Index kLanes = 4;
constexpr int kTileRows = 2, kTileVectors = 8, kMaxTilePanels = 4;

FOVEAL_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FOVEAL_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return a * b + c; }
FOVEAL_INLINE F32 accumulate(F32 sum, F32 a, F32 b) { return fmadd(a, b, sum); }

#include "kernels/all.h"

}  // namespace foveal::portable

namespace foveal {
extern const Kernels kPortable = portable::kKernels;
}
