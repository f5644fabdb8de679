// The vector that the AVX-512 targets share.
#pragma once

using F32 = float __attribute__((vector_size(64)));
constexpr Index kLanes = 16;
constexpr int kTileRows = 6, kTileVectors = 24;

FOVEAL_INLINE F32 fmadd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
