// Collectives for the ranks of one host, through memory that they all map.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

#include "runtime/thread_pool.h"
#include "types.h"

namespace foveal {

// In each round, every rank writes some rows to its slot and then reads everyone's. A rank uses two
// slots in turn, so one barrier a round is enough: whoever has written has read the last round.
//
// All ranks must make the same calls. A rank that waits for a dead one waits until it is killed.
class SharedMemoryGroup {
 public:
  static constexpr Index kSlotValues = 1 << 20;
  static constexpr Index bytes(Index ranks) { return ranks * sizeof(Place); }

  // `memory` must be bytes(ranks) long, and start as zeros.
  SharedMemoryGroup(void* memory, Index rank, Index ranks)
      : places_(static_cast<Place*>(memory), ranks), rank_(rank) {}

  Index rank() const { return rank_; }
  Index size() const { return places_.size(); }

  // Adds in order of rank, so every rank gets the same bits, however many rows there are.
  void all_reduce(ThreadPool& pool, Rows<float> x, Range rows);
  // Puts the ranks' rows, of these widths, side by side.
  void all_gather(ThreadPool& pool, Rows<const float> x, std::span<const Index> widths,
                  Rows<float> out, Range rows);

 private:
  struct Place {
    alignas(4096) std::atomic<std::uint32_t> rounds;
    std::atomic<std::uint32_t> sleepers;  // How many ranks are asleep, waiting for this one.
    alignas(4096) float slots[2][kSlotValues];
  };

  // Shares x, and calls `read(row, offset)` once that row is at that offset of every rank's slot.
  template <class Read>
  void exchange(ThreadPool& pool, Rows<const float> x, Index widest, Range rows, const Read& read);
  void meet();
  float* slot(Index rank) const { return places_[rank].slots[round_ % 2]; }

  std::span<Place> places_;
  Index rank_;
  std::uint32_t round_ = 0;
};

}  // namespace foveal
