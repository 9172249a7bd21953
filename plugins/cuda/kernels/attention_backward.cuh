// What the kernels of attention's backward pass share.
//
// No two blocks write to one gradient, so there are no atomics and the bits never depend on timing. A block owns kBlockM
// rows, which stay resident, and streams the other side past them, kBlockN at a time:
//
//   kForKeys   resident   streamed             computes
//   false      Q, dO      K, V                 S = Q K^T      dP = dO V^T      dQ += dS K
//   true       K, V       Q, dO, lse, delta    S^T = K Q^T    dP^T = V dO^T    dK += dS^T Q    dV += P^T dO
//
// with P = exp(S - lse) and dS = P * (dP - delta). That is 7 products, where adding to dQ with atomics would take 5. Both
// kinds of block run in one launch. Each sum goes 16 terms at a time in ascending order, whatever the tile sizes.
//
// With an additive mask, lse has two terms for each query (see ops/split_lse.py), and P = exp((S - offset) - rest).
//
// The variant defines what attention.cuh needs, and kStages.
#pragma once

#include "attention.cuh"

#define BACKWARD_PARAMETERS                                                                                  \
  const T *__restrict__ q, const T *__restrict__ k, const T *__restrict__ v, const T *__restrict__ d_out,    \
      const float *__restrict__ lse, const float *__restrict__ delta, MASK_INPUT int queries, int keys,      \
      MASK_SHAPE Out *__restrict__ dq, Out *__restrict__ dk, Out *__restrict__ dv
#define BACKWARD_TENSORS Tensors{q, k, v, d_out, lse, delta, dq, dk, dv}

static_assert(kPartial == HAS_LSE);  // So Out is fp32.

constexpr int kGroup = kHeads / kKvHeads, kPerChunk = 16 / sizeof(T), kHeadChunks = kHeadDim / kPerChunk;
constexpr int kPaddedChunks = round_up(kHeadChunks, 2);

using ResidentTile = SharedTile<kBlockM, kPaddedChunks>;
using StreamedTile = SharedTile<kBlockN, kHeadDimSplits * kBlockD / kPerChunk>;

struct Tensors {
  const T *q, *k, *v, *d_out;
  const float *lse, *delta;
  Out *dq, *dk, *dv;
};

// What the kernels know of each query. With an additive mask, kLse is what remains of lse beyond kOffset.
enum Statistic { kLse, kDelta, kOffset };

DEVICE const float* statistic(const Tensors& x, Statistic which, i64 query) {
  return which == kDelta ? x.delta + query : kAdditive ? x.lse + 2 * query + (which == kLse) : x.lse + query;
}

// One step's streamed tiles: that for S, that for dP, and with kForKeys each Statistic of the queries in turn.
struct Stage {
  static constexpr int kBytes = 2 * StreamedTile::kBytes + 1024;
  u32 base;

  DEVICE StreamedTile first() const { return {base}; }
  DEVICE StreamedTile second() const { return {base + StreamedTile::kBytes}; }
  DEVICE u32 statistics() const { return base + 2 * StreamedTile::kBytes; }
};

// Within a sample the blocks for keys come first, since they take longer.
struct BlockNumber {
  bool for_keys;
  u32 batch, index;

  DEVICE BlockNumber(int queries, int keys) {
    const u32 key_blocks = ceil_div(keys, kBlockM) * kKvHeads * kHeadDimSplits;
    const u32 blocks = key_blocks + ceil_div(queries, kBlockM) * kHeads * kHeadDimSplits, number = read_block_index();
    batch = number / blocks, index = number % blocks;
    for_keys = index < key_blocks;
    if (!for_keys) index -= key_blocks;
  }
};

// A streamed tile: its first token, and the head of Q that the step is for.
struct Step {
  int first, head;
};

template <bool kForKeys>
struct BackwardBlock {
  static constexpr int kOwnHeads = kForKeys ? kKvHeads : kHeads, kOtherHeads = kForKeys ? kHeads : kKvHeads;
  int queries, keys, batch, head, first_row, first_column;

  DEVICE BackwardBlock(int queries, int keys) : queries(queries), keys(keys) {
    const BlockNumber number(queries, keys);
    const u32 tiles = ceil_div(rows(), kBlockM), index = number.index / kHeadDimSplits, tile = index % tiles;
    batch = number.batch, head = index / tiles, first_column = number.index % kHeadDimSplits * kBlockD;
    first_row = (kCausal && !kForKeys ? tiles - 1 - tile : tile) * kBlockM;  // the longest causal rows start first
  }

