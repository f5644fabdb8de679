// Unpacks a quantized matrix's codes to unsigned bytes in registers, a quad of steps at a time.
#pragma once

#include "kernels/grid_codes.h"

// `run` points at kLanes outputs in the first line of a run.
template <int kBits>
struct IntegerCodes {
  static constexpr Index kRunBytes = kBits * kLineBytes;

  explicit IntegerCodes(const QuantizedMatrix&) {}

  FOVEAL_INLINE F32 operator()(const std::uint8_t* run, int quad) const {
    constexpr int kLow = low_bits(kBits);
    if constexpr (kBits == kLow) {
      return (F32)part<0, kLow>(run, quad);
    } else {
      return (F32)(part<0, kLow>(run, quad) | part<kLow, kBits - kLow>(run, quad));
    }
  }

 private:
  template <int kBelow, int kWidth>
  FOVEAL_INLINE static U32 part(const std::uint8_t* run, int quad) {
    const U32 line = (U32)load(run + (kBelow + quad * kWidth / 8) * kLineBytes);
    const int shift = quad * kWidth % 8 - kBelow;
    return (shift < 0 ? line << -shift : line >> shift) & ((1u << kWidth) - 1) * 0x01010101u
                                                              << kBelow;
  }
};

class TableCodes {
 public:
  static constexpr Index kRunBytes = IntegerCodes<4>::kRunBytes;

  explicit TableCodes(const QuantizedMatrix& w)
      : indices_(w), table_(repeated_table(w.byte_table)) {}

  FOVEAL_INLINE F32 operator()(const std::uint8_t* run, int quad) const {
    return shuffle_bytes(table_, indices_(run, quad));
  }

 private:
  IntegerCodes<4> indices_;
  F32 table_;
};

// Returns `pick<Codes>()` for the class that unpacks this matrix.
template <class Pick>
auto for_codes_of(const QuantizedMatrix& w, Pick pick) {
  if (w.table) return pick.template operator()<TableCodes>();
  if (w.bits == 2) return pick.template operator()<IntegerCodes<2>>();
  if (w.bits == 3) return pick.template operator()<IntegerCodes<3>>();
  if (w.bits == 4) return pick.template operator()<IntegerCodes<4>>();
  if (w.bits == 5) return pick.template operator()<IntegerCodes<5>>();
  if (w.bits == 6) return pick.template operator()<IntegerCodes<6>>();
  return pick.template operator()<IntegerCodes<8>>();
}

// How a product wants a quad of bytes: as `kLines` vectors, which `operand` makes. Here, unchanged.
struct AsBytes {
  static constexpr int kLines = 1;
  FOVEAL_INLINE static F32 operand(F32 codes, int) { return codes; }
};

// Unpacks whole runs of one panel, to `Form::kLines` lines for each quad.
template <class Codes, class Form>
void unpack_runs(const QuantizedMatrix& w, Index panel, Range steps, std::uint8_t* to) {
  const Codes codes(w);
  const std::uint8_t* run = w.at(panel, steps.begin);
  for (Index k = steps.begin; k < steps.end; k += kRunSteps, run += Codes::kRunBytes) {
    FOVEAL_UNROLL for (int quad = 0; quad < kRunQuads; ++quad, to += Form::kLines * kLineBytes) {
      FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const F32 bytes = codes(run + v * sizeof(F32), quad);
        FOVEAL_UNROLL for (int line = 0; line < Form::kLines; ++line) {
          store(to + line * kLineBytes + v * sizeof(F32), Form::operand(bytes, line));
        }
      }
    }
  }
}

template <class Form>
auto unpacker_of(const QuantizedMatrix& w) {
  if (w.grid.entries) return grid_unpacker_of<Form>(w.grid);
  return for_codes_of(w, []<class Codes>() { return &unpack_runs<Codes, Form>; });
}
