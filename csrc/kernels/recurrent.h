// A short causal convolution, and Gated DeltaNet's delta rule. Both carry a state across steps.
//
// A prompt and a decode step take the same recurrence, token by token, so no cut changes a bit. It
// is fast enough for prompts, because a strip of a head's state stays in the first-level cache.
#pragma once

#include "kernels/vector.h"

constexpr Index kConvChannels = 1024;  // For one task.
constexpr Index kDeltaTokens = 32;     // This many tokens go through one strip before the next.
constexpr int kStripVectors = 2;
constexpr Index kStripColumns = kStripVectors * kLanes;
static_assert(kStateColumns % kStripColumns == 0);

// The state is the sequence's last `taps - 1` inputs, oldest first.
inline void convolve(const CausalConv& op, Range rows, Range channels) {
  const Index width = op.x.width, kept = op.taps - 1;
  const float* state = op.source(rows.begin);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* inputs[kMaxTaps];
    for (Index tap = 0; tap < op.taps; ++tap) {
      const Index from = row - kept + tap;
      inputs[tap] = from < rows.begin ? state + (from - rows.begin + kept) * width : op.x[from];
    }
    for (Index i = channels.begin; i < channels.end; i += kLanes) {
      const Index left = channels.end - i;
      F32 sum{};
      for (Index tap = 0; tap < op.taps; ++tap) {
        const F32 weight = load_up_to(op.weight + tap * width + i, left);
        sum = fmadd(load_up_to(inputs[tap] + i, left), weight, sum);
      }
      store_up_to(op.out[row] + i, left, op.has_silu ? activate<Activation::kSilu>(sum) : sum);
    }
    float* target = op.target(row);
    for (Index tap = 0; target && tap < kept; ++tap) {
      std::copy_n(inputs[tap + 1] + channels.begin, channels.size(),
                  target + tap * width + channels.begin);
    }
  }
}

inline void causal_conv(ThreadPool& pool, const CausalConv& op) {
  const Index parts = ceil_div(op.x.width, kConvChannels);
  pool.for_each(std::ssize(op.sequences) * parts, [&](Index task, Scratch&) {
    convolve(op, op.sequences[task / parts], share({0, op.x.width}, task % parts, parts, kPanel));
  });
}

using StripRow = F32[kStripVectors];

// Computes k S for a strip, in the order in which `update_strip` computes it for the next token.
FOVEAL_INLINE void recall(const float* strip, const float* k, Index depth, StripRow& recalled) {
  FOVEAL_UNROLL for (F32& sum : recalled) sum = F32{};
  for (Index i = 0; i < depth; ++i, strip += kStripColumns) {
    __builtin_prefetch(strip + depth * kStripColumns, 0, 2);  // The next strip's.
    FOVEAL_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      recalled[v] = fmadd(load(strip + v * kLanes), splat(k[i]), recalled[v]);
    }
  }
}

// One pass makes S = decay S + k^T delta, and gives both q S and the next token's k S.
FOVEAL_INLINE void update_strip(const float* from, float* to, const float* q, const float* k,
                                const float* next_k, Index depth, F32 decay, const StripRow& delta,
                                StripRow& out, StripRow& recalled) {
  FOVEAL_UNROLL for (int v = 0; v < kStripVectors; ++v) out[v] = recalled[v] = F32{};
  FOVEAL_PRAGMA(GCC unroll 2)
  for (Index i = 0; i < depth; ++i, from += kStripColumns, to += kStripColumns) {
    FOVEAL_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const F32 state = fmadd(delta[v], splat(k[i]), load(from + v * kLanes) * decay);
      store(to + v * kLanes, state);
      out[v] = fmadd(state, splat(q[i]), out[v]);
      recalled[v] = fmadd(state, splat(next_k[i]), recalled[v]);
    }
  }
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Takes some strips of one value head through one sequence's rows. A state is [head][strip][key].
inline void run_head(const DeltaRule& op, Range rows, Index head, Range strips, Scratch& scratch) {
  const Index depth = op.key_dim, strip_size = depth * kStripColumns;
  const Index key = head / (op.heads() / (op.k.width / depth)) * depth;
  const Index offset = head * delta_state_size(depth, op.value_dim) + strips.begin * strip_size;
  float* between = scratch.take<float>(strips.size() * strip_size);  // For rows with no target.
  // The rows are copied, since those of a wide tensor would crowd into a few sets of the cache.
  const Rows<float> qk{scratch.take<float>(kDeltaTokens * 2 * depth), 2 * depth};
  const float* state = op.source(rows.begin) + offset;
  for (Index first = rows.begin; first < rows.end; first += kDeltaTokens) {
    const Index count = std::min(kDeltaTokens, rows.end - first);
    float decays[kDeltaTokens], betas[kDeltaTokens], *targets[kDeltaTokens];
    for (Index t = 0, row = first; t < count; ++t, ++row) {
      std::copy_n(op.k[row] + key, depth, std::copy_n(op.q[row] + key, depth, qk[t]));
      decays[t] = std::exp(-op.rates[head] * softplus(op.a[row][head] + op.dt_bias[head]));
      betas[t] = 1 / (1 + std::exp(-op.b[row][head]));
      targets[t] = op.target(row) ? op.target(row) + offset : between;
    }
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      const Index at = (strip - strips.begin) * strip_size, column = strip * kStripColumns;
      const Index feature = head * op.value_dim + column, left = op.value_dim - column;
      StripRow recalled, delta, out;
      recall(state + at, qk[0] + depth, depth, recalled);
      for (Index t = 0; t < count; ++t) {
        FOVEAL_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Index i = v * kLanes;
          const F32 value = i < left ? load_up_to(op.v[first + t] + feature + i, left - i) : F32{};
          delta[v] = fmadd(recalled[v], splat(-decays[t]), value) * betas[t];
        }
        update_strip((t ? targets[t - 1] : state) + at, targets[t] + at, qk[t], qk[t] + depth,
                     qk[std::min(t + 1, count - 1)] + depth, depth, splat(decays[t]), delta, out,
                     recalled);
        FOVEAL_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Index i = v * kLanes;
          if (i < left) store_up_to(op.out[first + t] + feature + i, left - i, out[v]);
        }
      }
    }
    state = targets[count - 1];
  }
}

inline void delta_rule(ThreadPool& pool, const DeltaRule& op) {
  const Index heads = op.heads(), strips = ceil_div(op.value_dim, kStripColumns);
  const Index parts = std::min(strips, ceil_div(pool.size(), heads));
  pool.for_each(std::ssize(op.sequences) * heads * parts, [&](Index task, Scratch& scratch) {
    run_head(op, op.sequences[task / parts / heads], task / parts % heads,
             share({0, strips}, task % parts, parts, 1), scratch);
  });
}
