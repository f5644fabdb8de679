// An instruction set with its threads. Checks an op's arrays and binds them into an Op.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "arrays.h"
#include "kernels.h"
#include "program.h"

namespace foveal {

// An Op keeps its arrays and threads alive. Indices are read, and checked, each time it runs.
class Device {
 public:
  using In = Array2<const float>;
  using Out = Array2<float>;
  using Vector = Array1<const float>;
  using Indices = Array1<const std::int32_t>;

  Device(const std::string& isa, int threads);

  const Kernels& kernels() const { return *kernels_; }
  ThreadPool& pool() const { return *pool_; }

  Op embed(Packed table, Indices ids, Out out) const;
  Op linear(In x, Packed weight, std::optional<Vector> bias, Activation activation, bool gated,
            std::optional<In> residual, Out out) const;
  Op norm(In x, Vector weight, std::optional<Vector> bias, float epsilon, Out out) const;
  Op rotary_angles(Indices positions, Vector frequencies, Out out) const;
  Op rotary(In x, In angles, Out out) const;
  Op gather_rows(In x, Array2<const std::int32_t> rows, Out out) const;
  Op scatter_rows(In values, Indices rows, Out out) const;
  // The op that stores keys and values, then the op that attends to them.
  std::pair<Op, Op> attention(In q, In k, In v, Packed cache, Array2<const std::int32_t> sequences,
                              Indices block_ids, Index head_dim, float scale, bool causal,
                              Out out) const;

 private:
  const Kernels* kernels_ = nullptr;
  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace foveal
