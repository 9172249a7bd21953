// Writes a row of the Choices of key_blocks.cuh, by the rule in ops/sparse_attention.py. A block takes 128 queries.
//
// Each thread scores some blocks of keys. One warp then finds the score below which blocks are skipped, bit by bit.
#include "key_rows.cuh"

// A block's rank is its score, as an integer in the same order, or one of these if it is no candidate.
constexpr u32 kPlain = ~2u, kMasked = ~1u, kHidden = ~0u;

struct Shared {
  u32 ranks[kMostKeys / kKeyBlock];  // add_across_threads borrows this
  alignas(16) float q_mean[kPaddedDim];
};
static_assert(sizeof(Shared) == kSharedBytes && sizeof(Shared::ranks) >= 32 * kThreads);

DEVICE float mean_in_bf16(float sum) { return unpack<bf16>(pack<bf16>(sum * (1.f / kKeyBlock), 0)).x; }

DEVICE u32 rank_of(const KeyBlock& block, const float* q_mean) {
  float score = 0;
  _Pragma("unroll 8") for (int channel = 0; channel < kHeadDim; channel += 4) {
    Elements<float, 4> query, key;
    query.load(q_mean + channel), key.load(block.k_sum + channel);
    UNROLL for (int c = 0; c < 4; ++c) score = __fadd_rn(score, __fmul_rn(query.get(c), mean_in_bf16(key.get(c))));
  }
  const u32 bits = __float_as_uint(score), ordered = bits ^ (bits >> 31 ? ~0u : 1u << 31);
  return fabsf(score) <= infinity() ? kNegativeScale ? ~ordered : ordered : kPlain;
}

// By one warp. `share` is the op's T.
DEVICE void write_choices(const u32* ranks, int keys, float share, Choices* row) {
  const int blocks = block_count(keys), lane = threadIdx.x;
  const auto rank = [&](int block) { return block < blocks ? ranks[block] : kHidden; };
  const auto count_below = [&](u32 bound) {
    int count = 0;
    _Pragma("unroll 4") for (int first = 0; first < blocks; first += 32)
      count += __popc(__ballot_sync(~0u, rank(first + lane) < bound));
    return count;
  };
  const float most = share * count_below(kHidden);
  u32 bound = 0;  // the highest with no more than that many ranks below it
  _Pragma("unroll 1") for (u32 bit = most >= 1 ? 1u << 31 : 0; bit; bit /= 2)
    if (count_below(bound | bit) <= most) bound |= bit;

  int taken = count_below(bound);
  u64 has_skipped = 0;  // a bit for each tile of means
  _Pragma("unroll 1") for (u32 word = 0; word < choices_per_row(keys); ++word) {
    const int tile = 32 * word + lane;
    const u32 own = rank(tile), ties = __ballot_sync(~0u, own == bound);
    const bool fits = taken + __popc(ties << (31 - lane)) <= most;
    const bool skip = own < kPlain && (own < bound || (own == bound && fits));
    taken += __popc(ties);
    const u32 skipped = __ballot_sync(~0u, skip);
    if (skipped) has_skipped |= u64(1) << word / 4;
    const bool visit = tile < blocks ? own != kHidden && !skip : tile >= tile_count(keys) || has_skipped >> (tile - blocks) & 1;
    const Choices choices{__ballot_sync(~0u, visit), __ballot_sync(~0u, own <= kPlain && !skip), skipped, 0};
    if (lane == 0) row[word] = choices;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(ATTENTION_INPUTS KEY_BLOCKS_INPUT int queries, int keys, MASK_SHAPE Choices* __restrict__ choices) {
  extern __shared__ Shared shared[];
  const u32 tiles = block_count(queries), blocks = block_count(keys);
  const int tile = blockIdx.x % tiles, head = blockIdx.x / tiles % kHeads, batch = blockIdx.x / tiles / kHeads;

  Rows rows;
  float sums[8];
  const T* first_row = q + ((i64(batch) * queries + tile * kKeyBlock) * kHeads + head) * kHeadDim;
  load_rows<kHeads * kHeadDim>(rows, first_row, TokenBits(queries - tile * kKeyBlock));
  add_rows(rows, sums);
  if (first_token() == 0) {
    UNROLL for (int c = 0; c < 8; ++c) shared->q_mean[threadIdx.x * 8 + c] = mean_in_bf16(sums[c]);
  }
  __syncthreads();  // the mean is visible, and `ranks` is free

  const float text_start = sparsity[1], text_end = sparsity[2];
  const auto is_text = [&](int block) {
    return block * kKeyBlock < text_end && (block + 1) * kKeyBlock > text_start && text_start < text_end;
  };
  const bool is_dense = queries == keys && is_text(tile);
  key_blocks += (i64(batch) * kKvHeads + head / (kHeads / kKvHeads)) * blocks;
  _Pragma("unroll 1") for (int index = threadIdx.x; index < blocks; index += kThreads) {
    const KeyBlock& block = key_blocks[index];
    const bool is_kept = is_dense || is_text(index) || (index >= tile - 1 && index <= tile + 1);
    if (!block.is_plain) shared->ranks[index] = TokenBits(block.visible).count() ? kMasked : kHidden;
    else shared->ranks[index] = is_kept ? kPlain : rank_of(block, shared->q_mean);
  }
  __syncthreads();
  if (threadIdx.x < 32) write_choices(shared->ranks, keys, sparsity[0], choices + u64(blockIdx.x) * choices_per_row(keys));
}
