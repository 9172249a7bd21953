// FusedQKNormRope's backward pass on the CPU, for one stream. With n = x / rms(x), and g the incoming gradient rotated back:
//
//   d_weight += g * n    dx = (g * weight - n * mean(g * weight * n)) / rms(x)
//
// A task takes the tokens that share a row of d_weights.
#pragma once

#include "cpu/rope_tables.h"
#include "cpu/vector.h"

namespace trt_attn {
namespace {

inline void RotateBack(const float* __restrict dy, const float* cos, const float* sin, int64_t pairs, int64_t dim,
                       bool half, float* __restrict g) {
  const auto rotate = [=](int64_t pair, int64_t a, int64_t b) {
    g[a] = dy[a] * cos[pair] + dy[b] * sin[pair], g[b] = dy[b] * cos[pair] - dy[a] * sin[pair];
  };
  if (half) for (int64_t pair = 0; pair < pairs; ++pair) rotate(pair, pair, pair + pairs);
  else for (int64_t pair = 0; pair < pairs; ++pair) rotate(pair, 2 * pair, 2 * pair + 1);
  std::copy(dy + 2 * pairs, dy + dim, g + 2 * pairs);
}

// For channels that share a norm. It turns g into dx.
inline void NormBackward(const float* __restrict x, const std::vector<float>& weights, float eps, float* __restrict g,
                         float* __restrict d_weight) {
  const int64_t size = weights.size();
  const float *weight = weights.data(), factor = 1 / std::sqrt(Dot(x, x, size) / size + eps);
  for (int64_t i = 0; i < size; ++i) d_weight[i] += g[i] * (x[i] * factor), g[i] *= weight[i];
  const float mean = Dot(g, x, size) * factor / size;
  for (int64_t i = 0; i < size; ++i) g[i] = (g[i] - x[i] * factor * mean) * factor;
}

void NormRopeBackward(const QKNormRopeBackward& op, const Tensors& inputs, const Tensors& outputs,
                      const ParallelFor& parallel) {
  const Tensor &packed = inputs[0], &d_packed = outputs[0];
  const int64_t dim = op.head_dim, tokens = packed.shape[1], all_tokens = inputs[5].shape[1];
  const int64_t widths[] = {op.num_heads * dim, op.KvHeads() * dim}, normed = widths[0] + widths[1];
  const int64_t chunks = CeilDiv(tokens, op.kChunkTokens), widest = RoundUp(std::max(widths[0], widths[1]), 16);
  const RopeTables tables(op, inputs);
  const bool half = op.rope == "half";
  std::vector<float> weights[2];
  for (int part : {0, 1}) {
    weights[part].resize(inputs[1 + part].shape[0]);
    ReadRow(inputs[1 + part], 0, weights[part].size(), weights[part].data());
  }

  parallel(packed.shape[0] * chunks, [&](size_t index) {
    const int64_t batch = index / chunks, first = index % chunks * op.kChunkTokens;
    float *x = Scratch(3 * widest), *dy = x + widest, *g = dy + widest;
    float* d_weights = static_cast<float*>(outputs[1].data) + index * normed;
    std::fill_n(d_weights, normed, 0.f);
    for (int64_t token = first; token < std::min(tokens, first + op.kChunkTokens); ++token) {
      const int64_t place = op.text ? token : all_tokens - tokens + token;
      const int64_t row = batch * tokens + token, joint_row = batch * all_tokens + place;
      for (int part : {0, 1}) {
        const int64_t width = widths[part], column = part * widths[0];
        ReadRow(packed, row * packed.shape[2] + column, width, x);
        ReadRow(inputs[5 + part], joint_row * width, width, dy);
        for (int64_t i = 0, head = 0; i < width; i += dim, ++head) {
          const int64_t angles = tables.Offset(batch, place, head);
          RotateBack(dy + i, tables.cos + angles, tables.sin + angles, tables.pairs, dim, half, g + i);
        }
        for (int64_t i = 0; i < width; i += weights[part].size())
          NormBackward(x + i, weights[part], op.eps, g + i, d_weights + column + i);
        WriteRow(d_packed, row * d_packed.shape[2] + column, width, g);
      }
      std::memcpy(At(d_packed, row * d_packed.shape[2] + normed), At(inputs[7], joint_row * widths[1]),
                  widths[1] * SizeOf(packed.dtype));
    }
  });
}

}  // namespace
}  // namespace trt_attn
