// FusedQKNormRope in one pass over memory.
//
// A block takes one token. kLanes neighbouring lanes share a head, and each holds four of its rotation pairs: 8
// consecutive channels (one 16-byte access in 16 bits), or with kHalf four channels from each half. A thread keeps its
// place within the head, so it loads cos, sin and per-head weights once, then steps through the heads kBatch at a
// time, loads first. The across-heads norm reads a row twice, the second time from cache.
//
// The variant defines T, the four weight types, kHeads, kKvHeads, kHeadDim, kWidth, kTextWidth, kEps, kAcrossHeads,
// kHalf, kThreads, and kAlignment (the bytes to which every packed row is aligned).
#include "numbers.cuh"

constexpr int kUsedLanes = kHeadDim / 8;
constexpr int kLanes = kUsedLanes > 16 ? 32 : kUsedLanes > 8 ? 16 : kUsedLanes > 4 ? 8 : 4;
constexpr int kHeadsAtOnce = kThreads / kLanes, kBatch = 4;

DEVICE int lane_in_head() { return threadIdx.x % kLanes; }

// A lane's 8 channels of one head.
template <class E>
struct HeadSlice {
  Elements<E, kHalf ? 4 : 8> parts[kHalf ? 2 : 1];

  DEVICE static int offset(int part) { return kHalf ? part * kHeadDim / 2 + lane_in_head() * 4 : lane_in_head() * 8; }
  template <int kAligned = 16>
  DEVICE void load(const E* head) {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].template load<kAligned>(head + offset(part));
  }
  DEVICE void store(E* head) const {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].store(head + offset(part));
  }
  DEVICE void get(float (&values)[8]) const {
    UNROLL for (int i = 0; i < 8; ++i) values[i] = kHalf ? parts[i / 4].get(i % 4) : parts[0].get(i);
  }
  DEVICE void set(const float (&values)[8]) {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].set(values + 4 * part);
  }
  DEVICE float sum_of_squares() const {
    float values[8], sum = 0;
    get(values);
    UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }
};

// Calls f(slice, head, active) for this thread's heads. All lanes make every call, so f may shuffle.
template <int kCount, class F>
DEVICE void for_heads(const T* row, F f) {
  _Pragma("unroll 1") for (int first = 0; first < kCount; first += kBatch * kHeadsAtOnce) {
    constexpr int kSteps = kCount < kBatch * kHeadsAtOnce ? ceil_div(kCount, kHeadsAtOnce) : kBatch;
    const auto head = [&](int step) { return first + step * kHeadsAtOnce + int(threadIdx.x / kLanes); };
    const auto active = [&](int step) { return head(step) < kCount && lane_in_head() < kUsedLanes; };
    HeadSlice<T> slices[kSteps] = {};
    UNROLL for (int step = 0; step < kSteps; ++step)
      if (active(step)) slices[step].template load<kAlignment>(row + head(step) * kHeadDim);
    UNROLL for (int step = 0; step < kSteps; ++step) f(slices[step], head(step), active(step));
  }
}

template <class W>
DEVICE void load_weight(const W* head, float (&weight)[8]) {
  HeadSlice<W> slice;
  slice.load(head);
  slice.get(weight);
}

// `weights(offset, values)` loads the lane's 8 norm weights of the head that starts at `offset`.
template <int kCount, class Weights>
DEVICE void norm_and_rotate(const T* row, Weights weights, const Elements<float, 4>& cos,
                            const Elements<float, 4>& sin, T* out) {
  float weight[8] = {}, mean = 0;
  if constexpr (kAcrossHeads) {
    for_heads<kCount>(row, [&](const HeadSlice<T>& slice, int, bool) { mean += slice.sum_of_squares(); });
    mean = block_reduce<kThreads>(mean, [](float a, float b) { return a + b; }) * (1.f / (kCount * kHeadDim));
  } else if (lane_in_head() < kUsedLanes) {
    weights(0, weight);
  }
  for_heads<kCount>(row, [&](HeadSlice<T>& slice, int head, bool active) {
    if constexpr (!kAcrossHeads) mean = warp_reduce_sum<kLanes>(slice.sum_of_squares()) * (1.f / kHeadDim);
    if (!active) return;
    if constexpr (kAcrossHeads) weights(head * kHeadDim, weight);
    const float factor = rsqrtf(mean + kEps);
    float x[8];
    slice.get(x);
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int i = kHalf ? pair : 2 * pair, j = kHalf ? pair + 4 : i + 1;
      const float a = x[i] * factor * weight[i], b = x[j] * factor * weight[j];
      x[i] = fmaf(a, cos.get(pair), -b * sin.get(pair));
      x[j] = fmaf(a, sin.get(pair), b * cos.get(pair));
    }
    slice.set(x);
    slice.store(out + head * kHeadDim);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(const T* __restrict__ qkv, const QWeight* __restrict__ q_weight, const KWeight* __restrict__ k_weight,
       const float* __restrict__ cos_table, const float* __restrict__ sin_table,
#if HAS_TEXT
       const T* __restrict__ txt_qkv, const TxtQWeight* __restrict__ txt_q_weight,
       const TxtKWeight* __restrict__ txt_k_weight,
#endif
       int image_tokens, int text_tokens, T* __restrict__ q, T* __restrict__ k, T* __restrict__ v) {
#if !HAS_TEXT
  const T *txt_qkv = nullptr, *txt_q_weight = nullptr, *txt_k_weight = nullptr;
#endif
  const u32 tokens = image_tokens + text_tokens, token = blockIdx.x % tokens;
  const i64 batch = blockIdx.x / tokens, out_row = blockIdx.x;
  const bool is_text = HAS_TEXT && token < text_tokens;
  const T* row = is_text ? txt_qkv + (batch * text_tokens + token) * kTextWidth
                         : qkv + (batch * image_tokens + token - text_tokens) * kWidth;

  Elements<float, 4> cos = {}, sin = {};
  if (lane_in_head() < kUsedLanes) {
    cos.load(cos_table + i64(token) * (kHeadDim / 2) + lane_in_head() * 4);
    sin.load(sin_table + i64(token) * (kHeadDim / 2) + lane_in_head() * 4);
  }
  const auto either = [is_text](auto* image, auto* text) {
    return [=](int offset, float (&weight)[8]) {
      is_text ? load_weight(text + offset, weight) : load_weight(image + offset, weight);
    };
  };
  constexpr int kQSize = kHeads * kHeadDim, kKvSize = kKvHeads * kHeadDim;
  norm_and_rotate<kHeads>(row, either(q_weight, txt_q_weight), cos, sin, q + out_row * kQSize);
  norm_and_rotate<kKvHeads>(row + kQSize, either(k_weight, txt_k_weight), cos, sin, k + out_row * kKvSize);
  for_heads<kKvHeads>(row + kQSize + kKvSize, [&](const HeadSlice<T>& slice, int head, bool active) {
    if (active) slice.store(v + out_row * kKvSize + head * kHeadDim);
  });
}
