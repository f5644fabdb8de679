// Per-op profiling: calls, time, FLOPs and thread-pool tasks.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <tuple>

#include "runtime/program.h"
#include "runtime/thread_pool.h"

namespace foveal {

struct OpProfile {
  // Calls, seconds, FLOPs and tasks, in three buckets: runs on 1 row, on 2 to 16, and on more.
  std::array<std::tuple<Index, double, double, Index>, 3> counts{};
};

inline Op timed(Op op, const ThreadPool& pool, std::shared_ptr<OpProfile> profile) {
  op.run = [inner = op, &pool, profile](Range rows) {
    const Index before = pool.progress();
    const auto start = std::chrono::steady_clock::now();
    inner.run(rows);
    auto& [calls, seconds, flops, tasks] = profile->counts[(rows.size() > 1) + (rows.size() > 16)];
    ++calls;
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    flops += inner.flops_per_row * rows.size();
    tasks += pool.progress() - before;
  };
  return op;
}

}  // namespace foveal
