// FlashAttention's backward pass on the CPU, on tiles of kTileQueries by kTileKeys:
//
//   P = exp(Q K^T - lse)    dS = P * (dO V^T - delta)    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// Each tile's product is summed apart and then added, in ascending order of heads and tiles. So the bits do not depend
// on how the tiles are shared out. A task usually takes a whole K/V head. With many more threads than heads, some tasks
// take only dQ and others only dK and dV, which computes P and dS twice.
#pragma once

#include "cpu/scores.h"

namespace trt_attn {
namespace {

constexpr int kGemmRows = 6, kGemmVecs = kLanes == 16 ? 4 : 2;  // The sums take three quarters of the registers.
constexpr int64_t kGemmColumns = kGemmVecs * kLanes;
constexpr int64_t kTileQueries = 96, kTileKeys = 192;
constexpr int64_t kRunQueries = 8 * kTileQueries;  // share one widening of K and V
constexpr int64_t kPadding = 16;                   // floats after each row, so that rows do not share a cache set

struct Matrix {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix From(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
};

template <bool kTransposeA, bool kAdd>
__attribute__((noinline)) void GemmBlock(Matrix a, Matrix b, int64_t depth, Matrix c) {
  Vec sums[kGemmRows][kGemmVecs] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i) {
#pragma GCC unroll 6
    for (int r = 0; r < kGemmRows; ++r) {
      const Vec x = Splat(kTransposeA ? a[i][r] : a[r][i]);
#pragma GCC unroll 4
      for (int j = 0; j < kGemmVecs; ++j) sums[r][j] += x * Load(b[i] + j * kLanes);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kGemmRows; ++r)
#pragma GCC unroll 4
    for (int j = 0; j < kGemmVecs; ++j)
      Store(c[r] + j * kLanes, kAdd ? Load(c[r] + j * kLanes) + sums[r][j] : sums[r][j]);
}

// C = A B, or with kAdd C += A B. It covers whole blocks, so the matrices must have room for them.
template <bool kTransposeA, bool kAdd>
void Gemm(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth) {
  for (int64_t column = 0; column < columns; column += kGemmColumns)
    for (int64_t row = 0; row < rows; row += kGemmRows)
      GemmBlock<kTransposeA, kAdd>(kTransposeA ? a.From(0, row) : a.From(row), b.From(0, column), depth,
                                   c.From(row, column));
}

// Tokens. A range starts at a whole tile.
struct Range {
  int64_t first, end;
  int64_t size() const { return end - first; }
};

class AttentionBackwardTask {
 public:
  AttentionBackwardTask(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, int64_t batch,
                        int64_t kv_head, Range queries, Range keys, bool for_queries, bool for_keys)
      : op_(op), inputs_(inputs), outputs_(outputs), batch_(batch), kv_head_(kv_head), queries_(queries), keys_(keys),
        for_queries_(for_queries), for_keys_(for_keys), heads_(inputs[0].shape[2]), dim_(inputs[0].shape[3]),
        scale_(ScaleOf(op, dim_)) {
    const int64_t wide = RoundUp(dim_, kGemmColumns) + kPadding, tall = kTileKeys + kPadding;
    const int64_t run = RoundUp(std::min(kRunQueries, queries.size()), kGemmRows);
    const int64_t own_keys = for_keys ? RoundUp(keys.size(), kGemmRows) : 0;
    const struct { Matrix& matrix; int64_t rows, pitch; } parts[] = {
        {q_, run, wide}, {d_out_, run, wide}, {dq_, run, wide}, {dk_, own_keys, wide}, {dv_, own_keys, wide},
        {k_, kTileKeys, wide}, {v_, kTileKeys, wide}, {k_transposed_, dim_, tall}, {v_transposed_, dim_, tall},
        {p_, kTileQueries, tall}, {ds_, kTileQueries, tall}, {mask_row_, 1, tall}};
    int64_t floats = 0;
    for (const auto& part : parts) floats += part.rows * part.pitch;
    float* memory = Scratch(floats);
    std::memset(memory, 0, floats * sizeof(float));
    for (const auto& part : parts) part.matrix = {memory, part.pitch}, memory += part.rows * part.pitch;
  }

