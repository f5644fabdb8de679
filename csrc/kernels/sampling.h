// Drawing a token from a row of logits, and scoring one.
#pragma once

#include "kernels/vector.h"

// NaN if any logit is NaN or +inf.
inline float largest(std::span<const float> logits) {
  const Index count = std::ssize(logits);
  F32 peaks = splat(-kInfinity), poison{};
  for (Index i = 0; i < count; i += kLanes) {
    const F32 x = load_up_to(logits.data() + i, count - i, -kInfinity);
    peaks = max(peaks, x);
    poison += max(F32{}, x) * 0;
  }
  return max_lane(peaks) + sum_lanes(poison);
}

// The largest weight such that the weights from it up reach `goal`, where a weight counts as
// `measure(weight)`. A histogram of the leading bits leaves one bucket to sort.
template <class Measure>
float cutoff(std::span<const float> weights, double goal, Measure measure, Scratch& scratch) {
  constexpr int kShift = 19, kBuckets = (0x3f800000 >> kShift) + 1;  // Weights lie in [0, 1].
  double histogram[kBuckets] = {};
  for (float w : weights) {
    if (w > 0) histogram[std::bit_cast<std::uint32_t>(w) >> kShift] += measure(w);
  }
  std::uint32_t bucket = kBuckets - 1;
  double reached = 0;
  while (bucket > 0 && reached + histogram[bucket] < goal) reached += histogram[bucket--];
  if (bucket == 0) return 0;

  float* members = scratch.take<float>(std::ssize(weights));
  Index count = 0;
  for (float w : weights) {
    if (std::bit_cast<std::uint32_t>(w) >> kShift == bucket) members[count++] = w;
  }
  std::sort(members, members + count);
  while (count > 1 && (reached += measure(members[count - 1])) < goal) --count;
  return members[count - 1];
}

// Zeroes the weights below `least`, and returns the sum of the rest.
inline double keep_from(std::span<float> weights, float least) {
  double total = 0;
  for (Index i = 0; i < std::ssize(weights); i += kLanes) {
    F32 w = load(weights.data() + i);
    w = w >= least ? w : F32{};
    store(weights.data() + i, w);
    total += sum_lanes(w);
  }
  return total;
}

inline void prefer_pool(std::span<float> others, std::span<const float> pool) {
  const float rival = largest(others);
  F32 total{};
  for (Index i = 0, count = std::ssize(pool); i < count; i += kLanes) {
    total += exp2(min(splat(1), (load_up_to(&pool[i], count - i, -kInfinity) - rival) * kLog2E));
  }
  if (sum_lanes(total) > 1) std::ranges::fill(others, -kInfinity);
}

// Returns an edited copy, since the logprobs are taken from the row as it is.
inline const float* edited(std::span<const float> logits, const LogitEdits& edits,
                           Scratch& scratch) {
  float* row = scratch.take<float>(std::ssize(logits));
  if (edits.allowed) {
    std::fill_n(row, logits.size(), -kInfinity);
    for (const Index id : *edits.allowed) row[id] = logits[id];
  } else {
    std::ranges::copy(logits, row);
  }
  for (Index i = 0; i < std::ssize(edits.biased); ++i) row[edits.biased[i]] += edits.bias[i];
  const float penalty = edits.repetition_penalty;
  for (const Index id : edits.repeated) {
    const float either[] = {row[id] * penalty, row[id] / penalty};  // A branch would mispredict.
    row[id] = either[row[id] > 0];
  }
  for (Index i = 0; i < std::ssize(edits.penalized); ++i) {
    row[edits.penalized[i]] -= edits.penalty[i];
  }
  if (const Index first = edits.pooled_from) {
    prefer_pool({row, row + first}, {row + first, row + logits.size()});
  }
  return row;
}

