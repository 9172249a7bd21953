// What the attention kernels share: their arguments, a block's share of the work, masking, online softmax and output.
//
// The variant defines T, Mask (void if none), kHeads, kKvHeads, kHeadDim, kScale, kCausal, kPartial, kSplitLse (see
// ops/split_lse.py), kFp32Precision (precision=fp32), kKeyMask (see MaskView), kBlockM (queries a block), kBlockN (keys a
// tile) and kBlockD (output channels a block).
#pragma once

#include "arguments.cuh"
#include "key_blocks.cuh"
#include "tiles.cuh"

#if HAS_MASK
#define MASK_VIEW(block) MaskView(mask, mask_batch, mask_heads, mask_rows, mask_keys, block)
#else
#define MASK_VIEW(block) MaskView()
#endif
#if HAS_LSE
using Out = fp32;
#define OUTPUTS Out *__restrict__ out, float *__restrict__ lse
#define LSE lse
#else
using Out = T;
#define OUTPUTS Out *__restrict__ out
#define LSE nullptr
#endif

constexpr float kLog2e = 1.4426950408889634f;
constexpr int kHeadDimSplits = ceil_div(kHeadDim, kBlockD);

// Blocks that follow each other share a head, and so find its keys in L2.
struct Block {
  int queries, keys, batch, head, first_row, first_column;

  DEVICE Block(int queries, int keys, int batch, int head, int first_row)
      : queries(queries), keys(keys), batch(batch), head(head), first_row(first_row), first_column(0) {}

  // That of blockIdx.x.
  DEVICE Block(int queries, int keys) : queries(queries), keys(keys) {
    const u32 number = read_block_index(), tiles = ceil_div(queries, kBlockM);
    const u32 index = number / kHeadDimSplits, tile = index % tiles;
    first_column = number % kHeadDimSplits * kBlockD;
    first_row = (kCausal ? tiles - 1 - tile : tile) * kBlockM;  // the longest causal rows start first
    head = index / tiles % kHeads;
    batch = index / tiles / kHeads;
  }

  DEVICE int kv_head() const { return head / (kHeads / kKvHeads); }
  DEVICE i64 q_offset(int row) const { return ((i64(batch) * queries + row) * kHeads + head) * kHeadDim; }
  DEVICE i64 kv_offset() const { return (i64(batch) * keys * kKvHeads + kv_head()) * kHeadDim; }
  // Where the loop over keys ends. Tiles that causality hides from the whole block are never visited.
  DEVICE int visible_keys() const {
    return IS_SPARSE ? tile_count(keys) * kKeyBlock : kCausal ? min(keys, first_row + kBlockM) : keys;
  }
  // See key_blocks.cuh.
  DEVICE int first_mean() const { return block_count(keys) * kKeyBlock; }
  // Every row of the block sees this many.
  DEVICE int unmasked_keys() const { return kCausal ? min(keys, first_row + 1) : keys; }
};

// A 16-bit or fp32 fragment, as load_a would give it, straight from global memory. A row begins at start(row).
template <class Start>
DEVICE Fragment load_a_from_global(Start start, int first_row, int chunk) {
  Fragment f = {};
  UNROLL for (int i = 0; i < 4; ++i) {
    const T* row = start(first_row + int(lane_index()) / 4 + i % 2 * 8);
    const u32* word = reinterpret_cast<const u32*>(row) + (chunk + i / 2) * 4 + lane_index() % 4;
    if (chunk + i / 2 < kHeadDim * sizeof(T) / 16) asm volatile("ld.global.b32 %0, [%1];" : "=r"(f.r[i]) : "l"(word));
  }
  return f;
}

DEVICE Fragment load_q_fragment(const T* q, const Block& block, int first_row, int chunk) {
  return load_a_from_global([&](int row) { return q + block.q_offset(min(row, block.queries - 1)); }, first_row, chunk);
}