  void Run() {
    const int64_t group = heads_ / inputs_[1].shape[2];
    for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head)
      for (int64_t first = queries_.first; first < queries_.end; first += kRunQueries)
        RunQueries(head, {first, std::min(first + kRunQueries, queries_.end)});
    if (for_keys_) Write(outputs_[1], kv_head_, keys_, dk_), Write(outputs_[2], kv_head_, keys_, dv_);
  }

 private:
  int64_t Start(const Tensor& x, int64_t head, int64_t token) const {
    return ((batch_ * x.shape[1] + token) * x.shape[2] + head) * dim_;
  }

  void Read(const Tensor& x, int64_t head, Range tokens, Matrix to) const {
    for (int64_t i = 0; i < tokens.size(); ++i) {
      if (i + 4 < tokens.size()) PrefetchRow(x, Start(x, head, tokens.first + i + 4), dim_);
      ReadRow(x, Start(x, head, tokens.first + i), dim_, to[i]);
    }
  }

  void Write(const Tensor& x, int64_t head, Range tokens, Matrix from) const {
    for (int64_t i = 0; i < tokens.size(); ++i) WriteRow(x, Start(x, head, tokens.first + i), dim_, from[i]);
  }

  void Scale(Matrix x, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t d = 0; d < dim_; d += kLanes) Store(x[row] + d, Load(x[row] + d) * scale_);
  }

  void ReadKeys(const Tensor& x, Range keys, Matrix rows, Matrix columns) const {
    Read(x, kv_head_, keys, rows);
    for (int64_t first = 0; first < keys.size(); first += 16)  // a cache line of each column at a time
      for (int64_t d = 0; d < dim_; ++d)
        for (int64_t key = first; key < first + 16; ++key) columns[d][key] = rows[key][d];
  }

  void RunQueries(int64_t head, Range run) {
    const int64_t end_key = op_.causal ? std::min(keys_.end, run.end) : keys_.end;
    Read(inputs_[0], head, run, q_), Read(inputs_[3], head, run, d_out_);
    Scale(q_, run.size());  // As in the forward pass, so that the scores have the same bits.
    std::memset(dq_.data, 0, RoundUp(run.size(), kGemmRows) * dq_.pitch * sizeof(float));
    for (int64_t first_key = keys_.first; first_key < end_key; first_key += kTileKeys) {
      const Range keys{first_key, std::min(first_key + kTileKeys, end_key)};
      ReadKeys(inputs_[1], keys, k_, k_transposed_), ReadKeys(inputs_[2], keys, v_, v_transposed_);
      for (int64_t first = run.first; first < run.end; first += kTileQueries) {
        const int64_t end = std::min(first + kTileQueries, run.end);
        const Range visible{keys.first, op_.causal ? std::min(keys.end, end) : keys.end};
        if (visible.size() > 0) RunTile(head, {first, end}, visible, first - run.first);
      }
    }
    if (for_queries_) Scale(dq_, run.size()), Write(outputs_[0], head, run, dq_);
  }

  // The queries lie from `row` on in the run.
  void RunTile(int64_t head, Range queries, Range keys, int64_t row) {
    const Matrix q = q_.From(row), d_out = d_out_.From(row);
    Gemm<false, false>(q, k_transposed_, p_, queries.size(), keys.size(), dim_);
    Gemm<false, false>(d_out, v_transposed_, ds_, queries.size(), keys.size(), dim_);
    SoftmaxBackward(head, queries, keys);
    if (for_keys_) {
      Gemm<true, true>(p_, d_out, dv_.From(keys.first - keys_.first), keys.size(), dim_, queries.size());
      Gemm<true, true>(ds_, q, dk_.From(keys.first - keys_.first), keys.size(), dim_, queries.size());
    }
    if (for_queries_) Gemm<false, true>(ds_, k_, dq_.From(row), queries.size(), dim_, keys.size());
  }

