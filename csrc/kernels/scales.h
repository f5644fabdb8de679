// Decodes a quantized matrix's scales and minima to floats, a stretch of a panel at a time.
#pragma once

#include "kernels/vector.h"

#if !defined(FOVEAL_WIDENING_LOADS)
template <class T>
FOVEAL_INLINE I32 load_integers(const std::byte* from) {
  using Narrow [[gnu::vector_size(kLanes * sizeof(T))]] = T;
  Narrow narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, I32);
}

// This goes as from_e4m3 does. No scale is infinite.
FOVEAL_INLINE F32 load_fp16(const std::byte* from) {
  const U32 bits = (U32)load_integers<std::uint16_t>(from);
  const F32 normal = (F32)(((bits & 0x7fffu) << 13) + (112u << 23));
  return (F32)((U32)min(normal, normal + normal - 0x1p-14f) | (bits & 0x8000u) << 16);
}
#endif

// Converts the FP8 (E4M3) number in each lane's highest byte.
FOVEAL_INLINE F32 from_e4m3(U32 bits) {
  const F32 normal = (F32)((bits >> 4 & 0x07f00000u) + (120u << 23));
  // With an exponent of zero there is no leading one, and only then is the second smaller.
  return (F32)((U32)min(normal, normal + normal - 0x1p-6f) | (bits & 0x80000000u));
}

// Loads vector `v` of a panel's number `index`. `row` is where the panel's numbers start.
template <Number Type>
FOVEAL_INLINE F32 load_numbers(const std::byte* row, Index index, int v) {
  using enum Number;
  const Index at = (Type >= kU4 ? index / 2 : index) * kPanel + v * kLanes;
  const auto bytes = [&] { return (U32)load_integers<std::uint8_t>(row + at); };
  if constexpr (Type == kF32) return load(row + 4 * at);
  if constexpr (Type == kBf16) return (F32)((U32)load_integers<std::uint16_t>(row + 2 * at) << 16);
  if constexpr (Type == kF16) return load_fp16(row + 2 * at);
  if constexpr (Type == kE4m3) return from_e4m3(bytes() << 24);
  if constexpr (Type == kE8m0) return (F32)(bytes() << 23);  // 2^-127 becomes 0.
  if constexpr (Type == kI8) return to_floats((I32)load_integers<std::int8_t>(row + at));
  if constexpr (Type == kU8) return to_floats((I32)bytes());
  if constexpr (Type == kU4) return to_floats((I32)(bytes() >> int(index % 2 * 4) & 15u));
  if constexpr (Type == kOdd4) return load_numbers<kU4>(row, index, v) * 2 + 1;
}

FOVEAL_INLINE F32 load_coarse(Number type, const std::byte* row, Index index, int v) {
  if (type == Number::kF16) return load_numbers<Number::kF16>(row, index, v);
  if (type == Number::kBf16) return load_numbers<Number::kBf16>(row, index, v);
  return load_numbers<Number::kF32>(row, index, v);
}

// Reads one FactorPair at steps that lie `group` apart.
class FactorReader {
 public:
  FactorReader(const FactorPair& pair, Index depth, Index group)
      : pair_(pair),
        repeats_(ceil_div(pair[0].span, group)),
        coarse_span_(pair[1].data && pair[1].span < depth ? pair[1].span / pair[0].span
                                                          : pair[0].count),
        strides_{pair[0].panel_bytes(), pair[1].panel_bytes()},
        read_(kReaders[static_cast<int>(pair[0].type)]) {}

  // Writes 16 floats for each of the groups, and prefetches those of the panel `ahead` further on.
  void read(Index panel, Range groups, float* to, Index ahead) const {
    read_(*this, panel, groups, to, ahead);
  }

