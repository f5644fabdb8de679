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

using Bytes = std::uint8_t __attribute__((vector_size(16)));

FOVEAL_INLINE F32 shuffle_bytes(F32 table, F32 indices) {
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (F32)picked;
}

FOVEAL_INLINE void interleave_bytes(F32 lows, F32 highs, F32& first, F32& second) {
  const Bytes a = (Bytes)lows, b = (Bytes)highs;
  first =
      (F32)__builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  second = (F32)__builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30,
                                        15, 31);
}

#define FOVEAL_BYTE_DOT

// A product of a signed and an unsigned byte fits 16 bits.
FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  using Signed = std::int16_t __attribute__((vector_size(16)));
  using Unsigned = std::uint16_t __attribute__((vector_size(16)));
  using Words = std::int32_t __attribute__((vector_size(16)));
  const Signed even = ((Signed)((Unsigned)a << 8) >> 8) * (Signed)((Unsigned)b & 255);
  const Signed odd = ((Signed)a >> 8) * (Signed)((Unsigned)b >> 8);
  const auto add_halves = [](Signed x) { return ((Words)x << 16 >> 16) + ((Words)x >> 16); };
  return (F32)((Words)sum + add_halves(even) + add_halves(odd));
}

#include "kernels/all.h"

}  // namespace foveal::portable

namespace foveal {
extern const Kernels kPortable = portable::kKernels;
}
