#include "cpu/key_summaries.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#define TRT_ATTN_LANES 4
#include "cpu/scores.h"

namespace trt_attn {
namespace {

constexpr int64_t kBlock = SparseAttention::kBlock;
constexpr int64_t kPartialSums = 16;

// The mean of one head's block of tokens, added in the order of the reference's block_means.
std::vector<float> BlockMean(const Tensor& x, int64_t batch, int64_t block, int64_t head) {
  const int64_t tokens = x.shape[1], heads = x.shape[2], dim = x.shape[3];
  std::vector<float> sums(kPartialSums * dim), row(dim), mean(dim);
  for (int64_t token = block * kBlock; token < std::min(tokens, (block + 1) * kBlock); ++token) {
    ReadRow(x, ((batch * tokens + token) * heads + head) * dim, dim, row.data());
    float* sum = &sums[token % kPartialSums * dim];
    for (int64_t d = 0; d < dim; ++d) sum[d] += row[d];
  }
  for (int64_t part = 0; part < kPartialSums; ++part)
    for (int64_t d = 0; d < dim; ++d) mean[d] += sums[part * dim + d];
  for (float& value : mean) value /= kBlock;
  return mean;
}

void RoundTo(DType dtype, const std::vector<float>& values, float* rounded) {
  std::vector<float> storage(values.size());
  const Tensor narrow{dtype, {}, storage.data()};
  WriteRow(narrow, 0, values.size(), values.data());
  ReadRow(narrow, 0, values.size(), rounded);
}

// Sets `visible` for the keys that any query of one head can see.
void MarkVisible(const FlashAttention& op, const Tensors& inputs, int64_t batch, int64_t head, char* visible) {
  const int64_t queries = inputs[0].shape[1], keys = inputs[1].shape[1];
  const auto seen_by = [&](int64_t query) { return op.causal ? std::min(keys, query + 1) : keys; };
  if (inputs.size() < 4) {
    std::fill_n(visible, seen_by(queries - 1), 1);
    return;
  }
  const MaskRows mask(inputs[3], batch, head);
  std::vector<float> bias(keys);
  for (int64_t query = mask.VariesByQuery() ? 0 : queries - 1; query < queries; ++query) {
    mask.Read(query, 0, keys, bias.data());
    for (int64_t key = 0; key < seen_by(query); ++key) visible[key] |= bias[key] != -INFINITY;
  }
}

}  // namespace

VisibleKeys::VisibleKeys(const FlashAttention& op, const Tensors& inputs, const ParallelFor& parallel) {
  const Tensor& k = inputs[1];
  const int64_t batch = k.shape[0], keys = k.shape[1], kv_heads = k.shape[2], dim = k.shape[3];
  const int64_t group = inputs[0].shape[2] / kv_heads;
  visible.resize(batch * kv_heads * keys);
  mean.resize(batch * kv_heads * dim);
  if (keys == 0 || inputs[0].shape[1] == 0) return;
  parallel(batch * kv_heads, [&](size_t index) {
    const int64_t sample = index / kv_heads, kv_head = index % kv_heads;
    char* is_visible = &visible[index * keys];
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head)
      MarkVisible(op, inputs, sample, head, is_visible);
    std::vector<double> sum(dim);
    std::vector<float> row(dim);
    int64_t count = 0;
    for (int64_t key = 0; key < keys; ++key) {
      if (!is_visible[key]) continue;
      ReadRow(k, ((sample * keys + key) * kv_heads + kv_head) * dim, dim, row.data());
      for (int64_t d = 0; d < dim; ++d) sum[d] += row[d];
      ++count;
    }
    for (int64_t d = 0; d < dim; ++d) mean[index * dim + d] = sum[d] / std::max<int64_t>(count, 1);
  });
}

BlockChoice::BlockChoice(const FlashAttention& op, const Tensors& inputs, const float* sparsity,
                         const ParallelFor& parallel) {
  const Tensor &q = inputs[0], &k = inputs[1], &v = inputs[2];
  const int64_t batch = q.shape[0], queries = q.shape[1], heads = q.shape[2], dim = q.shape[3];
  const int64_t keys = k.shape[1], kv_heads = k.shape[2];
  tiles = CeilDiv(queries, kBlock);
  blocks = CeilDiv(keys, kBlock);
  plain.resize(batch * blocks);
  shown.resize(batch * blocks);
  skipped.resize(batch * heads * tiles * blocks);
  k_means.resize(batch * blocks * kv_heads * dim);
  v_means.resize(k_means.size());
  std::vector<float> scoring_means(k_means.size());  // K's in bf16, as [batch, kv_heads, head_dim, blocks]

  parallel(batch * blocks, [&](size_t index) {
    const int64_t sample = index / blocks, block = index % blocks, count = std::min(kBlock, keys - block * kBlock);
    float bias[kBlock] = {};
    if (inputs.size() == 4) MaskRows(inputs[3], sample, 0).Read(0, block * kBlock, count, bias);
    plain[index] = std::count(bias, bias + count, 0.f) == kBlock;
    shown[index] = std::count(bias, bias + count, -INFINITY) < count;
    std::vector<float> in_bf16(dim);
    for (int64_t head = 0; plain[index] && head < kv_heads; ++head) {
      const std::vector<float> k_mean = BlockMean(k, sample, block, head);
      RoundTo(k.dtype, k_mean, &k_means[(index * kv_heads + head) * dim]);
      RoundTo(v.dtype, BlockMean(v, sample, block, head), &v_means[(index * kv_heads + head) * dim]);
      RoundTo(DType::kBf16, k_mean, in_bf16.data());
      for (int64_t d = 0; d < dim; ++d) scoring_means[((sample * kv_heads + head) * dim + d) * blocks + block] = in_bf16[d];
    }
  });

  const float share = sparsity[0], text_start = sparsity[1], text_end = sparsity[2];
  const auto holds_text = [&](int64_t block) {
    return block * kBlock < text_end && (block + 1) * kBlock > text_start && text_start < text_end;
  };
  parallel(batch * heads * tiles, [&](size_t index) {
    const int64_t tile = index % tiles, head = index / tiles % heads, sample = index / tiles / heads;
    if (blocks == 0 || (queries == keys && holds_text(tile))) return;
    std::vector<float> q_mean(dim), scores(blocks);
    RoundTo(DType::kBf16, BlockMean(q, sample, tile, head), q_mean.data());
    const float* means = &scoring_means[(sample * kv_heads + head / (heads / kv_heads)) * dim * blocks];
    for (int64_t d = 0; d < dim; ++d)
      for (int64_t block = 0; block < blocks; ++block) scores[block] += q_mean[d] * means[d * blocks + block];

    std::vector<std::pair<float, int64_t>> candidates;
    for (int64_t block = 0; block < blocks; ++block)
      if (plain[sample * blocks + block] && !holds_text(block) && std::abs(tile - block) > 1 && !std::isnan(scores[block]))
        candidates.emplace_back(op.scale < 0 ? -scores[block] : scores[block], block);
    const float shown_blocks = std::count(&shown[sample * blocks], &shown[sample * blocks] + blocks, 1);
    const size_t count = std::min<float>(candidates.size(), std::floor(share * shown_blocks));
    std::nth_element(candidates.begin(), candidates.begin() + count, candidates.end());
    for (size_t rank = 0; rank < count; ++rank) skipped[index * blocks + candidates[rank].second] = 1;
  });
}

}  // namespace trt_attn
