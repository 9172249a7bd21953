// AttentionDelta on the CPU: the dot product of each row of the output with its gradient.
#pragma once

#include "cpu/vector.h"

namespace trt_attn {
namespace {

void Delta(const AttentionDelta&, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  constexpr int64_t kTokensAtOnce = 256;
  const int64_t queries = inputs[0].shape[1], heads = inputs[0].shape[2], dim = inputs[0].shape[3];
  const int64_t tokens = inputs[0].shape[0] * queries, padded = RoundUp(dim, 16);
  parallel(CeilDiv(tokens, kTokensAtOnce), [&](size_t index) {
    float *out = Scratch(2 * padded), *d_out = out + padded;
    for (int64_t token = index * kTokensAtOnce; token < std::min<int64_t>(tokens, (index + 1) * kTokensAtOnce); ++token)
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t start = (token * heads + head) * dim;
        ReadRow(inputs[0], start, dim, out), ReadRow(inputs[1], start, dim, d_out);
        static_cast<float*>(outputs[0].data)[(token / queries * heads + head) * queries + token % queries] =
            Dot(out, d_out, dim);
      }
  });
}

}  // namespace
}  // namespace trt_attn
