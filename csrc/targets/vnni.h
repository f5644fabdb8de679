// The integer products of AVX-512 VNNI.
#pragma once

#define FOVEAL_BYTE_DOT

// Each lane holds four bytes, signed in `a` and not in `b`. Adds their products to an integer.
FOVEAL_INLINE F32 accumulate_bytes(F32 sum, F32 a, F32 b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FOVEAL_INLINE F32 accumulate_shorts(F32 sum, F32 a, F32 b) {
  asm("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
