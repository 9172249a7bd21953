// What key_blocks.cu finds out about each 128 keys. There is a KeyBlock for each sample, K/V head and block, in that order.
//
// In sparse attention the means of the blocks are further keys, which start at the first multiple of 128 past the real
// ones. So there are tiles of keys, and then tiles of means. ops/sparse_attention.py defines the arithmetic.
#pragma once

#include "numbers.cuh"

constexpr int kKeyBlock = 128, kPaddedDim = round_up(kHeadDim, 32);

struct alignas(128) KeyBlock {
#if IS_SPARSE
  T k_mean[kPaddedDim], v_mean[kPaddedDim];  // zero unless the block is plain
#endif
  float k_sum[kPaddedDim];  // over the visible keys
  uint4 visible;            // a bit for each key that some query can see
#if IS_SPARSE
  u32 is_plain;  // whether it has 128 keys, and the mask leaves them alone
#endif
};

DEVICE int block_count(int keys) { return (u32(keys) + kKeyBlock - 1) / kKeyBlock; }
DEVICE int tile_count(int keys) { return block_count(keys) + (IS_SPARSE ? block_count(block_count(keys)) : 0); }

// What choose_blocks.cu decided for a tile of 128 queries, with a bit for each of 32 tiles of keys or of means.
// There is a row of these for each sample, head and tile of queries.
struct alignas(16) Choices {
  u32 visited;  // also set past the last tile, so that a search ends
  u32 plain;    // visited, and needs no mask
  u32 skipped;  // the blocks that count through their means
  u32 unused;
};

// A tile of means reads four Choices.
DEVICE u32 choices_per_row(int keys) { return 4 * block_count(tile_count(keys) + 1); }
