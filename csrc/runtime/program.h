// Ops with their arguments bound, and lists of them that run in one call.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "types.h"

namespace foveal {

struct Op {
  std::function<void(Range rows)> run;
  Index capacity = 0;  // How many rows its buffers hold.
  // An op with a cost may be run in pieces of rows. An op without one always runs whole.
  double flops_per_row = 0;

  void run_rows(Index rows) const;
};

class Program {
 public:
  // Adds an op. `replay` runs it on `extents[extent]` rows, or without an extent on all its rows.
  void append(Op op, std::optional<std::size_t> extent);

  void replay(const std::vector<Index>& extents) const;

  // Resumes where the last call paused, with every op at its full capacity, until about `flops` are
  // spent, and returns what it spent. It always makes progress. A finished op releases its arrays,
  // such as a large photo's patches.
  double advance(double flops);
  bool finished() const { return next_step_ == steps_.size(); }

  // Each op's FLOPs per row. Programs that agree in these pause at the same places.
  std::vector<double> costs() const;
  void set_costs(const std::vector<double>& costs);

 private:
  struct Step {
    Op op;
    std::optional<std::size_t> extent;
  };

  std::vector<Step> steps_;
  std::size_t next_step_ = 0;
  Index next_row_ = 0;
};

}  // namespace foveal
