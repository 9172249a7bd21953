// FusedQKNormRope on the CPU, in one pass over memory. A task takes kTokensPerTask tokens. Each group of channels
// that shares a norm is read twice, the second time from L1, and goes from registers straight to the output.
#pragma once

#include "cpu/rope_tables.h"
#include "cpu/vector.h"

namespace trt_attn {
namespace {

constexpr int64_t kTokensPerTask = 16;
constexpr int64_t kStreamedBytes = 8 << 20;  // A larger Q will have left the caches before attention reads it.
constexpr int64_t kPrefetchBytes = 2048;

inline Vec Same(Vec x) { return x; }

// A row of one element type. `count` is below kLanes only at the end of a run of channels that is not a multiple.
template <class Packed, Vec Widen(Packed), Packed Narrow(Vec)>
struct Elements {
  static constexpr int64_t kSize = sizeof(Packed) / kLanes;

  static Vec Read(const char* row, int64_t first, int64_t count) {
    Packed x{};
    std::memcpy(&x, row + first * kSize, count * kSize);
    return Widen(x);
  }
  static void Write(char* row, int64_t first, int64_t count, Vec values, bool streaming) {
    const Packed x = Narrow(values);
    streaming ? Stream(row + first * kSize, x) : void(std::memcpy(row + first * kSize, &x, count * kSize));
  }
};
using Floats = Elements<Vec, Same, Same>;

// Calls f(first, count) for each vector of a row.
template <bool kRagged, class F>
inline void ForVectors(int64_t size, F f) {
  for (int64_t i = 0; i < size; i += kLanes) f(i, kRagged ? std::min<int64_t>(kLanes, size - i) : kLanes);
}

template <class E, bool kRagged>
class RopeTask {
 public:
  RopeTask(const FusedQKNormRope& op, const RopeTables& tables, bool streaming)
      : tables_(tables), dim_(op.head_dim), eps_(op.eps), half_(op.rope == "half"), streaming_(streaming && !kRagged),
        cos_(Scratch(2 * (dim_ + kLanes))), sin_(cos_ + dim_ + kLanes) {}
  ~RopeTask() { FinishStreams(); }

  // The weight's length says how many channels share a norm: a head, or all of them.
  void NormAndRotate(int64_t sample, int64_t token, const char* x, int64_t width, const std::vector<float>& weight,
                     char* out) {
    const int64_t group = weight.size();
    for (int64_t start = 0, head = 0; start < width; start += group) {
      Vec squares{};
      ForVectors<kRagged>(group, [&](int64_t i, int64_t count) {
        __builtin_prefetch(x + (start + i) * E::kSize + kPrefetchBytes);
        const Vec value = E::Read(x, start + i, count);
        squares += value * value;
      });
      const float factor = 1 / std::sqrt(Sum(squares) / group + eps_);
      for (int64_t i = 0; i < group; i += dim_, ++head) {
        SetAngles(tables_.Offset(sample, token, head));
        Rotate(x + (start + i) * E::kSize, factor, weight.data() + i, out + (start + i) * E::kSize);
      }
    }
  }

  void Copy(const char* x, int64_t width, char* out) const {
    if (!streaming_) return void(std::memcpy(out, x, width * E::kSize));
    for (int64_t byte = 0; byte < width * E::kSize; byte += sizeof(Vec)) {
      __builtin_prefetch(x + byte + kPrefetchBytes);
      Stream(out + byte, Load(x + byte));
    }
  }

 private:
  // Interleaved pairs get one entry for each channel, with the rotation's sign in `sin_`.
  void SetAngles(int64_t offset) {
    if (offset == angles_offset_) return;
    angles_offset_ = offset;
    const int64_t pairs = tables_.pairs;
    const float *cos = tables_.cos + offset, *sin = tables_.sin + offset;
    if (half_) return void((std::copy_n(cos, pairs, cos_), std::copy_n(sin, pairs, sin_)));
    for (int64_t pair = 0; pair < pairs; ++pair) {
      cos_[2 * pair] = cos_[2 * pair + 1] = cos[pair];
      sin_[2 * pair] = -sin[pair], sin_[2 * pair + 1] = sin[pair];
    }
  }

