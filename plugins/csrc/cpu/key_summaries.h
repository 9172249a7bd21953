// What 8-bit and sparse attention learn about the keys before their main loop. One build of it serves every
// instruction set, since it reads each token only once.
#pragma once

#include "cpu/parallel.h"
#include "core/contract.h"

namespace trt_attn {

// For 8-bit attention, as in trt_attn/ops/eight_bit.py.
struct VisibleKeys {
  VisibleKeys(const FlashAttention& op, const Tensors& inputs, const ParallelFor& parallel);

  std::vector<char> visible;  // [batch, kv_heads, keys]: whether any query can see the key
  std::vector<float> mean;    // [batch, kv_heads, head_dim], of the visible keys
};

// For sparse attention, as in trt_attn/ops/sparse_attention.py.
struct BlockChoice {
  // `inputs` are those of dense attention, and `sparsity` has the three numbers of the op's input.
  BlockChoice(const FlashAttention& op, const Tensors& inputs, const float* sparsity, const ParallelFor& parallel);

  int64_t tiles, blocks;
  std::vector<char> plain, shown;       // [batch, blocks]: whole and left alone by the mask; not wholly hidden
  std::vector<char> skipped;            // [batch, heads, tiles, blocks]
  std::vector<float> k_means, v_means;  // [batch, blocks, kv_heads, head_dim], rounded to the inputs' dtype
};

}  // namespace trt_attn
