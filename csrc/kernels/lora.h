// What LoRA adapters add to a linear layer, where each row may have another adapter.
//
// The rows of one adapter form one product with each A, and then one with each B. A row's sums are
// its own, so it has the same bits beside any others.
#pragma once

#include "kernels/linear.h"

// Some rows of one adapter, with one of its updates.
struct UpdateGroup {
  const Update* update;
  const std::int32_t* rows;
  Index count;
  Index first_value;  // Of its products with A, which are `update->rank()` wide.
};

// Sorts `rows` by adapter, and clears the outputs that no update will write.
inline std::vector<UpdateGroup> group_by_adapter(const LowRank& op, std::span<std::int32_t> rows) {
  std::ranges::stable_sort(rows, {}, [&](Index row) { return op.ids[row]; });
  std::vector<UpdateGroup> groups;
  for (Index first = 0, end = 0, values = 0; first < std::ssize(rows); first = end) {
    const std::int32_t id = op.ids[rows[first]];
    while (end < std::min(first + kWideTask.rows, std::ssize(rows)) && op.ids[rows[end]] == id)
      ++end;
    Index covered = 0;
    if (const auto found = op.adapters->find(id); found != op.adapters->end()) {
      for (const Update& update : found->second) {
        groups.push_back({&update, &rows[first], end - first, values});
        values += (end - first) * update.rank();
        covered += update.outputs.size();
      }
    }
    for (Index i = first; i < end && covered < op.out.width; ++i) {
      std::fill_n(op.out[rows[i]], op.out.width, 0.0f);
    }
  }
  return groups;
}

inline void low_rank(ThreadPool& pool, const LowRank& op, Range all) {
  std::vector<std::int32_t> rows(all.size());
  std::iota(rows.begin(), rows.end(), all.begin);
  const std::vector<UpdateGroup> groups = group_by_adapter(op, rows);
  if (groups.empty()) return;
  const UpdateGroup& last = groups.back();
  std::vector<float> values(last.first_value + last.count * last.update->rank());
  const Index count = std::ssize(groups), parts = ceil_div(pool.size(), count);
  const auto by_a = [&](const UpdateGroup& group, Scratch& scratch) {
    const Matrix& a = group.update->a;
    const Index rank = group.update->rank();
    const Linear down{.x = {op.x, group.rows}, .out = {&values[group.first_value], rank, rank}};
    run_task(down, {0, group.count}, {0, a.panels}, scratch,
             [&](const Task& task) { multiply_plain(down, a, task); });
  };
  const auto by_b = [&](const UpdateGroup& group, Range own, Scratch& scratch) {
    const auto& [a, b, outputs] = *group.update;
    const Linear up{.x = {{&values[group.first_value], b.depth, b.depth}}};
    for (Index panel = own.begin; panel < own.end; panel += kWideTask.panels) {
      const Range panels{panel, std::min(panel + kWideTask.panels, own.end)};
      const Index stride = (panels.size() + 1) * kPanel, first = outputs.begin + panel * kPanel;
      scratch.reset();
      const Rows<float> sums{scratch.take<float>(group.count * stride), stride};
      multiply_plain(up, b, {{0, group.count}, panels, sums, scratch});
      const Index width = std::min(panels.size() * kPanel, outputs.end - first);
      for (Index i = 0; i < group.count; ++i)
        std::copy_n(sums[i], width, op.out[group.rows[i]] + first);
    }
  };
  // With fewer groups than threads, the threads share each product with B.
  pool.for_each(count, [&](Index group, Scratch& scratch) {
    by_a(groups[group], scratch);
    if (parts == 1) by_b(groups[group], {0, groups[group].update->b.panels}, scratch);
  });
  if (parts == 1) return;
  pool.for_each(count * parts, [&](Index task, Scratch& scratch) {
    const UpdateGroup& group = groups[task / parts];
    by_b(group, share({0, group.update->b.panels}, task % parts, parts, 1), scratch);
  });
}
