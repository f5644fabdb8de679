// The 8-bit product of the NEON targets that have SDOT.
#pragma once

#define FOVEAL_BYTE_DOT
#define FOVEAL_SIGNED_BYTE_DOT

FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  asm("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
  return sum;
}