  DEVICE int rows() const { return kForKeys ? keys : queries; }
  DEVICE int columns() const { return kForKeys ? queries : keys; }
  DEVICE i64 offset(int row) const { return ((i64(batch) * rows() + row) * kOwnHeads + head) * kHeadDim; }
  DEVICE i64 lse_offset(int q_head, int query) const { return (i64(batch) * kHeads + q_head) * queries + query; }

  // Tiles that causality hides from the whole block are never visited.
  DEVICE int begin() const { return kCausal && kForKeys ? first_row : 0; }
  DEVICE int end() const { return kCausal && !kForKeys ? min(keys, first_row + kBlockM) : columns(); }
  DEVICE int steps() const { return ceil_div(max(0, end() - begin()), kBlockN) * (kForKeys ? kGroup : 1); }
  DEVICE Step first_step() const { return {begin(), kForKeys ? head * kGroup : head}; }
  DEVICE Step after(Step step) const {
    step.first += kBlockN;
    return kForKeys && kGroup > 1 && step.first >= end() ? Step{begin(), step.head + 1} : step;
  }

  // Whether the tile passes the end, or touches the causal diagonal.
  DEVICE bool is_edge(Step step) const {
    const bool diagonal = kForKeys ? step.first < first_row + kBlockM : step.first + kBlockN > first_row;
    return step.first + kBlockN > columns() || (kCausal && diagonal);
  }

  template <int kThreads>
  DEVICE void copy_resident(const Tensors& x, ResidentTile first, ResidentTile second) const {
    constexpr int kPitch = kOwnHeads * kHeadDim * sizeof(T);
    first.copy_async<kThreads, kPitch>((kForKeys ? x.k : x.q) + offset(first_row), rows() - first_row, kHeadChunks);
    second.copy_async<kThreads, kPitch>((kForKeys ? x.v : x.d_out) + offset(first_row), rows() - first_row, kHeadChunks);
  }

  template <int kThreads>
  DEVICE void copy_streamed(const Tensors& x, Stage stage, Step step) const {
    constexpr int kPitch = kOtherHeads * kHeadDim * sizeof(T);
    const int left = columns() - step.first, other_head = kForKeys ? step.head : step.head / kGroup;
    const i64 at = ((i64(batch) * columns() + step.first) * kOtherHeads + other_head) * kHeadDim;
    stage.first().copy_async<kThreads, kPitch>((kForKeys ? x.q : x.k) + at, left, kHeadChunks);
    stage.second().copy_async<kThreads, kPitch>((kForKeys ? x.d_out : x.v) + at, left, kHeadChunks);
    static_assert(2 * kBlockN <= kThreads);
    if constexpr (kForKeys) {
      const u32 thread = threadIdx.x % kThreads;
      const int column = thread % kBlockN;
      const auto copy = [&](Statistic which, u32 slot) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(stage.statistics() + 4 * slot),
                     "l"(statistic(x, which, lse_offset(step.head, step.first + column))), "r"(column < left ? 4 : 0)
                     : "memory");
      };
      if (thread < 2 * kBlockN) copy(thread < kBlockN ? kLse : kDelta, thread);
      if (kAdditive && thread < kBlockN) copy(kOffset, kOffset * kBlockN + thread);
    }
  }

  // Writes the block's rows [local_row, +16) of a gradient.
  DEVICE void store(const Accumulator<kBlockD>& gradient, float factor, int local_row, Out* to) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int lane = read_thread_index() % 32, row = first_row + local_row + lane / 4 + 8 * half;
      store_row(gradient, half, factor, to + offset(row) + first_column, row < rows() ? kHeadDim - first_column : 0, lane % 4);
    }
  }
};

// The softmax and its gradient for a warp's 16 resident rows.
template <bool kForKeys>
struct SoftmaxBackward {
  // As in the forward pass, the fast path folds the scale into the exponent's FMA.
  static constexpr bool kFolded = !kFp32Precision && !kAdditive;
  int row;                              // the first of the lane's two
  float shift[2], delta[2], offset[2];  // of those rows, if they are queries

