// AVX2 with FMA: Intel from Haswell on, and every AMD Zen.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma")
namespace foveal::avx2 {

#include "targets/avx2_vector.h"

// The instruction that multiplies bytes saturates, so they are multiplied as 16-bit integers.
#define FOVEAL_BYTE_DOT
#define FOVEAL_WIDENS_BYTES

constexpr int kByteOffset = 128;

// Widens the first or the second two of the four bytes in each lane to 16 bits.
FOVEAL_INLINE F32 widen_bytes(F32 quads, int half) {
  using Picks = std::uint32_t __attribute__((vector_size(32)));
  constexpr Picks kFirst = Picks{0, 1, 2, 3, 0, 1, 2, 3} * 0x00040004 + 0x80018000;
  static constexpr Picks kPicks[] = {kFirst, kFirst + 0x00020002};
  asm volatile("vpshufb %1, %0, %0" : "+x"(quads) : "m"(kPicks[half]));
  return quads;
}

// Each lane holds two 16-bit integers. Adds their products to an integer.
FOVEAL_INLINE F32 accumulate_integers(F32 sum, F32 a, F32 b) {
  F32 products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

#include "kernels/all.h"

}  // namespace foveal::avx2
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kAvx2 = avx2::kKernels;
}
