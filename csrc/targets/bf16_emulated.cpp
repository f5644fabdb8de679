// Emulates the special instructions of avx512_bf16 and of amx on AVX2, so that their layouts and
// rounding are tested on machines that lack them. Only test builds have these targets.
#include "targets/target.h"

FOVEAL_BEGIN_TARGET("avx2,fma,f16c")
namespace foveal::bf16_emulated {

#include "targets/avx2_vector.h"

#include "kernels/vector.h"

#define FOVEAL_BF16_DOT

// The instruction adds the odd product first, and rounds after each.
FOVEAL_INLINE F32 accumulate_pairs(F32 sum, F32 a, F32 b) {
  return accumulate(accumulate(sum, odd_bf16(a), odd_bf16(b)), even_bf16(a), even_bf16(b));
}

FOVEAL_INLINE __m128i narrow_to_bf16(F32 x) {
  using Narrow = std::uint16_t __attribute__((vector_size(16)));
  return (__m128i) __builtin_convertvector(bf16_bits(x), Narrow);
}

#define FOVEAL_BYTE_DOT

FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  const __m256i x = (__m256i)a, w = (__m256i)b;
  const __m256i even = _mm256_madd_epi16(_mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8),
                                         _mm256_and_si256(w, _mm256_set1_epi16(0xff)));
  const __m256i odd = _mm256_madd_epi16(_mm256_srai_epi16(x, 8), _mm256_srli_epi16(w, 8));
  return (F32)((U32)sum + (U32)even + (U32)odd);
}

#include "kernels/all.h"

#include "targets/amx_emulated.h"

#include "kernels/tile_linear.h"

}  // namespace foveal::bf16_emulated
FOVEAL_END_TARGET

namespace foveal {
extern const Kernels kBf16Emulated = bf16_emulated::kKernels;
extern const Kernels kAmxEmulated = bf16_emulated::with_tiles(bf16_emulated::kKernels);
}  // namespace foveal