// Writes the first `columns` of one of a lane's two rows, times `factor`, in whole 32-byte sectors.
DEVICE void store_row(const Accumulator<kBlockD>& output, int half, float factor, Out* target, int columns,
                      int quad_lane) {
  UNROLL for (int g = 0; g < output.kGroups; g += 2) {
    const float *left = output.x[g] + 2 * half, *right = output.x[g + 1] + 2 * half;
    const float values[4] = {left[0] * factor, left[1] * factor, right[0] * factor, right[1] * factor};
    if constexpr (sizeof(Out) == 4) {
      UNROLL for (int i = 0; i < 2; ++i) {
        Elements<Out, 8 / sizeof(Out)> pair;
        pair.set(values + 2 * i);
        if ((g + i) * 8 < columns) pair.store(target + (g + i) * 8 + quad_lane * 2);
      }
    } else {
      // Neighbours trade a pair, so that the even lane has four columns of one group and the odd lane of the next.
      const bool odd = quad_lane % 2;
      const u32 first = pack<Out>(values[0], values[1]), second = pack<Out>(values[2], values[3]);
      const u32 traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
      const Elements<Out, 8 / sizeof(Out)> four{{odd ? traded : first, odd ? second : traded}};
      if ((g + odd) * 8 < columns) four.store(target + (g + odd) * 8 + quad_lane / 2 * 4);
    }
  }
}

// Lets a generic lambda take a compile-time flag.
template <bool kValue>
struct BoolConstant {
  static constexpr bool value = kValue;
};

// The fast path folds the scale into the exponent's FMA. That needs a positive scale and nothing added to the scores.
constexpr bool kAdditive = !kSame<Mask, void> && !kSame<Mask, bool>;
constexpr bool kScaleFirst = kFp32Precision || kAdditive || kScale < 0;
static_assert(kAdditive || !kSplitLse);  // So its row_max is in base e.

// Kernels that must give the same bits may not leave it to the compiler whether this fuses with what follows.
DEVICE float scaled(float score, float scale) {
  return !kScaleFirst ? score : kFp32Precision && !HAS_MASK ? score * scale : __fmul_rn(score, scale);
}

// 32 if no bit is set.
DEVICE int trailing_zeros(u32 bits) { return __popc(~bits & bits - 1); }

// Whether the loop over keys may leave out tiles.
constexpr bool kJumps = kKeyMask || IS_SPARSE;

// With kKeyMask every row has the same mask. Its keys are then taken in runs: those that it leaves alone go through the
// loop that has no mask, and tiles that it hides are never loaded.
struct MaskView {
#if HAS_MASK
  const Mask* origin;
  u32 rows, keys;  // 1 where the mask broadcasts

  DEVICE MaskView(const Mask* mask, int batch, int heads, int rows, int keys, const Block& block)
      : origin(mask + (i64(min(block.batch, batch - 1)) * heads + min(block.head, heads - 1)) * rows * keys),
        rows(kKeyMask ? 1 : rows), keys(keys) {}

  // Clamping serves both broadcasting and ragged edges.
  DEVICE Mask at(u32 row, u32 key) const { return origin[u64(min(row, rows - 1)) * keys + min(key, keys - 1)]; }

  DEVICE float apply(float score, float scale, u32 row, u32 key) const {
#if MASK_IS_BOOL
    return at(row, key) ? scaled(score, scale) : -infinity();
#else
    return fmaf(score, scale, to_float(at(row, key)));
#endif
  }

  // The first key from `key` on that is not left alone (or with kHidden, not hidden), or else `end`. By a whole warp.
  template <bool kHidden>
  DEVICE int end_of_run(int key, int end) const {
    constexpr int kAtOnce = 16 / sizeof(Mask);
    constexpr u32 kMinusInfinity = kSame<Mask, fp32> ? 0xff800000 : kSame<Mask, bf16> ? 0xff80ff80 : 0xfc00fc00;
    constexpr u32 kWord = kAdditive ? kHidden * kMinusInfinity : !kHidden * 0x01010101;
    const int lane = read_thread_index() % 32;
    while (key < end) {
#if MASK_IS_BOOL
      const bool inside = at(0, key + lane) != kHidden;
#else
      const bool inside = to_float(at(0, key + lane)) == (kHidden ? -infinity() : 0);
#endif
      if (const u32 stops = __ballot_sync(~0u, !inside)) return min(key + trailing_zeros(stops), end);
      // Then 16 aligned bytes a lane, up to the first that are not all alike.
      key += 32 - u32(u64(origin + key) % 16 / sizeof(Mask));
      for (u32 stops = 0; !stops; key += trailing_zeros(stops) * kAtOnce) {
        uint4 words = {~kWord};
        if (key + (lane + 1) * kAtOnce <= keys) words = *reinterpret_cast<const uint4*>(origin + key + lane * kAtOnce);
        stops = __ballot_sync(~0u, (words.x ^ kWord) | (words.y ^ kWord) | (words.z ^ kWord) | (words.w ^ kWord));
      }
    }
    return end;
  }
#else
  DEVICE float apply(float score, float scale, u32, u32) const { return scaled(score, scale); }
  template <bool kHidden>
  DEVICE int end_of_run(int key, int end) const { return kHidden ? key : end; }
#endif

