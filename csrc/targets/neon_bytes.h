// The 8-bit product of the NEON targets that have SDOT.
#pragma once

#define FOVEAL_BYTE_DOT

// SDOT takes both sides signed, so the weights lose their offset first.
constexpr int kByteOffset = 0;

FOVEAL_INLINE F32 accumulate_integers(F32 sum, F32 a, F32 b) {
  asm("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(a[0]), "w"((uint8x16_t)b ^ 0x80));
  return sum;
}