  DEVICE SoftmaxBackward(const BackwardBlock<kForKeys>& block, const Tensors& x, int local_row)
      : row(block.first_row + local_row + lane_index() / 4) {
    if constexpr (!kForKeys) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const i64 at = block.lse_offset(block.head, min(row + 8 * half, block.queries - 1));
        shift[half] = shift_for(*statistic(x, kLse, at));
        delta[half] = *statistic(x, kDelta, at);
        if constexpr (kAdditive) offset[half] = *statistic(x, kOffset, at);
      }
    }
  }

  // A row with no visible key has an lse of -inf, which with its scores would give NaN.
  DEVICE static float shift_for(float lse) {
    if constexpr (HAS_MASK) lse = lse == -infinity() ? 0 : lse;
    return kFolded ? __fmul_rn(lse, -kLog2e) : -lse;
  }

  // A statistic of the lane's two columns in a group.
  template <Statistic kWhich>
  DEVICE static float2 of_columns(Stage stage, int group) {
    const u32 address = stage.statistics() + 4 * (kWhich * kBlockN + 8 * group) + lane_index() % 4 * 8;
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
    return pair;
  }

  // Turns the raw scores into P.
  DEVICE void exponentiate(Accumulator<kBlockN>& scores, const BackwardBlock<kForKeys>& block, const MaskView& mask,
                           Stage stage, Step step) const {
    const int first = step.first + lane_index() % 4 * 2;
    UNROLL for (int group = 0; group < scores.kGroups; ++group) {
      float2 shifts = {}, offsets = {};
      if constexpr (kForKeys) {
        const float2 lse = of_columns<kLse>(stage, group);
        shifts = {shift_for(lse.x), shift_for(lse.y)};
        if constexpr (kAdditive) offsets = of_columns<kOffset>(stage, group);
      }
      const auto to_p = [&](float& score, int half, int column) {
        const float own_shift = !kForKeys ? shift[half] : column % 2 ? shifts.y : shifts.x;
        float exponent = kFolded ? fmaf(score, kScale * kLog2e, own_shift) : __fmul_rn(score, kScale);
#if HAS_MASK
        const int own = row + 8 * half, other = first + column;
        const Mask value = kForKeys ? mask.at(other, own) : mask.at(own, other);
#if MASK_IS_BOOL
        exponent = value ? exponent : -infinity();
#else
        const float own_offset = !kForKeys ? offset[half] : column % 2 ? offsets.y : offsets.x;
        exponent = __fadd_rn(fmaf(score, kScale, to_float(value)), -own_offset);
#endif
#endif
        score = exp2_fast(kFolded ? exponent : __fmul_rn(__fadd_rn(exponent, own_shift), kLog2e));
      };
      scores.each(to_p, group, group + 1);
    }
    if (block.is_edge(step)) {
      __syncwarp();  // This keeps it a branch. As selects, it would cost every tile.
      scores.each([&](float& p, int half, int column) {
        const int own = row + 8 * half, other = first + column;
        if (other >= block.columns() || (kCausal && (kForKeys ? own > other : other > own))) p = 0;
      });
    }
  }

  // Turns dP into dS.
  DEVICE void differentiate(Accumulator<kBlockN>& dp, const Accumulator<kBlockN>& p, Stage stage) const {
    UNROLL for (int group = 0; group < dp.kGroups; ++group) {
      const float2 deltas = kForKeys ? of_columns<kDelta>(stage, group) : float2{};
      UNROLL for (int i = 0; i < 4; ++i) {
        const float own_delta = !kForKeys ? delta[i / 2] : i % 2 ? deltas.y : deltas.x;
        dp.x[group][i] = __fmul_rn(p.x[group][i], dp.x[group][i] - own_delta);
      }
    }
  }
};

// The gradients that a warp holds: dQ, or dK and dV.
template <bool kForKeys>
struct Gradients {
  Accumulator<kBlockD> of_first = {}, of_values = {};

  // The block is worked out afresh, so that it holds no registers through the main loop.
  DEVICE void store(const Tensors& x, int queries, int keys, int local_row) const {
    const BackwardBlock<kForKeys> block(queries, keys);
    block.store(of_first, kScale, local_row, kForKeys ? x.dk : x.dq);
    if constexpr (kForKeys) block.store(of_values, 1, local_row, x.dv);
  }
};
