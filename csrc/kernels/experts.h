// A mixture of experts: routing, and then two parallel regions, one for each projection.
//
// The rows that chose an expert form one matrix product, and an expert that no row chose is never
// read. A row adds its experts' outputs in order of their numbers, so its bits depend on no other.
#pragma once

#include "kernels/linear.h"
#include "kernels/quantized_linear.h"

// Picks the experts with the largest keys, best first. A tie goes to the lower number.
inline void choose(const Experts& op, const float* keys, std::int32_t* chosen) {
  for (Index expert = 0; expert < op.logits.width; ++expert) {
    Index place = std::min(expert, op.per_token);
    for (; place > 0 && keys[expert] > keys[chosen[place - 1]]; --place) {
      if (place < op.per_token) chosen[place] = chosen[place - 1];
    }
    if (place < op.per_token) chosen[place] = expert;
  }
}

inline void route_by_softmax(const Experts& op, const float* logits, std::int32_t* chosen,
                             float* weights) {
  choose(op, logits, chosen);
  const float peak = logits[chosen[0]];
  float total = 0;
  for (Index i = 0; i < (op.renormalizes ? op.per_token : op.logits.width); ++i) {
    total += std::exp(logits[op.renormalizes ? chosen[i] : i] - peak);
  }
  for (Index i = 0; i < op.per_token; ++i) {
    weights[i] = std::exp(logits[chosen[i]] - peak) / total * op.scales[chosen[i]];
  }
}

inline void route_by_sigmoid(const Experts& op, const float* logits, float* keys,
                             std::int32_t* chosen, float* weights) {
  const auto share = [&](Index expert) { return 1 / (1 + std::exp(-logits[expert])); };
  for (Index i = 0; i < op.logits.width; ++i) keys[i] = share(i) + op.sigmoid_bias[i];
  choose(op, keys, chosen);
  float total = 1e-6f;  // As in LFM2.
  for (Index i = 0; i < op.per_token; ++i) total += share(chosen[i]);
  for (Index i = 0; i < op.per_token; ++i) {
    weights[i] = share(chosen[i]) / (op.renormalizes ? total : 1) * op.scales[chosen[i]];
  }
}

// Every (row, expert) pair, sorted by expert.
struct Routes {
  struct Group {
    Index expert;
    Range pairs;  // No more than a task takes, so a popular expert has several groups.
  };

  std::vector<std::int32_t> rows;
  std::vector<float> weights;
  std::vector<Group> groups;

  Routes(ThreadPool& pool, const Experts& op, Range all)
      : rows(all.size() * op.per_token), weights(rows.size()) {
    std::vector<std::int32_t> chosen(rows.size());
    std::vector<float> unsorted(rows.size());
    pool.for_each_row_range(all, op.logits.width * op.per_token, [&](Range range, Scratch& own) {
      float* keys = own.take<float>(op.logits.width);
      for (Index row = range.begin; row < range.end; ++row) {
        const Index at = (row - all.begin) * op.per_token;
        if (op.sigmoid_bias) {
          route_by_sigmoid(op, op.logits[row], keys, &chosen[at], &unsorted[at]);
        } else {
          route_by_softmax(op, op.logits[row], &chosen[at], &unsorted[at]);
        }
      }
    });
    std::vector<Index> next(op.logits.width);
    for (const Index expert : chosen) ++next[expert];
    for (Index expert = 0, first = 0; expert < op.logits.width; ++expert) {
      const Range own{first, first + std::exchange(next[expert], first)};
      const Index parts = ceil_div(own.size(), kTallTask.rows);
      for (Index i = 0; i < parts; ++i) groups.push_back({expert, share(own, i, parts, 1)});
      first = own.end;
    }
    for (Index i = 0; i < std::ssize(chosen); ++i) {
      const Index at = next[chosen[i]]++;
      rows[at] = all.begin + i / op.per_token;
      weights[at] = unsorted[i];
    }
  }
};

inline void multiply_expert(const Experts& layer, const Linear& op, const Expert& expert,
                            const Task& task) {
  if (const Int16Matrix* w = std::get_if<Int16Matrix>(&expert.weights)) {
    return layer.int16_product(op, *w, task);
  }
  if (const Matrix* w = std::get_if<Matrix>(&expert.weights)) {
    return multiply_plain(op, *w, task);
  }
  multiply_quantized(op, std::get<QuantizedMatrix>(expert.weights), task);
}

// Cuts panels into enough parts for the threads, given that each part makes this many tasks.
inline Index count_parts(const ThreadPool& pool, Index panels, Index tasks_per_part) {
  Index parts = ceil_div(panels, kTallTask.panels);
  while (tasks_per_part < 8 * pool.size() && parts * tasks_per_part % pool.size() != 0) ++parts;
  return std::min(parts, ceil_div(panels, 2));
}

inline void project_up(ThreadPool& pool, const Experts& op, const Routes& routes) {
  const Index panels = 2 * ceil_div(op.inner.width, kPanel), groups = std::ssize(routes.groups);
  const Index parts = count_parts(pool, panels, groups);
  pool.for_each(groups * parts, [&](Index index, Scratch& scratch) {
    const auto [number, pairs] = routes.groups[index / parts];
    const Expert& expert = op.ups[number];
    const Linear up{{op.x, routes.rows.data()}, expert.bias, op.activation, true, {}, {}, op.inner,
                    op.integer_product};
    run_task(up, pairs, share({0, panels}, index % parts, parts, 2), scratch,
             [&](const Task& task) { multiply_expert(op, up, expert, task); });
  });
}

// A task owns some columns of the output, and takes them through all the chosen experts.
inline void project_down(ThreadPool& pool, const Experts& op, const Routes& routes, Range rows) {
  const Index all = ceil_div(op.out.width, kPanel), parts = count_parts(pool, all, 1);
  const Linear down{.x = {{op.inner.data, op.inner.stride, op.inner.width}},
                    .integer_product = op.integer_product};
  pool.for_each(parts, [&](Index part, Scratch& scratch) {
    const Range panels = share({0, all}, part, parts, 2);
    const Index first = panels.begin * kPanel, stride = (panels.size() + 1) * kPanel;
    const Index width = std::min(panels.end * kPanel, op.out.width) - first;
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (op.residual.data) {
        std::copy_n(op.residual[row] + first, width, op.out[row] + first);
      } else {
        std::fill_n(op.out[row] + first, width, 0.0f);
      }
    }
    for (const auto& [number, pairs] : routes.groups) {
      scratch.reset();
      const Expert& expert = op.downs[number];
      const Rows<float> sums{scratch.take<float>(pairs.size() * stride), stride};
      multiply_expert(op, down, expert, {pairs, panels, sums, scratch});
      for (Index pair = pairs.begin; pair < pairs.end; ++pair) {
        float* out = op.out[routes.rows[pair]] + first;
        const F32 weight = splat(routes.weights[pair]);
        for (Index i = 0; i < width; i += kLanes) {
          F32 y = load(sums[pair - pairs.begin] + i);
          if (expert.bias) y += load(expert.bias + first + i);
          store_up_to(out + i, width - i, fmadd(y, weight, load_up_to(out + i, width - i)));
        }
      }
    }
  });
}

inline void experts(ThreadPool& pool, const Experts& op, Range rows) {
  const Routes routes(pool, op, rows);
  project_up(pool, op, routes);
  project_down(pool, op, routes, rows);
}
