// Attention in 8 bits, sparse, or both. It goes through the keys in blocks of 128, for tiles of 128 queries.
//
// The 8-bit operands are rounded and then multiplied in fp32, so they show a GPU's error and gain no speed.
// A task loads a block only if one of its tiles computes it. The means of the skipped blocks follow as further keys.
#pragma once

#include "cpu/attention.h"
#include "cpu/eight_bit.h"

namespace trt_attn {
namespace {

constexpr int64_t kBlock = SparseAttention::kBlock;
constexpr int64_t kMostTiles = 6;  // of a task
static_assert(kBlock <= kKeys);

class BlockTask : AttentionTask {
 public:
  // `centre` is null unless the op rounds to 8 bits, and `choice` unless it is sparse.
  BlockTask(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, int64_t batch, int64_t head,
            int64_t first_query, int64_t end_query, const VisibleKeys* centre, const BlockChoice* choice)
      : AttentionTask(op, inputs, outputs, batch, head, first_query, end_query, kBlock), choice_(choice),
        format_(op.precision == "int8" ? kInt8 : kE4m3), tiles_(CeilDiv(end_ - first_, kBlock)),
        mean_(centre ? centre->mean.data() + (batch * kv_heads_ + kv_head_) * dim_ : nullptr),
        visible_(centre ? centre->visible.data() + (batch * kv_heads_ + kv_head_) * keys_ : nullptr) {}

  void Run() {
    const float scale = ScaleOf(op_, dim_);
    float lowered_by[kMostTiles * kBlock] = {};  // What centring K takes from each query's scores.
    LoadQueries([&](int64_t query, float* row) {
      if (!mean_) return;
      double dot = 0;
      for (int64_t d = 0; d < dim_; ++d) dot += static_cast<double>(row[d]) * mean_[d];
      lowered_by[query] = scale * dot;
      RoundScaled(format_, row, dim_);
    });
    const int64_t visible = op_.causal ? std::min(keys_, end_) : keys_;
    for (int64_t block = 0; block * kBlock < visible; ++block) AttendToBlock(block);
    for (int64_t first = 0; choice_ && first < choice_->blocks; first += kBlock) AttendToMeans(first);
    for (int64_t i = 0; i < end_ - first_; ++i) peak_[Slot(i) / kPanel][Slot(i) % kPanel] += lowered_by[i];
    StoreOutputs();
  }

 private:
  // For each block of keys, whether one of the task's tiles skips it.
  const char* Skipped(int64_t tile) const {
    return &choice_->skipped[((batch_ * heads_ + head_) * choice_->tiles + first_ / kBlock + tile) * choice_->blocks];
  }

  void AttendToBlock(int64_t block) {
    const int64_t first_key = block * kBlock, keys = std::min(kBlock, keys_ - first_key);
    if (choice_ && !choice_->shown[batch_ * choice_->blocks + block]) return;
    const bool is_masked = !choice_ || !choice_->plain[batch_ * choice_->blocks + block];
    bool is_loaded = false;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      if ((choice_ && Skipped(tile)[block]) || (op_.causal && first_key > first_ + tile * kBlock)) continue;
      if (!is_loaded) LoadRounded(inputs_[1], inputs_[2], first_key, keys, visible_);
      is_loaded = true;
      Attend(tile, keys, [&](int64_t first_query, int64_t queries) {
        if (is_masked) Mask(first_query, queries, first_key, keys);
      });
    }
  }

  // A skipped block counts as 128 keys that equal its mean. The means of the other blocks are hidden.
  void AttendToMeans(int64_t first_block) {
    const int64_t count = std::min(kBlock, choice_->blocks - first_block);
    const Shape shape{inputs_[1].shape[0], choice_->blocks, kv_heads_, dim_};
    const Tensor k{DType::kFp32, shape, const_cast<float*>(choice_->k_means.data())};
    const Tensor v{DType::kFp32, shape, const_cast<float*>(choice_->v_means.data())};
    LoadRounded(k, v, first_block, count, &choice_->plain[batch_ * choice_->blocks]);
    const float log_block = std::log(static_cast<float>(kBlock));
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const char* skipped = Skipped(tile) + first_block;
      if (!std::memchr(skipped, 1, count)) continue;
      Attend(tile, count, [&](int64_t, int64_t) {
        for (int64_t key = 0; key < count; ++key)
          for (Vec& scores : scores_[key].v) scores = skipped[key] ? scores + log_block : Splat(-INFINITY);
      });
    }
  }