  void Rotate(const char* x, float factor, const float* weight, char* out) const {
    const int64_t pairs = tables_.pairs, rotated = 2 * pairs;
    const float *cos = cos_, *sin = sin_;
    const bool streaming = streaming_;
    const auto normalised = [=](int64_t i, int64_t count) {
      return E::Read(x, i, count) * factor * Floats::Read(reinterpret_cast<const char*>(weight), i, count);
    };
    if (half_) {
      ForVectors<kRagged>(pairs, [=](int64_t i, int64_t count) {
        const Vec a = normalised(i, count), b = normalised(i + pairs, count);
        E::Write(out, i, count, a * Load(cos + i) - b * Load(sin + i), streaming);
        E::Write(out, i + pairs, count, a * Load(sin + i) + b * Load(cos + i), streaming);
      });
    } else {
      ForVectors<kRagged>(rotated, [=](int64_t i, int64_t count) {
        const Vec y = normalised(i, count);
        E::Write(out, i, count, y * Load(cos + i) + SwapPairs(y) * Load(sin + i), streaming);
      });
    }
    ForVectors<kRagged>(dim_ - rotated, [=](int64_t i, int64_t count) {
      E::Write(out, rotated + i, count, normalised(rotated + i, count), streaming);
    });
  }

  const RopeTables tables_;
  const int64_t dim_;
  const float eps_;
  const bool half_, streaming_;
  float *const cos_, *const sin_;
  int64_t angles_offset_ = -1;  // in the tables, of what cos_ and sin_ hold
};

template <class E, bool kRagged>
void QKNormRopeOf(const FusedQKNormRope& op, const Tensors& inputs, const Tensors& outputs,
                  const ParallelFor& parallel) {
  const int64_t dim = op.head_dim, tokens = outputs[0].shape[1], rows = outputs[0].shape[0] * tokens;
  const int64_t text_tokens = tokens - inputs[0].shape[1], q_width = op.num_heads * dim, kv_width = op.KvHeads() * dim;
  bool streaming = rows * q_width * E::kSize > kStreamedBytes;
  for (const Tensor& output : outputs) streaming &= reinterpret_cast<uintptr_t>(output.data) % sizeof(Vec) == 0;

  std::vector<float> weights[FusedQKNormRope::kInputs];  // by input index
  for (size_t index : {1, 2, 6, 7}) {
    if (index >= inputs.size()) break;
    weights[index].resize(inputs[index].shape[0]);
    ReadRow(inputs[index], 0, inputs[index].shape[0], weights[index].data());
  }
  const RopeTables tables(op, inputs);

  parallel(CeilDiv(rows, kTokensPerTask), [&](size_t index) {
    RopeTask<E, kRagged> task(op, tables, streaming);
    const int64_t first_row = index * kTokensPerTask;
    for (int64_t row = first_row; row < std::min(rows, first_row + kTokensPerTask); ++row) {
      const int64_t sample = row / tokens, token = row % tokens, stream = token < text_tokens ? 5 : 0;
      const Tensor& packed = inputs[stream];
      const int64_t own_token = token < text_tokens ? token : token - text_tokens;
      const int64_t q = (sample * packed.shape[1] + own_token) * packed.shape[2], k = q + q_width;
      task.NormAndRotate(sample, token, At(packed, q), q_width, weights[stream + 1], At(outputs[0], row * q_width));
      task.NormAndRotate(sample, token, At(packed, k), kv_width, weights[stream + 2], At(outputs[1], row * kv_width));
      task.Copy(At(packed, k + kv_width), kv_width, At(outputs[2], row * kv_width));
    }
  });
}

void QKNormRope(const FusedQKNormRope& op, const Tensors& inputs, const Tensors& outputs,
                const ParallelFor& parallel) {
  const bool ragged = op.head_dim % (2 * kLanes) || RopeTables(op, inputs).pairs % kLanes;
  const auto run = [&](auto elements) {
    using E = decltype(elements);
    (ragged ? QKNormRopeOf<E, true> : QKNormRopeOf<E, false>)(op, inputs, outputs, parallel);
  };
  if (inputs[0].dtype == DType::kBf16) run(Elements<Halves, FromBf16, ToBf16>{});
  else if (inputs[0].dtype == DType::kFp16) run(Elements<Halves, FromFp16, ToFp16>{});
  else run(Floats{});
}

}  // namespace
}  // namespace trt_attn
