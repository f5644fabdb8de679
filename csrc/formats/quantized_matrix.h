// Quantized weight matrices in panel order: weight = its code's value * a scale - a minimum.
#pragma once

#include <array>
#include <numeric>
#include <span>

#include "formats/matrix.h"
#include "runtime/thread_pool.h"
#include "types.h"

namespace foveal {

// A quad is four steps along the sum. A line has a byte for each step of a quad and each output of
// a panel, as [16 outputs][4 steps], which is the order that a byte dot product reads. A run of
// eight quads takes as many lines as a code has bits, since narrow codes share their bytes.
inline constexpr Index kQuadSteps = 4;
inline constexpr Index kRunQuads = 8;
inline constexpr Index kRunSteps = kRunQuads * kQuadSteps;
inline constexpr Index kTableSize = 16;

// The low bits of a run's codes come first, and then the high ones. Either width divides a byte.
constexpr int low_bits(int bits) { return std::bit_floor(static_cast<unsigned>(bits)); }

// The types in which checkpoints store scales. The last two hold two neighbours of a row in a byte,
// and in kOdd4, n stands for 2n + 1.
enum class Number { kF32, kBf16, kF16, kE4m3, kE8m0, kI8, kU8, kU4, kOdd4 };

// One factor of the scales or of the minima: a number for each `span` steps of each output.
struct Factors {
  std::byte* data = nullptr;  // [panel][count][16], or null for a factor of 1.
  Number type = Number::kF32;
  Index span = 1;
  Index count = 0;

  Index item_bytes() const { return type == Number::kF32 ? 4 : type <= Number::kF16 ? 2 : 1; }
  Index panel_bytes() const {
    return (type >= Number::kU4 ? ceil_div(count, 2) : count) * kPanel * item_bytes();
  }
  std::byte* at(Index panel, Index index) const {
    return data + panel * panel_bytes() + (index >> (type >= Number::kU4)) * kPanel * item_bytes();
  }
};

// A fine factor, times a coarse one whose span is a multiple of the first's or the whole depth.
using FactorPair = std::array<Factors, 2>;

inline constexpr Index kGridSteps = 256;

// A codebook, whose entries give the levels of 4 or 8 steps. A level and a sign make a 4-bit code.
//
// A block of kGridSteps has a word for each output in each line. The words hold the indices' low
// bytes, then their high bits, then a sign bit for each step. With four high bits, the highest is
// the sign of its whole entry, and no other signs follow.
struct Grid {
  // Step 4q + j has its level at bit 4q + 8 (j % 2) + (16 / steps) (j / 2).
  const std::uint16_t* entries = nullptr;
  int steps = 8, high_bits = 0;

  constexpr bool has_signs() const { return high_bits < 4; }
  constexpr int size() const { return 256 << (high_bits - !has_signs()); }
  constexpr int indices() const { return kGridSteps / steps; }
  constexpr int index_lines() const { return indices() * (8 + high_bits) / 32; }
  constexpr int lines() const { return index_lines() + has_signs() * kGridSteps / 32; }
};

struct QuantizedMatrix {
  std::uint8_t* codes = nullptr;  // [panel][run][line]
  int bits = 8;
  int zero = 128;                // An integer's value is its code less this.
  const float* table = nullptr;  // The values of 4-bit codes that are not integers.
  // For rounded inputs, each of those values is (its byte here - zero) * table_step. For exact
  // ones, the table itself is in units of table_step.
  std::array<std::uint8_t, kTableSize> byte_table{};
  float table_step = 1;
  Grid grid{};  // If it has entries, byte_table turns its codes into integers of `bits`.
  bool is_fp8 = false;
  FactorPair scales{}, minima{};
  // [panel][16], or null. Where blocks straddle rows, this is how many steps of each span use that
  // span's scale. The remaining steps use the next one.
  const std::int32_t* splits = nullptr;
  const std::int32_t* order = nullptr;  // Each step's input, or -1 for a zero. Null is in order.
  Index panels = 0;
  Index depth = 0;
  Index inputs = 0;
  Index input_block = 0;  // Inputs are rounded to bytes, with a scale for this many. 0 keeps them.
  bool is_bf16 = false;   // Whether values may be rounded to bf16.

  bool has_minima() const { return minima[0].data; }
  // For exact inputs, a line of 4-bit codes is [4 quartets][2 pairs of steps][4 outputs][2 steps].
  // A byte shuffle and an interleave turn that into pairs of bf16, one output to a lane.
  bool pairs_nibbles() const { return bits == 4 && !input_block; }
  // Of one panel. The steps are whole runs, or whole blocks of a grid.
  Index bytes_of(Index steps) const {
    return (grid.entries ? steps / kGridSteps * grid.lines() : steps / kRunSteps * bits) *
           kLineBytes;
  }
  Index panel_bytes() const { return bytes_of(round_up(depth, kRunSteps)); }
  const std::uint8_t* at(Index panel, Index k) const {
    return codes + panel * panel_bytes() + bytes_of(k);
  }
  // Whether a product with exact inputs can read its codes where they lie.
  bool is_direct() const { return !grid.entries && (bits == 8 || pairs_nibbles()); }
  // The most steps, a power of two up to `limit`, within which no scale or minimum changes.
  Index group(Index limit) const {
    for (const Factors& f : {scales[0], minima[0]}) {
      if (f.data && f.span < depth) limit = std::min(limit, f.span & -f.span);
    }
    return splits ? 1 : limit;
  }
  // The same, such that the depth is whole groups.
  Index whole_group(Index limit) const { return std::gcd(group(limit), depth); }
};

// Where a checkpoint's row has `width` bits of each code. Code j of quad i has them at bit
// starts[i] + j * stride of the row. A second field has the higher bits.
struct BitField {
  const std::int32_t* starts;
  int stride, width;
};

// Packs rows of codes into the matrix's panels, each code XOR `flip`.
void pack_codes(ThreadPool& pool, const QuantizedMatrix& matrix, Rows<const std::uint8_t> rows,
                std::span<const BitField> fields, std::uint8_t flip, PanelPosition position);

// The rows' numbers lie `stride` bytes apart. Nibbles come one to a byte.
void pack_factors(ThreadPool& pool, const Factors& factors, Rows<const std::byte> rows,
                  Index stride, PanelPosition position);

}  // namespace foveal