  // `used` says for each of the tensors' tokens whether it counts. Only 8-bit attention reads it.
  void LoadRounded(const Tensor& k, const Tensor& v, int64_t first_key, int64_t keys, const char* used) {
    if (!mean_) return LoadKeys(k, v, first_key, keys, [](bool, int64_t, float*) {});
    LoadKeys(k, v, first_key, keys, [&](bool is_k, int64_t key, float* row) {
      if (!used[key]) std::memset(row, 0, dim_ * sizeof(float));
      else if (is_k)
        for (int64_t d = 0; d < dim_; ++d) row[d] -= mean_[d];
    });
    const int64_t loaded = RoundUp(keys, kRows);
    RoundScaled(format_, k_, loaded * padded_dim_);
    RoundScaled(kE4m3, v_, loaded * kRows, padded_dim_ / kRows, kStripKeys * kRows);
  }

  // Takes a tile through the loaded keys. `adjust(first_query, queries)` changes a panel's scores.
  template <class Adjust>
  void Attend(int64_t tile, int64_t keys, Adjust adjust) {
    const int64_t end = std::min(end_ - first_, (tile + 1) * kBlock);
    for (int64_t i = tile * kBlock; i < end; i += kPanel) {
      const int64_t panel = Slot(i) / kPanel, queries = std::min<int64_t>(kPanel, end - i);
      const auto adjust_panel = [&] { adjust(first_ + i, queries); };
      if (queries > 2 * kLanes) AttendPanel<3>(panel, keys, adjust_panel);
      else if (queries > kLanes) AttendPanel<2>(panel, keys, adjust_panel);
      else AttendPanel<1>(panel, keys, adjust_panel);
    }
  }

  // A tile is not a whole number of panels, so its last panel uses only kCount vectors.
  template <int kCount, class Adjust>
  void AttendPanel(int64_t panel, int64_t keys, Adjust adjust) {
    for (int64_t key = 0; key < keys; key += kRows)
      Multiply<false, kCount>(k_ + key * padded_dim_, q_ + panel * padded_dim_, dim_, scores_ + key);
    adjust();
    const Row keep = OnlineSoftmax<kCount>(scores_, keys, peak_[panel], total_[panel]);
    for (int j = 0; mean_ && j < kCount; ++j) RoundWeights(j, keys);
    for (int64_t d = 0; d < dim_; d += kRows)
      Multiply<true, kCount>(v_ + d * kStripKeys, scores_, keys, out_ + panel * padded_dim_ + d, &keep);
  }

  // Rounds one vector of queries' weights to e4m3, scaled so that each query's largest is 256.
  void RoundWeights(int j, int64_t keys) {
    Vec largest = Splat(1e-36f);  // below any weight but 0
    for (int64_t key = 0; key < keys; ++key) largest = Max(scores_[key].v[j], largest);
    const Vec factor = 256.f / largest, scale = largest / 256.f;
    for (int64_t key = 0; key < keys; ++key) scores_[key].v[j] = RoundTo(kE4m3, scores_[key].v[j] * factor) * scale;
  }

  const BlockChoice* const choice_;
  const Format format_;  // of Q and K
  const int64_t tiles_;
  const float* const mean_;
  const char* const visible_;
};

void BlockAttention(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
                    const VisibleKeys* centre, const BlockChoice* choice) {
  EachRun(inputs[0].shape, kBlock, 1, kMostTiles, parallel, [&](int64_t sample, int64_t head, int64_t first, int64_t end) {
    BlockTask(op, inputs, outputs, sample, head, first, end, centre, choice).Run();
  });
}

}  // namespace
}  // namespace trt_attn