  // The first tile, from the one at `key` on, that has a visible key. At or past the end if none has.
  DEVICE int next_tile(int key, const Block& block) const {
    if constexpr (kKeyMask) {
      const int visible = end_of_run<true>(key, block.keys);
      key = visible < block.keys ? visible - u32(visible) % kBlockN : block.keys;
    }
    return key;
  }

  // The keys from `key` up to this need only apply_masks<false>.
  DEVICE int unmasked_until(int key, const Block& block) const {
    return kKeyMask ? end_of_run<false>(key, block.keys) : block.unmasked_keys();
  }
};

// What turns a raw product into a score, for a lane's two rows. In 8 bits it includes the operands' own scales.
struct RowScale {
  float of[2] = {kScale, kScale};

  DEVICE RowScale times(float factor) const { return {{of[0] * factor, of[1] * factor}}; }
};

// Applies the masks to the raw scores of rows [first_row, +16) and keys [first_key, +kBlockN). Only with kCheckBounds
// may some of those keys lie past the end or the causal diagonal, or be touched by a key mask.
template <bool kCheckBounds>
DEVICE void apply_masks(Accumulator<kBlockN>& scores, const Block& block, const MaskView& mask, int first_row,
                        int first_key, RowScale scale = {}) {
  const int row = first_row + lane_index() / 4, key = first_key + lane_index() % 4 * 2;
  if constexpr (kKeyMask && !kCheckBounds) {
    scores.each([&](float& score, int half, int) { score = scaled(score, scale.of[half]); });
#if MASK_IS_BOOL
  } else if constexpr (kKeyMask) {  // A bit for each key takes fewer registers than a load for each column.
    u32 visible[ceil_div(kBlockN, 32)];
    UNROLL for (int i = 0; i < ceil_div(kBlockN, 32); ++i) {
      const int own = first_key + 32 * i + lane_index();
      visible[i] = __ballot_sync(~0u, mask.at(0, own) & own < block.keys) >> lane_index() % 4 * 2;
    }
    scores.each([&](float& score, int half, int column) {
      score = visible[column / 32] >> column % 32 & 1 ? scaled(score, scale.of[half]) : -infinity();
    });
#endif
  } else {
    const auto apply = [&](float& score, int half, int column) {
      score = mask.apply(score, scale.of[half], row + 8 * half, key + column);
      const int end = kCausal ? min(block.keys, row + 8 * half + 1) : block.keys;
      if (kCheckBounds && column >= end - key) score = -infinity();
    };
    if constexpr (HAS_MASK && kCheckBounds && kBlockN > 64) {  // The branches stop ptxas from hoisting loads until it spills.
      UNROLL for (int group = 0; group < scores.kGroups; group += 4) {
        if (first_key + 8 * group < block.keys) scores.each(apply, group, group + 4);
        else scores.each([](float& score, int, int) { score = -infinity(); }, group, group + 4);
      }
    } else {
      scores.each(apply);
    }
  }
}

#include "sparse.cuh"

// The running maximum and sum of a lane's two rows.
//
// P is relative to row_max, which need only be near the true maximum. With kRescaleThreshold it rises only when a score
// passes it by that many powers of two, so that after the first tiles the output is hardly ever rescaled.
// Two options serve operand types whose range is too short for small probabilities. These come out times 2^kMaxOffset,
// and with kPerTileMax relative to their own tile's maximum; their product must then be scaled by `tile_scale`.
template <int kRescaleThreshold, int kMaxOffset = 0, bool kPerTileMax = false>
struct OnlineSoftmax {
  static constexpr float kOffsetGain = 1 << kMaxOffset, kToLog2 = kScaleFirst ? kLog2e : 1;
  static constexpr float kLowest = -3.4028234664e38f;  // finite, so that a row with no visible key gives no NaN
  float row_max[2] = {kLowest, kLowest};               // in base e with kScaleFirst, else in base 2
  float row_sum[2] = {};                               // of this lane's columns
  float correction[2], tile_scale[2] = {1, 1};       // the factors for the output so far, and for this tile's
  float tile_max[2];                                   // this tile's maximum