 private:
  template <Number Type>
  static void read_as(const FactorReader& own, Index panel, Range groups, float* to, Index ahead) {
    const auto& [fine, coarse] = own.pair_;
    const std::byte* fine_row = fine.data + panel * own.strides_[0];
    const std::byte* coarse_row = coarse.data ? coarse.data + panel * own.strides_[1] : nullptr;
    const Index repeats = own.repeats_, span = own.coarse_span_;
    const Index fine_bytes = Factors{.type = Type, .count = 2}.panel_bytes() / 2;
    float* const end = to + groups.size() * kPanel;
    Index index = groups.begin / repeats, copies = repeats - groups.begin % repeats;
    const std::byte* next = fine_row + ahead * own.strides_[0] + index * fine_bytes;
    for (Index at = 0; at * repeats < groups.size() * fine_bytes; at += kLineBytes) {
      __builtin_prefetch(next + at, 0, 2);
    }
    for (Index outer = index / span; to < end; ++outer) {
      F32 factors[kPanelVectors];
      FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        factors[v] = coarse_row ? load_coarse(coarse.type, coarse_row, outer, v) : splat(1);
      }
      if (coarse_row) __builtin_prefetch(coarse.at(panel + ahead, outer), 0, 2);
      const auto write = [&] {
        FOVEAL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          store(to + v * kLanes, load_numbers<Type>(fine_row, index, v) * factors[v]);
        }
        to += kPanel;
      };
      const Index last = std::min((outer + 1) * span, index + (end - to) / kPanel);
      for (; repeats == 1 && index < last; ++index) write();
      for (; index < last && to < end; ++index, copies = repeats) {
        while (to < end && copies-- > 0) write();
      }
    }
  }

  using Read = void (*)(const FactorReader&, Index, Range, float*, Index);
  static constexpr Read kReaders[] = {
      read_as<Number::kF32>,  read_as<Number::kBf16>, read_as<Number::kF16>,
      read_as<Number::kE4m3>, read_as<Number::kE8m0>, read_as<Number::kI8>,
      read_as<Number::kU8>,   read_as<Number::kU4>,   read_as<Number::kOdd4>};

  const FactorPair& pair_;
  Index repeats_, coarse_span_, strides_[2];
  Read read_;
};

constexpr Index kMinGroup = 16;
constexpr Index kStripDepth = 512;   // A decoded strip stays in a core's own cache.
constexpr Index kAheadBytes = 4096;  // How far ahead few rows prefetch their codes.

// The scales of a strip as [panel][group][16], and the minima kMinima floats later.
class StripScales {
 public:
  static constexpr Index kPanelStride = kStripDepth / kMinGroup * kPanel;
  static constexpr Index kMinima = kMaxTilePanels * kPanelStride;

  StripScales(const QuantizedMatrix& w, Index group, Scratch& scratch)
      : group(group),
        has_minima(w.has_minima()),
        data(scratch.take<float>(2 * kMinima)),
        scales_(w.scales, w.depth, group),
        minima_(w.minima, w.depth, group) {}

  // It prefetches those of the panels `ahead` further on, or by default of the next as many.
  void decode(Range panels, Range steps, Index ahead = 0) const {
    if (!ahead) ahead = panels.size();
    const int shift = std::countr_zero(static_cast<std::uint64_t>(group));
    const Range groups{steps.begin >> shift, (steps.end + group - 1) >> shift};
    for (Index p = 0; p < panels.size(); ++p) {
      float* to = data + p * kPanelStride;
      scales_.read(panels.begin + p, groups, to, ahead);
      if (has_minima) minima_.read(panels.begin + p, groups, to + kMinima, ahead);
    }
  }

  // Where a tile's vector `v` is, from the start of a group's scales.
  static constexpr Index offset(int v) {
    return v / kPanelVectors * kPanelStride + v % kPanelVectors * kLanes;
  }

  const Index group;
  const bool has_minima;
  float* const data;

 private:
  FactorReader scales_, minima_;
};

// Returns some steps of a row's inputs. They are gathered into `spare` if the matrix has an order.
inline const float* inputs_of(const QuantizedMatrix& w, const float* row, Range steps,
                              float* spare) {
  if (!w.order) return row + steps.begin;
  for (Index k = steps.begin; k < steps.end; ++k) {
    spare[k - steps.begin] = w.order[k] < 0 ? 0 : row[w.order[k]];
  }
  return spare;
}
