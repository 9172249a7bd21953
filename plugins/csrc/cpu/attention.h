// FlashAttention on the CPU.
//
// Everything is transposed, so that a vector's lanes are different queries: scores^T = K Q^T and out^T += V^T P^T.
// K and V are then only ever broadcast, one kernel serves both products, and the softmax needs no sum across lanes.
//
// A task takes a run of panels, of kPanel queries each, of one head through all keys, kKeys at a time. A panel's
// Q, scores and output stay in L1 while the key tile streams from L2. A query's sums run in the same order wherever
// it sits, and each tile's are added up apart, so rounding error grows with the number of tiles, not of keys.
#pragma once

#include "cpu/scores.h"

namespace trt_attn {
namespace {

constexpr int kVecs = 3, kRows = 4;  // 12 accumulators and 4 operands fill 16 vector registers
constexpr int kPanel = kVecs * kLanes;
constexpr int64_t kKeys = 192;
constexpr int64_t kStripKeys = kKeys + 4;  // V's strips would otherwise share a cache set
constexpr int64_t kFewestPanels = 96 / kPanel, kMostPanels = 768 / kPanel;  // of a task

// One number for each query of a panel.
struct Row {
  Vec v[kVecs];
  float& operator[](int64_t query) { return reinterpret_cast<float*>(v)[query]; }
};

typedef float Four __attribute__((vector_size(16)));

// Copies a square of kRows by kRows, turning its rows into columns.
inline void Transpose(const float* from, int64_t from_step, float* to, int64_t to_step) {
  const Four a = Load<Four>(from), b = Load<Four>(from + from_step);
  const Four c = Load<Four>(from + 2 * from_step), d = Load<Four>(from + 3 * from_step);
  const Four ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
  const Four cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
  Store(to, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  Store(to + to_step, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  Store(to + 2 * to_step, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  Store(to + 3 * to_step, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

// c[r] = sum over i of a[i * kRows + r] * b[i], for kRows rows; plus c[r] * keep if `kAdd`. Only for kCount vectors.
// It needs every vector register, so it is not inlined into callers that hold some.
template <bool kAdd, int kCount = kVecs>
__attribute__((noinline)) void Multiply(const float* a, const Row* b, int64_t depth, Row* c,
                                        const Row* keep = nullptr) {
  Vec sums[kRows][kVecs] = {};
#pragma GCC unroll 1
  for (int64_t i = 0; i < depth; ++i, a += kRows) {
    __builtin_prefetch(a + 128);
    const Vec b0 = b[i].v[0], b1 = b[i].v[1], b2 = b[i].v[2];  // The compiler drops the sums that are not stored.
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const Vec x = Splat(a[r]);
      sums[r][0] += x * b0, sums[r][1] += x * b1, sums[r][2] += x * b2;
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 3
    for (int j = 0; j < kCount; ++j) c[r].v[j] = kAdd ? c[r].v[j] * keep->v[j] + sums[r][j] : sums[r][j];
}

// Turns scores into weights and updates the running peak and total. Returns the factor for the earlier output.
template <int kCount = kVecs>
inline Row OnlineSoftmax(Row* scores, int64_t keys, Row& peak, Row& total) {
  Row next = peak, shift, keep{}, sum{};
  for (int64_t key = 0; key < keys; ++key)
    for (int j = 0; j < kCount; ++j) next.v[j] = Max(scores[key].v[j], next.v[j]);
  for (int j = 0; j < kCount; ++j) shift.v[j] = next.v[j] == -INFINITY ? Vec{} : next.v[j];
  for (int64_t key = 0; key < keys; ++key)
    for (int j = 0; j < kCount; ++j) sum.v[j] += scores[key].v[j] = Exp(scores[key].v[j] - shift.v[j]);
  for (int j = 0; j < kCount; ++j) {
    keep.v[j] = Exp(peak.v[j] - shift.v[j]);
    total.v[j] = total.v[j] * keep.v[j] + sum.v[j];
  }
  peak = next;
  return keep;
}

class AttentionTask {
 public:
  // Each `tile` queries start a new panel.
  AttentionTask(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, int64_t batch, int64_t head,
                int64_t first_query, int64_t end_query, int64_t tile = kPanel)
      : op_(op), inputs_(inputs), outputs_(outputs), batch_(batch), head_(head), first_(first_query), end_(end_query),
        queries_(inputs[0].shape[1]), heads_(inputs[0].shape[2]), dim_(inputs[0].shape[3]),
        keys_(inputs[1].shape[1]), kv_heads_(inputs[1].shape[2]), kv_head_(head / (heads_ / kv_heads_)),
        padded_dim_(RoundUp(dim_, kRows)), tile_(tile),
        panels_(CeilDiv(end_ - first_, tile) * CeilDiv(tile, kPanel)) {
    const int64_t rows = panels_ * (2 * padded_dim_ + 2) + kKeys;
    float* memory = Scratch(rows * kPanel + (kKeys + kStripKeys + kRows) * padded_dim_ + kKeys);
    q_ = reinterpret_cast<Row*>(memory), out_ = q_ + panels_ * padded_dim_;
    peak_ = out_ + panels_ * padded_dim_, total_ = peak_ + panels_, scores_ = total_ + panels_;
    k_ = memory + rows * kPanel, v_ = k_ + kKeys * padded_dim_, rows_ = v_ + kStripKeys * padded_dim_;
    std::memset(out_, 0, panels_ * (padded_dim_ + 2) * sizeof(Row));
  }

  void Run() {
    LoadQueries([](int64_t, float*) {});
    const int64_t visible = op_.causal ? std::min(keys_, end_) : keys_;
    for (int64_t first_key = 0; first_key < visible; first_key += kKeys) {
      const int64_t keys = std::min(kKeys, visible - first_key);
      LoadKeys(inputs_[1], inputs_[2], first_key, keys, [](bool, int64_t, float*) {});
      for (int64_t panel = 0; panel < panels_; ++panel) Attend(panel, first_key, keys);
    }
    StoreOutputs();
  }

 protected:
  // Where the task's query `i` lies among the lanes of its panels.
  int64_t Slot(int64_t i) const { return i / tile_ * RoundUp(tile_, kPanel) + i % tile_; }

  int64_t QueryStart(int64_t query) const { return ((batch_ * queries_ + query) * heads_ + head_) * dim_; }

  int64_t KeyStart(int64_t key, int64_t keys) const { return ((batch_ * keys + key) * kv_heads_ + kv_head_) * dim_; }

  // Widens `count` rows, at most kRows, into rows_. The rest of it becomes zero.
  void ReadRows(const Tensor& tensor, int64_t start, int64_t step, int64_t count) {
    if (count < kRows || dim_ < padded_dim_) std::memset(rows_, 0, kRows * padded_dim_ * sizeof(float));
    for (int64_t r = 0; r < std::min<int64_t>(count, kRows); ++r) {
      if (r + kRows < count) PrefetchRow(tensor, start + (r + kRows) * step, dim_);
      ReadRow(tensor, start + r * step, dim_, rows_ + r * padded_dim_);
    }
  }

  // `prepare(i, row)` may change each query before it is scaled.
  template <class Prepare>
  void LoadQueries(Prepare prepare) {
    const float scale = ScaleOf(op_, dim_);
    for (int64_t i = 0; i < RoundUp(end_ - first_, tile_); i += kRows) {
      const int64_t left = end_ - first_ - i, slot = Slot(i);
      ReadRows(inputs_[0], QueryStart(first_ + i), heads_ * dim_, left);
      for (int64_t r = 0; r < std::min<int64_t>(left, kRows); ++r) prepare(i + r, rows_ + r * padded_dim_);
      for (int64_t d = 0; d < kRows * padded_dim_; ++d) rows_[d] *= scale;
      for (int64_t d = 0; d < dim_; d += kRows)
        Transpose(rows_ + d, padded_dim_, &q_[slot / kPanel * padded_dim_ + d][slot % kPanel], kPanel);
    }
    for (int64_t i = 0; i < panels_ * kPanel; ++i) peak_[i / kPanel][i % kPanel] = -INFINITY;
  }

  // K goes into strips of kRows keys and V into strips of kRows channels, so that both products read in order.
  // `prepare(is_k, key, row)` may change each row first.
  template <class Prepare>
  void LoadKeys(const Tensor& k, const Tensor& v, int64_t first_key, int64_t keys, Prepare prepare) {
    const int64_t step = kv_heads_ * dim_;
    for (int64_t key = 0; key < keys; key += kRows) {
      const int64_t start = KeyStart(first_key + key, k.shape[1]), count = std::min<int64_t>(keys - key, kRows);
      ReadRows(k, start, step, keys - key);
      for (int64_t r = 0; r < count; ++r) prepare(true, first_key + key + r, rows_ + r * padded_dim_);
      for (int64_t d = 0; d < dim_; d += kRows) Transpose(rows_ + d, padded_dim_, k_ + key * padded_dim_ + d * kRows, kRows);
      ReadRows(v, start, step, keys - key);
      for (int64_t r = 0; r < count; ++r) prepare(false, first_key + key + r, rows_ + r * padded_dim_);
      for (int64_t d = 0; d < dim_; d += kRows)
        for (int r = 0; r < kRows; ++r)
          Store(v_ + d * kStripKeys + (key + r) * kRows, Load<Four>(rows_ + r * padded_dim_ + d));
    }
  }

  void Attend(int64_t panel, int64_t first_key, int64_t keys) {
    const int64_t first_query = first_ + panel * kPanel, queries = std::min<int64_t>(kPanel, end_ - first_query);
    if (op_.causal) keys = std::min(keys, first_query + queries - first_key);
    if (keys <= 0) return;
    // The last panels fetch the next tile, one row under each product.
    const int64_t from_end = panels_ - 1 - panel, ahead = first_key + kKeys + from_end % kRows;
    for (int64_t key = 0; key < keys; key += kRows) {
      if (from_end < 2 * kRows && ahead + key < keys_)
        PrefetchRow(inputs_[1 + from_end / kRows], KeyStart(ahead + key, keys_), dim_);
      Multiply<false>(k_ + key * padded_dim_, q_ + panel * padded_dim_, dim_, scores_ + key);
    }
    Mask(first_query, queries, first_key, keys);
    const Row keep = OnlineSoftmax(scores_, keys, peak_[panel], total_[panel]);
    for (int64_t d = 0; d < dim_; d += kRows)
      Multiply<true>(v_ + d * kStripKeys, scores_, keys, out_ + panel * padded_dim_ + d, &keep);
  }

  void Mask(int64_t first_query, int64_t queries, int64_t first_key, int64_t keys) {
    if (inputs_.size() == 4) AddMask(first_query, queries, first_key, keys);
    if (op_.causal)
      for (int64_t i = 0; i < queries; ++i)
        for (int64_t key = std::max<int64_t>(0, first_query + i + 1 - first_key); key < keys; ++key)
          scores_[key][i] = -INFINITY;
  }

  void AddMask(int64_t first_query, int64_t queries, int64_t first_key, int64_t keys) {
    const MaskRows mask(inputs_[3], batch_, head_);
    for (int64_t i = 0; i < queries; ++i) {
      mask.Read(first_query + i, first_key, keys, rows_);
      for (int64_t key = 0; key < keys; ++key) scores_[key][i] += rows_[key];
    }
  }

  void StoreOutputs() {
    for (int64_t row = 0; row < panels_ * padded_dim_; ++row)
      for (int j = 0; j < kVecs; ++j) {
        const Vec total = total_[row / padded_dim_].v[j];
        out_[row].v[j] = total == 0 ? Vec{} : out_[row].v[j] / total;
      }
    for (int64_t i = 0; i < end_ - first_; ++i) {
      const int64_t panel = Slot(i) / kPanel, lane = Slot(i) % kPanel;
      for (int64_t d = 0; i % kRows == 0 && d < dim_; d += kRows)
        Transpose(&out_[panel * padded_dim_ + d][lane], kPanel, rows_ + d, padded_dim_);
      WriteRow(outputs_[0], QueryStart(first_ + i), dim_, rows_ + i % kRows * padded_dim_);
      if (!op_.partial) continue;
      const int64_t row = (batch_ * heads_ + head_) * queries_ + first_ + i;
      const float peak = peak_[panel][lane], log_sum = std::log(total_[panel][lane]);
      float* lse = static_cast<float*>(outputs_[1].data);
      if (IsSplit(outputs_[1])) {
        lse[2 * row] = std::max(peak, -__FLT_MAX__);
        lse[2 * row + 1] = log_sum;
      } else {
        lse[row] = peak + log_sum;
      }
    }
  }

  const FlashAttention& op_;
  const Tensors &inputs_, &outputs_;
  const int64_t batch_, head_, first_, end_, queries_, heads_, dim_, keys_, kv_heads_, kv_head_;
  const int64_t padded_dim_, tile_, panels_;
  Row *q_, *out_, *peak_, *total_, *scores_;
  float *k_, *v_, *rows_;
};

// Calls `task(sample, head, first_query, end_query)` for runs of between `fewest` and `most` tiles of Q.
template <class Task>
void EachRun(const Shape& q, int64_t tile, int64_t fewest, int64_t most, const ParallelFor& parallel, Task task) {
  const int64_t batch = q[0], queries = q[1], heads = q[2];
  // Long tasks widen K and V less often, and short ones share out better. The bits are the same either way.
  const int64_t tiles = CeilDiv(queries, tile), even_share = batch * heads * tiles / (8 * CoreCount());
  const int64_t parts = CeilDiv(tiles, std::min(most, std::max(fewest, even_share)));
  parallel(batch * heads * parts, [&](size_t index) {
    const int64_t part = index % parts, head = index / parts % heads, sample = index / parts / heads;
    task(sample, head, tiles * part / parts * tile, std::min(tiles * (part + 1) / parts * tile, queries));
  });
}

void Attention(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  EachRun(inputs[0].shape, kPanel, kFewestPanels, kMostPanels, parallel,
          [&](int64_t sample, int64_t head, int64_t first, int64_t end) {
            AttentionTask(op, inputs, outputs, sample, head, first, end).Run();
          });
}

}  // namespace
}  // namespace trt_attn
