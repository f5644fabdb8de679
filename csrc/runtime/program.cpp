#include "runtime/program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace foveal {
namespace {

// An op pauses at multiples of this many rows. Fewer would read its weights for too little work.
constexpr Index kPauseRows = 96;
// This is used instead for an op so costly that kPauseRows rows would overrun a whole budget.
constexpr Index kFewestRows = 24;

}  // namespace

void Op::run_rows(Index rows) const {
  if (rows < 0 || rows > capacity) throw std::invalid_argument("more rows than the buffers hold");
  if (rows > 0) run({0, rows});
}

void Program::append(Op op, std::optional<std::size_t> extent) {
  steps_.push_back({std::move(op), extent});
}

void Program::replay(const std::vector<Index>& extents) const {
  for (const auto& [op, extent] : steps_) op.run_rows(extent ? extents.at(*extent) : op.capacity);
}

std::vector<double> Program::costs() const {
  std::vector<double> costs;
  for (const Step& step : steps_) costs.push_back(step.op.flops_per_row);
  return costs;
}

void Program::set_costs(const std::vector<double>& costs) {
  for (std::size_t i = 0; i < steps_.size(); ++i) steps_[i].op.flops_per_row = costs.at(i);
}

double Program::advance(double flops) {
  double spent = 0;
  while (!finished() && (spent == 0 || spent < flops)) {
    const Op& op = steps_[next_step_].op;
    Index rows = op.capacity - next_row_;
    if (op.flops_per_row > 0 && rows * op.flops_per_row > flops - spent) {
      const auto affordable = static_cast<Index>(std::max(0.0, flops - spent) / op.flops_per_row);
      const Index grain = kPauseRows * op.flops_per_row > flops ? kFewestRows : kPauseRows;
      rows = std::min(rows, round_up(affordable + 1, grain));
    }
    if (rows > 0) op.run({next_row_, next_row_ + rows});
    spent += rows * op.flops_per_row;
    next_row_ += rows;
    if (next_row_ == op.capacity) {
      steps_[next_step_++].op = {};
      next_row_ = 0;
    }
  }
  return spent;
}

}  // namespace foveal
