// Writes keys and values into their blocks, in panel order.
#pragma once

#include "kernels/rotation.h"

// Returns `pick<W>()` for the type of a cache's values.
template <class Pick>
auto for_cache_type(CacheType type, Pick pick) {
  if (type == CacheType::kI8) return pick.template operator()<std::int8_t>();
  if (type == CacheType::kBf16) return pick.template operator()<bf16>();
  return pick.template operator()<float>();
}

template <class W>
void store_key(const float* key, Index head_dim, W* panel, Index slot) {
  if constexpr (std::is_same_v<W, float>) {
    for (Index d = 0; d < head_dim; ++d) panel[d * kPanel + slot] = key[d];
  } else {
    for (Index d = 0; d < head_dim; d += kLanes) {
      std::uint32_t bits[kLanes];
      store(bits, (F32)bf16_bits(load_up_to(key + d, head_dim - d)));
      for (Index i = 0; i < std::min(kLanes, head_dim - d); i += 2) {
        const std::uint32_t pair = bits[i] | bits[i + 1] << 16;
        std::memcpy(panel + (d + i) * kPanel + 2 * slot, &pair, sizeof pair);
      }
    }
  }
}

// Writing an even bf16 slot zeroes the odd slot beside it. Attention reads whole pairs, and a
// weight of zero would not cancel a NaN that another request left there.
template <class W>
void store_value(const float* value, Index head_dim, W* panels, Index slot) {
  for (Index d = 0; d < round_up(head_dim, kPanel); d += kLanes) {
    const F32 x = d < head_dim ? load_up_to(value + d, head_dim - d) : F32{};
    W* to = panels + d / kPanel * kPanel * kBlockTokens +
            panel_index<W>(slot - slot % kDepthStep<W>, d % kPanel);
    if constexpr (std::is_same_v<W, float>) {
      store(to, x);
    } else {
      store(to, (F32)(slot % 2 ? ((U32)load(to) & 0xffffu) | bf16_bits(x) << 16 : bf16_bits(x)));
    }
  }
}

// Rounds a key or a value to bytes, of which `put` takes each, and writes its scale.
template <class Put>
void store_bytes(const float* x, Index head_dim, std::int8_t* scale_at, Put put) {
  const auto [peak, poison] = magnitude_of(x, {0, head_dim});
  const float scale = peak / 127 + poison, inverse = peak > 1e-30f ? 127 / peak : 0;
  std::memcpy(scale_at, &scale, sizeof scale);
  for (Index d = 0; d < head_dim; d += kLanes) {
    const U32 codes = (U32)(load_up_to(x + d, head_dim - d) * inverse + kRounder);
    for (Index i = 0; i < std::min(kLanes, head_dim - d); ++i) put(d + i, codes[i]);
  }
}

template <class W>
void store_token(const float* key, const float* value, Index head_dim, W* keys, Index slot) {
  W* values = keys + key_block_size(head_dim);
  if constexpr (sizeof(W) == 1) {
    W* scale = keys + kv_block_size(head_dim) + slot * sizeof(float);
    store_bytes(key, head_dim, scale,
                [&](Index d, W code) { keys[panel_index<W>(d, slot)] = code; });
    store_bytes(value, head_dim, scale + kBlockTokens * sizeof(float), [&](Index d, W code) {
      values[d / kPanel * kPanel * kBlockTokens + panel_index<W>(slot, d % kPanel)] = code;
    });
  } else {
    if (key) store_key(key, head_dim, keys, slot);
    store_value(value, head_dim, values, slot);
  }
}

// Stores one block's keys for Int8Scorer: a panel of bytes, and then each key's scale. A softmax
// ignores what all keys share, so they first lose the mean of a sample of them.
template <class W>
void store_int8_keys(const StoreKV& op, const Sequence& sequence, Range positions, Range heads,
                     W* block) {
  constexpr Index kSample = 16;
  const Index head_dim = op.head_dim, depth = round_up(head_dim, kPanel);
  alignas(kLineBytes) float factors[kMaxHeadDim], mean[kMaxHeadDim], key[kMaxHeadDim];
  std::int8_t bytes[kMaxHeadDim];
  for (Index i = 0; i < depth; ++i) factors[i] = rotation_factor(i, depth);
  for (Index head = heads.begin; head < heads.end; ++head) {
    const auto read = [&](Index position, Index d) {
      return load_up_to(op.k[sequence.first_row + position] + head * head_dim + d, head_dim - d);
    };
    for (Index d = 0; d < head_dim; d += kLanes) {
      F32 sum{};
      for (Index i = 0; i < kSample; ++i) sum += read(i * sequence.length / kSample, d);
      store(mean + d, sum / kSample);
    }
    auto* panel = reinterpret_cast<std::uint8_t*>(block + head * op.head_size());
    for (Index position = positions.begin; position < positions.end; ++position) {
      for (Index d = 0; d < head_dim; d += kLanes)
        store(key + d, read(position, d) - load(mean + d));
      const float scale = rotate_and_round(key, head_dim, factors, depth, key, bytes).scale;
      const Index slot = position % kBlockTokens;
      store_codes(bytes, depth, panel, slot);
      std::memcpy(panel + depth * kPanel + slot * sizeof scale, &scale, sizeof scale);
    }
  }
}

// The positions are in one block. It goes head by head, since each head's part is contiguous.
template <class W>
void store_tokens(const StoreKV& op, const Sequence& sequence, Range positions, Range heads) {
  const Index head_dim = op.head_dim, shift = sequence.first_row + sequence.rows - sequence.length;
  const Index id = op.block_ids[sequence.first_block + positions.begin / kBlockTokens];
  W* const block = static_cast<W*>(op.cache) + id * op.block_stride;
  if (op.has_int8_keys) store_int8_keys(op, sequence, positions, heads, block);
  for (Index head = heads.begin; head < heads.end; ++head) {
    W* keys = block + head * op.head_size();
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Index row = position + shift, column = head * head_dim;
      store_token(op.has_int8_keys ? nullptr : op.k[row] + column, op.v[row] + column, head_dim,
                  keys, position % kBlockTokens);
    }
  }
}

inline void store_kv(ThreadPool& pool, const StoreKV& op, Range rows) {
  // Each task writes one cache block, since neighbouring tokens share 32-bit words.
  std::vector<std::pair<const Sequence*, Range>> tasks;
  for (const Sequence& sequence : op.sequences) {
    const Index first = sequence.length - sequence.rows, shift = first - sequence.first_row;
    const Index last = std::min<Index>(sequence.length, rows.end + shift);
    for (Index position = std::max(first, rows.begin + shift); position < last;) {
      const Index end = std::min(round_up(position + 1, kBlockTokens), last);
      tasks.push_back({&sequence, {position, end}});
      position = end;
    }
  }
  // With fewer blocks than threads, those share the heads, unless a whole block is little work.
  const Index count = std::ssize(tasks),
              worth = ceil_div(rows.size() * op.k.width, count * kLeastTaskValues);
  const Index parts = std::min({op.kv_heads, ceil_div(pool.size(), count), worth});
  const auto run = for_cache_type(op.type, []<class W>() { return &store_tokens<W>; });
  pool.for_each(count * parts, [&](Index task, Scratch&) {
    const auto [sequence, positions] = tasks[task / parts];
    run(op, *sequence, positions, share({0, op.kv_heads}, task % parts, parts, 1));
  });
}