  // Turns the scores into P, and dP into dS. Columns past the keys become zero, up to the end of a block of rows of dK.
  void SoftmaxBackward(int64_t head, Range queries, Range keys) {
    const int64_t first_row = (batch_ * heads_ + head) * inputs_[0].shape[1] + queries.first;
    const bool split = IsSplit(inputs_[4]);
    const float* lse = static_cast<const float*>(inputs_[4].data) + (split ? 2 : 1) * first_row;
    const float* delta = static_cast<const float*>(inputs_[5].data) + first_row;
    std::optional<MaskRows> mask;
    if (inputs_.size() == 7) mask.emplace(inputs_[6], batch_, head);
    for (int64_t i = 0; i < queries.size(); ++i) {
      float *p = p_[i], *ds = ds_[i];
      const int64_t until_diagonal = std::max<int64_t>(0, queries.first + i + 1 - keys.first);
      const float offset = split ? lse[2 * i] : 0, shift = split ? lse[2 * i + 1] : lse[i];
      const int64_t count = shift == -INFINITY ? 0 : op_.causal ? std::min(keys.size(), until_diagonal) : keys.size();
      if (mask && count) mask->Read(queries.first + i, keys.first, count, mask_row_.data);
      const float mean = delta[i], *added = mask_row_.data;
      for (int64_t key = 0; key < count; key += kLanes) {
        const Vec weight = Exp(Load(p + key) + Load(added + key) - offset - shift);
        Store(p + key, weight), Store(ds + key, weight * (Load(ds + key) - mean));
      }
      const int64_t end = RoundUp(keys.size(), kGemmRows);
      std::fill(p + count, p + end, 0.f), std::fill(ds + count, ds + end, 0.f);
    }
  }

  const FlashAttention& op_;
  const Tensors &inputs_, &outputs_;
  const int64_t batch_, kv_head_;
  const Range queries_, keys_;
  const bool for_queries_, for_keys_;  // whether it writes dQ, and dK and dV
  const int64_t heads_, dim_;
  const float scale_;
  Matrix q_, d_out_, dq_, dk_, dv_, k_, v_, k_transposed_, v_transposed_, p_, ds_, mask_row_;
};

void AttentionBackward(const FlashAttentionBackward& op, const Tensors& inputs, const Tensors& outputs,
                       const ParallelFor& parallel, int64_t threads) {
  const int64_t kv_heads = inputs[1].shape[2], heads = inputs[0].shape[0] * kv_heads;
  const Range queries{0, inputs[0].shape[1]}, keys{0, inputs[1].shape[1]};
  const auto run = [&](int64_t head, Range own_queries, Range own_keys, bool for_queries, bool for_keys) {
    AttentionBackwardTask(op, inputs, outputs, head / kv_heads, head % kv_heads, own_queries, own_keys, for_queries,
                          for_keys).Run();
  };
  // Whole heads take 5 products a tile and may leave threads idle. Split ones take 7, and widen their inputs more often.
  if (5 * RoundUp(heads, threads) <= 8 * heads)
    return parallel(heads, [&](size_t head) { run(head, queries, keys, true, true); });
  constexpr int64_t kTokens = 2 * kTileKeys;
  const int64_t key_parts = CeilDiv(keys.end, kTokens), query_parts = CeilDiv(queries.end, kTokens);
  parallel(heads * (key_parts + query_parts), [&](size_t index) {
    const int64_t head = index % heads, part = index / heads;
    const auto piece = [](Range all, int64_t n) { return Range{n * kTokens, std::min(all.end, (n + 1) * kTokens)}; };
    if (part < key_parts) run(head, queries, piece(keys, part), false, true);
    else run(head, piece(queries, part - key_parts), keys, true, false);
  });
}

}  // namespace
}  // namespace trt_attn
