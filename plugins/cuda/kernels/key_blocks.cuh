// What key_blocks.cu finds out about each 128 keys. There is a KeyBlock for each sample, K/V head and block, in that order.
#pragma once

#include "numbers.cuh"

constexpr int kKeyBlock = 128, kPaddedDim = round_up(kHeadDim, 32);

struct alignas(128) KeyBlock {
  float k_sum[kPaddedDim];  // over the visible keys
  uint4 visible;            // a bit for each key that some query can see
};
