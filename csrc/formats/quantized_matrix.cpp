#include "formats/quantized_matrix.h"

#include <algorithm>
#include <cstring>

namespace foveal {
namespace {

static_assert(std::endian::native == std::endian::little);

using Line = std::array<std::uint32_t, kPanel>;  // A word for each output.
using PanelRows = std::array<const std::uint8_t*, kPanel>;
constexpr std::uint32_t kEachByte = 0x01010101;

using Run = std::array<Line, kRunQuads>;

// Adds a field's bits of some quads to `codes`, above the `filled` bits that each byte has.
void read_quads(const PanelRows& rows, Index row_bytes, const BitField& field, Range quads,
                int filled, Run& codes) {
  // All words are gathered first, since a vector cannot be loaded soon after its lanes are stored.
  Run words;
  for (Index q = 0; q < quads.size(); ++q) {
    const Index byte = field.starts[quads.begin + q] / 8;
    if (byte + 4 <= row_bytes) {
      for (Index i = 0; i < kPanel; ++i) std::memcpy(&words[q][i], rows[i] + byte, 4);
    } else {
      words[q] = {};
      for (Index i = 0; i < kPanel; ++i)
        std::memcpy(&words[q][i], rows[i] + byte, row_bytes - byte);
    }
  }
  const std::uint32_t mask = (1u << field.width) - 1;
  const int stride = field.stride;
  for (Index q = 0; q < quads.size(); ++q) {
    const int shift = field.starts[quads.begin + q] % 8;
    for (int j = 0; j < (stride == 8 ? 1 : kQuadSteps); ++j) {
      const std::uint32_t kept = stride == 8 ? mask * kEachByte : mask;
      for (Index i = 0; i < kPanel; ++i) {
        codes[q][i] |= (words[q][i] >> (shift + j * stride) & kept) << (8 * j + filled);
      }
    }
  }
}

void write_line(const Line& line, bool pairs_nibbles, Range lanes, std::uint8_t* to) {
  if (!pairs_nibbles && lanes.size() == kPanel) return void(std::memcpy(to, &line, sizeof line));
  for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
    const std::uint16_t first = line[lane], second = line[lane] >> 16;
    std::uint8_t* place = to + (pairs_nibbles ? lane / 4 * 16 + lane % 4 * 2 : lane * 4);
    std::memcpy(place, &first, 2);
    std::memcpy(place + (pairs_nibbles ? 8 : 2), &second, 2);
  }
}

void pack_panel(const QuantizedMatrix& matrix, const PanelRows& rows, Index row_bytes,
                std::span<const BitField> fields, std::uint8_t flip, Range lanes,
                std::uint8_t* to) {
  const Index quads = ceil_div(matrix.depth, kQuadSteps);
  const int low = low_bits(matrix.bits), high = matrix.bits - low;
  for (Index first = 0; first < quads; first += kRunQuads) {
    const Range own{first, std::min(first + kRunQuads, quads)};
    Run codes{}, lines{};
    for (int filled = 0; const BitField& field : fields) {
      read_quads(rows, row_bytes, field, own, filled, codes);
      filled += field.width;
    }
    for (int q = 0; q < own.size(); ++q) {
      // The lines before a part's are as many as the bits below it.
      const auto place = [&](int below, int width) {
        const std::uint32_t mask = ((1u << width) - 1) * kEachByte;
        Line& line = lines[below + q * width / 8];
        for (Index i = 0; i < kPanel; ++i) {
          line[i] |= ((codes[q][i] ^ flip * kEachByte) >> below & mask) << q * width % 8;
        }
      };
      place(0, low);
      if (high) place(low, high);
    }
    for (int i = 0; i < matrix.bits; ++i, to += kLineBytes) {
      write_line(lines[i], matrix.pairs_nibbles(), lanes, to);
    }
  }
}

template <class T>
void pack_numbers(const std::byte* from, Index stride, Index count, std::byte* to) {
  for (Index i = 0; i < count; ++i) {
    std::memcpy(to + i * kPanel * sizeof(T), from + i * stride, sizeof(T));
  }
}

void pack_nibbles(const std::byte* from, Index stride, Index count, std::byte* to) {
  for (Index i = 0; i < count; i += 2) {
    to[i / 2 * kPanel] =
        from[i * stride] | (i + 1 < count ? from[(i + 1) * stride] << 4 : std::byte{});
  }
}

}  // namespace

void pack_codes(ThreadPool& pool, const QuantizedMatrix& matrix, Rows<const std::uint8_t> rows,
                std::span<const BitField> fields, std::uint8_t flip, PanelPosition position) {
  position.for_each_panel(pool, [&](Index first_row, Index panel, Range lanes) {
    PanelRows own;  // A lane that is not written reads the nearest row.
    for (Index i = 0; i < kPanel; ++i) {
      own[i] = rows[first_row + std::clamp(i, lanes.begin, lanes.end - 1) - lanes.begin];
    }
    pack_panel(matrix, own, rows.width, fields, flip, lanes,
               matrix.codes + panel * matrix.panel_bytes());
  });
}

void pack_factors(ThreadPool& pool, const Factors& factors, Rows<const std::byte> rows,
                  Index stride, PanelPosition position) {
  const Index bytes = factors.item_bytes();
  const auto pack = factors.type >= Number::kU4 ? pack_nibbles
                    : bytes == 1                ? pack_numbers<std::uint8_t>
                    : bytes == 2                ? pack_numbers<std::uint16_t>
                                                : pack_numbers<std::uint32_t>;
  position.for_each(pool, [&](Index row, Index panel, Index lane) {
    pack(rows[row], stride, factors.count, factors.at(panel, 0) + lane * bytes);
  });
}

}  // namespace foveal
