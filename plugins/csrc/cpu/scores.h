// What attention's forward and backward passes must agree on: the scale, and what a mask adds to the scores.
#pragma once

#include "cpu/vector.h"

namespace trt_attn {
namespace {

inline float ScaleOf(const FlashAttention& op, int64_t head_dim) {
  return op.scale ? op.scale : static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim)));
}

// Whether an lse is [batch, heads, queries, 2]: each row's largest score, and the log-sum-exp of its scores less that.
inline bool IsSplit(const Tensor& lse) { return lse.shape.size() == 4; }

// One head's mask.
class MaskRows {
 public:
  MaskRows(const Tensor& mask, int64_t batch, int64_t head) : mask_(mask) {
    int64_t stride = 1;
    for (int axis = 3, own = static_cast<int>(mask.shape.size()) - 1; own >= 0; --axis, --own) {
      if (mask.shape[own] != 1) step_[axis] = stride;
      stride *= mask.shape[own];
    }
    origin_ = batch * step_[0] + head * step_[1];
  }

  bool VariesByQuery() const { return step_[2] != 0; }

  // What to add to a query's scores for those keys.
  void Read(int64_t query, int64_t first_key, int64_t keys, float* row) const {
    const int64_t start = origin_ + query * step_[2] + first_key * step_[3], count = step_[3] ? keys : 1;
    const char* visible = At(mask_, start);
    if (mask_.dtype != DType::kBool) ReadRow(mask_, start, count, row);
    else for (int64_t key = 0; key < count; ++key) row[key] = visible[key] ? 0.f : -INFINITY;
    std::fill(row + count, row + keys, row[0]);
  }

 private:
  const Tensor& mask_;
  int64_t origin_, step_[4] = {};  // 0 along the axes that broadcast
};

}  // namespace
}  // namespace trt_attn
