// AttentionMerge on the CPU. A task takes a run of rows, each one head of one query, and adds the partials in order.
#pragma once

#include "cpu/vector.h"

namespace trt_attn {
namespace {

constexpr int64_t kMergedRowsPerTask = 512;

void Merge(const AttentionMerge& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  const Shape& shape = inputs[0].shape;
  const int64_t queries = shape[1], heads = shape[2], dim = shape[3], rows = shape[0] * queries * heads;
  const auto floats = [&](size_t input) { return static_cast<const float*>(inputs[input].data); };

  parallel(CeilDiv(rows, kMergedRowsPerTask), [&](size_t index) {
    float* sums = Scratch(dim);
    const int64_t first = index * kMergedRowsPerTask;
    for (int64_t row = first; row < std::min(rows, first + kMergedRowsPerTask); ++row) {
      const int64_t token = row / heads, at = (token / queries * heads + row % heads) * queries + token % queries;
      float peak = -INFINITY, total = 0;
      for (size_t p = 0; p < inputs.size(); p += 2) peak = std::max(peak, floats(p + 1)[at]);
      std::fill_n(sums, dim, 0.f);
      for (size_t p = 0; p < inputs.size(); p += 2) {
        const float lse = floats(p + 1)[at], *part = floats(p) + row * dim;
        if (lse == -INFINITY) continue;  // A partial with no visible key may hold anything.
        const float weight = std::exp(lse - peak);
        total += weight;
        for (int64_t d = 0; d < dim; ++d) sums[d] += weight * part[d];
      }
      if (total != 0)
        for (int64_t d = 0; d < dim; ++d) sums[d] /= total;
      WriteRow(outputs[0], row * dim, dim, sums);
      if (op.partial) static_cast<float*>(outputs[1].data)[at] = peak + std::log(total);
    }
  });
}

}  // namespace
}  // namespace trt_attn