inline Index draw_token(const Draw& draw, Scratch& scratch) {
  const float* logits = draw.edits ? edited(draw.logits, *draw.edits, scratch) : draw.logits.data();
  const Index count = std::ssize(draw.logits);
  const float peak = largest({logits, logits + count});
  if (!std::isfinite(peak)) return -1;
  if (draw.temperature == 0) return std::find(logits, logits + count, peak) - logits;

  const std::span weights(scratch.take<float>(round_up(count, kLanes)), round_up(count, kLanes));
  const float scale = kLog2E / draw.temperature;
  for (Index i = 0; i < count; i += kLanes) {
    store(&weights[i], exp2((load_up_to(logits + i, count - i, -kInfinity) - peak) * scale));
  }
  // The likeliest token weighs 1, so min_p is itself a weight. Ties at a cutoff all stay.
  double total = keep_from(weights, draw.min_p);
  if (draw.top_k > 0 && draw.top_k < count) {
    total = keep_from(weights, cutoff(weights, draw.top_k, [](float) { return 1.0; }, scratch));
  }
  if (draw.top_p < 1) {
    const double goal = draw.top_p * total;
    total = keep_from(weights, cutoff(weights, goal, [](float w) { return double{w}; }, scratch));
  }

  // Walks the distribution in token order: by vectors, then within the one that holds the target.
  const double target = draw.uniform * total;
  double passed = 0;
  Index token = 0;
  for (; token + kLanes < count; token += kLanes) {
    const double through = passed + sum_lanes(load(&weights[token]));
    if (through > target) break;
    passed = through;
  }
  const Index last = std::min(token + kLanes, count) - 1;
  while (token < last && (passed += weights[token]) <= target) ++token;
  while (weights[token] == 0) --token;  // Rounding may overshoot the last token that is left.
  return token;
}

inline void sample(ThreadPool& pool, std::span<const Draw> draws, std::int32_t* tokens) {
  pool.for_each(std::ssize(draws), [&](Index i, Scratch& scratch) {
    tokens[i] = static_cast<std::int32_t>(draw_token(draws[i], scratch));
  });
}

// Writes the ids of the `top` largest logits, in order, to room for all ids. They lie in the blocks
// with the highest peaks, so only those are sorted.
inline void find_likeliest(std::span<const float> logits, Index top, std::int32_t* ids,
                           Scratch& scratch) {
  constexpr Index kBlock = 256;
  const Index count = std::ssize(logits), blocks = ceil_div(count, kBlock),
              kept = std::min(top, blocks);
  const auto by = [](const float* values) {
    return [values](Index a, Index b) {
      return values[a] > values[b] || (values[a] == values[b] && a < b);
    };
  };
  const auto size_of = [&](Index block) { return std::min(kBlock, count - block * kBlock); };
  float* peaks = scratch.take<float>(blocks);
  Index* best = scratch.take<Index>(blocks);
  for (Index b = 0; b < blocks; ++b)
    peaks[b] = largest(logits.subspan(b * kBlock, size_of(b))), best[b] = b;
  std::partial_sort(best, best + kept, best + blocks, by(peaks));
  std::int32_t* end = ids;
  for (const Index b : std::span(best, kept)) {
    std::iota(end, end + size_of(b), b * kBlock);
    end += size_of(b);
  }
  std::partial_sort(ids, ids + top, end, by(logits.data()));
}

inline void score_row(const Score& op, Index index, Scratch& scratch) {
  const Index count = op.logits.width, token = op.tokens[index], top = op.top_tokens.width;
  const float* logits = op.logits[op.rows[index]];
  const float peak = largest({logits, logits + count});
  double total = 0;
  for (Index i = 0; i < count; i += kLanes) {
    total += sum_lanes(exp2((load_up_to(logits + i, count - i, -kInfinity) - peak) * kLog2E));
  }
  const auto log_total = static_cast<float>(std::log(total));
  op.logprobs[index] = logits[token] - peak - log_total;

  // Of equal logits, the lower id ranks first.
  const float chosen = logits[token];
  std::int32_t ahead = 0;
  for (Index i = 0; i < token; ++i) ahead += logits[i] >= chosen;
  for (Index i = token; i < count; ++i) ahead += logits[i] > chosen;
  op.ranks[index] = ahead + 1;
  if (top == 0) return;

  auto* order = scratch.take<std::int32_t>(count);
  std::iota(order, order + top, 0);
  if (peak == peak)
    find_likeliest({logits, logits + count}, top, order, scratch);  // NaNs have no order.
  for (Index i = 0; i < top; ++i) {
    op.top_tokens[index][i] = order[i];
    op.top_logprobs[index][i] = logits[order[i]] - peak - log_total;
  }
}

inline void score(ThreadPool& pool, const Score& op, Index count) {
  pool.for_each(count, [&](Index index, Scratch& scratch) { score_row(op, index, scratch); });
}
