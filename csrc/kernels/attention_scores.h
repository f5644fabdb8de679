// The queries and keys that attention takes together, and the two ways to multiply them.
#pragma once

#include "kernels/product.h"
#include "kernels/rotation.h"

constexpr Index kPartitionKeys = 256;
constexpr Index kPartitionBlocks = kPartitionKeys / kBlockTokens;
// Leaves room for four panels, which both a partition and the usual head sizes divide into.
constexpr Index kAttentionTileRows = std::min(kTileRows, 6);
constexpr Index kTaskQueries = 48;
static_assert(kMaxHeadDim <= kMaxDepth && kTaskQueries < kPartitionKeys);

// Some tokens of one sequence, with some of the query heads that read one KV head.
struct QueryGroup {
  const Attention* op;
  const Sequence* sequence;
  Range rows;
  Index kv_head;
  Range query_heads;

  Index heads() const { return query_heads.size(); }
  Index queries() const { return rows.size() * heads(); }
  Index column(Index head) const { return (query_heads.begin + head) * op->head_dim; }
  Range visible_keys(Index row) const {
    const Index later_rows = sequence->first_row + sequence->rows - 1 - row;
    const Index end = sequence->length - (op->causal ? later_rows : 0);
    return {op->window ? std::max<Index>(0, end - op->window) : 0,
            op->lookahead ? end + op->lookahead[row] : end};
  }
  Range partitions() const {
    return {visible_keys(rows.begin).begin / kPartitionKeys,
            ceil_div(visible_keys(rows.end - 1).end, kPartitionKeys)};
  }
};

// The keys and values that a group reads in one partition.
struct KeyPartition {
  Index first_key, keys, blocks;
  Index offsets[kPartitionBlocks];  // Of the head in each block, from the start of the cache.

  KeyPartition(const QueryGroup& group, Index index)
      : first_key(index * kPartitionKeys),
        keys(std::min(kPartitionKeys, group.visible_keys(group.rows.end - 1).end - first_key)),
        blocks(ceil_div(keys, kBlockTokens)) {
    const Attention& op = *group.op;
    const std::int32_t* ids = op.block_ids + group.sequence->first_block + index * kPartitionBlocks;
    for (Index b = 0; b < blocks; ++b) {
      offsets[b] = ids[b] * op.block_stride + group.kv_head * op.head_size();
    }
  }
};

// Calls `take(query, values)` for each of a group's queries.
FOVEAL_INLINE void for_each_query(const QueryGroup& group, auto take) {
  for (Index row = group.rows.begin, query = 0; row < group.rows.end; ++row) {
    for (Index head = 0; head < group.heads(); ++head) {
      take(query++, group.op->q[row] + group.column(head));
    }
  }
}

// Multiplies by keys of the cache's own type.
template <class W>
class PlainScorer {
 public:
  PlainScorer(const QueryGroup& group, Scratch& scratch)
      : group_(group), queries_(scratch.take<Operand<W>>(group.queries() * kOperandStride)) {
    for_each_query(group, [&](Index query, const float* values) {
      copy_operands(values, group.op->head_dim, queries_ + query * kOperandStride);
    });
  }

  void score(const KeyPartition& keys, const Tiling& tiling, Rows<float> scores) const {
    const Index depth = group_.op->head_dim, to_values = key_block_size(depth);
    Panels<W> panels{static_cast<const W*>(group_.op->cache), keys.offsets, keys.blocks, depth,
                     depth};
    if (group_.rows.size() == 1) panels.aheads = &to_values;
    multiply<W>(queries_, tiling, panels, scores);
  }

 private:
  const QueryGroup& group_;
  Operand<W>* queries_;
};

// Multiplies in bytes, by keys that store_int8_keys wrote.
template <class W>
class Int8Scorer {
 public:
  Int8Scorer(const QueryGroup& group, Scratch& scratch)
      : group_(group),
        depth_(round_up(group.op->head_dim, kPanel)),
        queries_(scratch.take<WideDot::Input>(group.queries() * kOperandStride)),
        roundings_(scratch.take<Rounding>(group.queries())) {
    alignas(kLineBytes) float factors[kMaxHeadDim], rotated[kMaxHeadDim];
    for (Index i = 0; i < depth_; ++i) factors[i] = rotation_factor(i, depth_);
    for_each_query(group, [&](Index query, const float* values) {
      roundings_[query] = rotate_and_round(values, group.op->head_dim, factors, depth_, rotated,
                                           queries_ + query * kOperandStride);
    });
  }

  void score(const KeyPartition& keys, const Tiling& tiling, Rows<float> scores) const {
    const auto* cache = static_cast<const std::uint8_t*>(group_.op->cache);
    Index offsets[kPartitionBlocks];
    alignas(kLineBytes) float scales[kPartitionKeys];
    for (Index b = 0; b < keys.blocks; ++b) {
      offsets[b] = keys.offsets[b] * sizeof(W);
      std::memcpy(scales + b * kBlockTokens, cache + offsets[b] + depth_ * kPanel, kLineBytes);
    }
    multiply<std::uint8_t>(queries_, tiling, {cache, offsets, keys.blocks, depth_, depth_}, scores,
                           {roundings_, scales, kPanel});
  }

 private:
  const QueryGroup& group_;
  Index depth_;
  WideDot::Input* queries_;
  Rounding* roundings_;
};
