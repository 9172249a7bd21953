// FusedQKNormRope's cos and sin on the CPU: [tokens, pairs], or [samples or 1, tokens, heads or 1, pairs].
#pragma once

#include "core/contract.h"

namespace trt_attn {
namespace {

struct RopeTables {
  const float *cos, *sin;
  int64_t pairs;  // that rotate, at the start of each head
  int64_t head_stride = 0, token_stride = 0, sample_stride = 0;

  RopeTables(const FusedQKNormRope& op, const Tensors& inputs)
      : cos(static_cast<const float*>(inputs[3].data)), sin(static_cast<const float*>(inputs[4].data)),
        pairs(op.rope == "none" ? 0 : inputs[3].shape.back()), token_stride(pairs) {
    const Shape& shape = inputs[3].shape;
    if (shape.size() != 4) return;
    head_stride = shape[2] == 1 ? 0 : pairs;
    token_stride = shape[2] * pairs;
    sample_stride = shape[0] == 1 ? 0 : shape[1] * token_stride;
  }

  int64_t Offset(int64_t sample, int64_t token, int64_t head) const {
    return sample * sample_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace
}  // namespace trt_attn