  // Takes in a tile of masked scores. Returns whether the warp's output must be rescaled.
  DEVICE bool update_max(Accumulator<kBlockN>& scores, RowScale scale = {}) {
    scores.each([&](float& score, int half, int column) {
      tile_max[half] = column ? fmaxf(tile_max[half], score) : score;
    });
    UNROLL for (int half = 0; half < 2; ++half)
      if (!kScaleFirst) tile_max[half] = __fmul_rn(tile_max[half], scale.of[half] * kLog2e);
    const auto exceeds = [&](int half) { return tile_max[half] - row_max[half] > kRescaleThreshold / kToLog2; };
    const bool rising = !kRescaleThreshold || __any_sync(~0u, exceeds(0) | exceeds(1));
    if (!kPerTileMax && !rising) return false;
    UNROLL for (int half = 0; half < 2; ++half) tile_max[half] = warp_reduce_max<4>(tile_max[half]);
    if (rising) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float next = exceeds(half) ? tile_max[half] : row_max[half];
        correction[half] = exp2_fast((row_max[half] - next) * kToLog2);
        row_max[half] = next, row_sum[half] *= correction[half];
      }
    }
    if constexpr (kPerTileMax) {
      UNROLL for (int half = 0; half < 2; ++half) {
        tile_max[half] = fmaxf(tile_max[half], kLowest);
        tile_scale[half] = exp2_fast((tile_max[half] - row_max[half]) * kToLog2);
      }
    }
    return rising;
  }

  DEVICE void rescale(Accumulator<kBlockD>& output) const {
    output.map_pairs([&](float2 pair, int half, int) { return times(pair, correction[half]); });
  }

  // Turns those scores into P, and calls `midway` when half of them are done.
  template <class Midway>
  DEVICE void exponentiate(Accumulator<kBlockN>& scores, RowScale scale, Midway midway) {
    float2 sum[2] = {};
    const auto to_p = [&](float2 pair, int half, int group) {
      const float shift = kPerTileMax ? tile_max[half] : row_max[half];
      const float offset = kMaxOffset ? kMaxOffset - shift : -shift;
      const float2 exponent = kScaleFirst ? times(add(pair, {-shift, -shift}), kLog2e)
                                          : multiply_add(pair, scale.of[half] * kLog2e, offset);
      pair = {exp2_fast(exponent.x), exp2_fast(exponent.y)};
      if constexpr (kScaleFirst && kMaxOffset) pair = times(pair, kOffsetGain);
      sum[half] = group ? add(sum[half], pair) : pair;
      return pair;
    };
    scores.map_pairs(to_p, 0, scores.kGroups / 2);
    midway();
    scores.map_pairs(to_p, scores.kGroups / 2);
    UNROLL for (int half = 0; half < 2; ++half)
      row_sum[half] = fmaf(sum[half].x + sum[half].y, tile_scale[half], row_sum[half]);
  }
  DEVICE void exponentiate(Accumulator<kBlockN>& scores, RowScale scale = {}) { exponentiate(scores, scale, [] {}); }

  // What normalises a row whose probabilities add up to `sum`.
  DEVICE float normaliser(int half, float sum) const {
    // Past 2^24 the folded scale's rounding moves P out of its type's range. That must not pass for a result.
    const bool too_large = !kScaleFirst && fabsf(row_max[half]) > 0x1p24f && row_max[half] != kLowest;
    return too_large ? 0 * infinity() : sum == 0 ? 0 : 1 / sum;
  }

  // Normalises the block's rows [local_row, +16) and writes them. Callers work `block` out afresh, so that it
  // holds no registers through the main loop.
  DEVICE void store(Accumulator<kBlockD>& output, const Block& block, int local_row, Out* out, float* lse) const {
    const int first_row = block.first_row + local_row, lane = read_thread_index() % 32, quad_lane = lane % 4;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane / 4 + 8 * half;
      const float sum = warp_reduce_sum<4>(row_sum[half]), factor = normaliser(half, sum);
      Out* target = out + block.q_offset(row) + block.first_column;
      const int columns = row < block.queries ? kHeadDim - block.first_column : 0;
      store_row(output, half, factor, target, columns, quad_lane);
      if (kPartial && row < block.queries && quad_lane == 0 && block.first_column == 0) {
        const i64 at = (i64(block.batch) * kHeads + block.head) * block.queries + row;
        if constexpr (kSplitLse) reinterpret_cast<float2*>(lse)[at] = {row_max[half], logf(sum / kOffsetGain)};
        else lse[at] = row_max[half] * (kToLog2 / kLog2e) + logf(sum / kOffsetGain);
      }
    }
  }
};
