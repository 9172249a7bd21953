// The attributes of the ops in trt_attn/ops/backward/ and split_lse.py. Only PyTorch runs them, and it has checked their
// tensors.
#pragma once

#include "core/contract.h"

namespace trt_attn {

// (q, k, v, mask) -> (out, lse), with two terms of lse for each row
struct FlashAttentionSplitLse : FlashAttention {
  static constexpr const char* kName = "FlashAttentionSplitLse";
  static constexpr size_t kOutputs = 2;
};

// (out, d_out) -> delta
struct AttentionDelta {
  static constexpr const char* kName = "AttentionDelta";
  static constexpr size_t kOutputs = 1;

  template <class F>
  void Fields(F&&) {}
};

// (q, k, v, d_out, lse, delta [, mask]) -> (dq, dk, dv). With an additive mask, lse has two terms for each row.
struct FlashAttentionBackward : FlashAttention {
  static constexpr const char* kName = "FlashAttentionBackward";
  static constexpr size_t kOutputs = 3;
};

// (qkv, q_weight, k_weight, cos, sin, dq, dk, dv) -> (d_qkv, d_weights)
struct QKNormRopeBackward : FusedQKNormRope {
  static constexpr const char* kName = "QKNormRopeBackward";
  static constexpr size_t kOutputs = 2;
  static constexpr int64_t kChunkTokens = 16;  // that share a row of d_weights

  int64_t text = 0;

  template <class F>
  void Fields(F&& field) {
    FusedQKNormRope::Fields(field), field("text", text);
  }
};

template <class F>
void ForEachTorchOnlyOp(F&& visit) {
  visit(FlashAttentionSplitLse{});
  visit(AttentionDelta{});
  visit(FlashAttentionBackward{});
  visit(QKNormRopeBackward{});
}

}  // namespace trt_attn
