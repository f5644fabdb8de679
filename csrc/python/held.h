// The arguments that outlive one op, each with the arrays that it is made of.
#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "kernels.h"
#include "python/quantized.h"
#include "runtime/shared_memory_group.h"

namespace foveal {

// An Int16Matrix that keeps its arrays alive.
struct Int16 {
  Int16Matrix matrix;
  std::tuple<std::variant<Quantized, Packed>, Array1<float>> held;

  Index inputs() const { return matrix.codes ? matrix.codes->inputs : matrix.depth; }
};

// One projection of every expert of a layer, which keeps their arrays alive.
struct ExpertList {
  using Entry =
      std::tuple<std::variant<Quantized, Int16, Packed>, std::optional<Array1<const float>>>;

  ExpertList(std::vector<Entry> entries, Index depth, Index panels)
      : depth(depth), panels(panels), held(std::move(entries)) {
    for (const auto& [weight, bias] : held) {
      const auto add = [&, &bias = bias](const auto& matrix, Index inputs) {
        require(inputs == depth && matrix.panels == panels &&
                    (!bias || extent(*bias) == panels * kPanel),
                "the experts differ in shape");
        experts.push_back({matrix, bias ? bias->data() : nullptr});
      };
      if (const Quantized* quantized = std::get_if<Quantized>(&weight)) {
        add(quantized->matrix, quantized->matrix.inputs);
      } else if (const Int16* rounded = std::get_if<Int16>(&weight)) {
        add(rounded->matrix, rounded->inputs());
      } else {
        add(matrix_of(std::get<Packed>(weight), depth), depth);
      }
    }
  }

  Index depth, panels;
  std::vector<Expert> experts;
  std::vector<Entry> held;
};

// One layer's updates, by the id of their adapter, which keeps their arrays alive.
struct Adapters {
  using Entry = std::tuple<Packed, Packed, Index, Index, Index>;  // A, B, rank, first, end.

  Adapters(Index inputs, Index outputs) : inputs(inputs), outputs(outputs) {}

  // No entries remove the adapter.
  void set(std::int32_t id, std::vector<Entry> entries) {
    std::vector<Update> own;
    for (const auto& [a, b, rank, first, end] : entries) {
      require(first >= (own.empty() ? 0 : own.back().outputs.end) && first < end &&
                  end <= outputs && rank > 0 && extent(a) == ceil_div(rank, kPanel) &&
                  extent(b) == ceil_div(end - first, kPanel),
              "the update does not match the layer");
      own.push_back({matrix_of(a, inputs), matrix_of(b, rank), {first, end}});
    }
    updates.erase(id), held.erase(id);
    if (!own.empty()) updates[id] = std::move(own), held[id] = std::move(entries);
  }

  Index inputs, outputs;
  std::map<std::int32_t, std::vector<Update>> updates;
  std::map<std::int32_t, std::vector<Entry>> held;
};

// An Int8Matrix that keeps its arrays alive.
struct Int8 {
  Int8Matrix matrix;
  std::tuple<Array1<std::uint8_t>, Array1<float>, Array1<float>> held;
};

// A matrix with its Screen, which keeps their arrays alive.
struct Screened {
  Screened(Packed panels, Index depth, Array1<std::uint8_t> codes, Array1<float> scales,
           Array1<float> bounds)
      : matrix(matrix_of(panels, depth)),
        screen{{.codes = codes.data(),
                .scales = {{{reinterpret_cast<std::byte*>(scales.data()), Number::kF32, depth, 1}}},
                .panels = matrix.panels,
                .depth = depth,
                .inputs = depth,
                .is_bf16 = true},
               scales.data(),
               bounds.data()},
        held(panels, codes, scales, bounds) {
    require(matrix.is_bf16 && depth % kGrain == 0 &&
                extent(codes) == matrix.panels * screen.copy.panel_bytes() &&
                extent(scales) == matrix.panels * kPanel && extent(bounds) == extent(scales),
            "the screen does not match the weights");
  }

  // At any other depth, the copy's weights would be rounded to bf16, which the bounds leave out.
  static constexpr Index kGrain = 32;

  Matrix matrix;
  Screen screen;
  std::tuple<Packed, Array1<std::uint8_t>, Array1<float>, Array1<float>> held;
};

// A SharedMemoryGroup that keeps its memory alive.
struct MappedGroup : SharedMemoryGroup {
  MappedGroup(Array1<std::uint8_t> memory, Index rank, Index ranks)
      : SharedMemoryGroup(memory.data(), rank, ranks), held(memory) {
    require(rank >= 0 && rank < ranks && extent(memory) == bytes(ranks) &&
                reinterpret_cast<std::uintptr_t>(memory.data()) % 4096 == 0,
            "the memory does not match the ranks");
  }

  Array1<std::uint8_t> held;
};

}  // namespace foveal
