// The integer products of x86 without VNNI, which take two neighbours at a time. The compiler picks
// the width of each instruction from that of F32.
#pragma once

// Each 16 bits get the sum of two products of signed bytes `a` and unsigned bytes `b`.
FOVEAL_INLINE F32 multiply_bytes(F32 a, F32 b) {
  F32 products;
  asm("vpmaddubsw %1, %2, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
}

FOVEAL_INLINE F32 accumulate_byte_pairs(F32 sum, F32 a, F32 b) {
  F32 products;
  asm("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

// Each lane gets the sum of two products of 16-bit integers.
FOVEAL_INLINE F32 multiply_shorts(F32 a, F32 b) {
  F32 products;
  asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "vm"(b));
  return products;
}

#define FOVEAL_INT16_DOT

FOVEAL_INLINE F32 accumulate_shorts(F32 sum, F32 a, F32 b) {
  F32 products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

using Words = std::uint32_t __attribute__((vector_size(sizeof(F32))));

FOVEAL_INLINE F32 add_halves(F32 shorts) {
  return multiply_shorts(shorts, (F32)(Words{} + 0x00010001));
}

// Widens the first or the second two of the four bytes in each lane to 16 bits.
FOVEAL_INLINE F32 widen_bytes(F32 quads, int half) {
  Words picks;
  FOVEAL_UNROLL for (int i = 0; i < kLanes; ++i) picks[i] =
      (i % 4 * 4 + half * 2) * 0x00010001 + 0x80018000;
  return shuffle_bytes(quads, (F32)picks);
}
