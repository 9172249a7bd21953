// FusedQKNormRope in one pass over memory.
//
// A block takes one token. A thread keeps its place within the head, so it loads the angles and weights that the heads
// share once, then steps through the heads kBatch at a time, loads first. The across-heads norm reads a row twice, the
// second time from cache.
//
// The variant defines kAcrossHeads, kThreads, and what norm_rope.cuh needs. With KEYS_ONLY it writes only the workspace
// of sources.cuh: K, and beside it the kSeamRows rows of V among which the text ends.
#include "norm_rope.cuh"

constexpr int kHeadsAtOnce = kThreads / kLanes, kBatch = 4;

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

// Q's heads of a packed row, or with kKeys K's. `angles` serves every head, unless each has its own.
template <bool kKeys>
DEVICE void norm_and_rotate(const Projections& inputs, const T* row, u32 batch, int token, Rotation& angles, T* out) {
  const bool is_text = inputs.is_text(token);
  constexpr int kCount = kKeys ? kKvHeads : kHeads;
  row += kKeys * kQSize;
  float weight[8] = {}, mean = 0;
  const auto load_weight = [&](int offset) {
    is_text ? inputs.text.load_weight<kKeys>(offset, weight) : inputs.image.load_weight<kKeys>(offset, weight);
  };
  if constexpr (kAcrossHeads) {
    for_heads<kCount>(row, [&](const HeadSlice<T>& slice, int, bool) { mean += slice.sum_of_squares(); });
    mean = block_reduce<kThreads>(mean, [](float a, float b) { return a + b; }) * (1.f / (kCount * kHeadDim));
  } else if (lane_in_head() < kUsedLanes) {
    load_weight(0);
  }
  for_heads<kCount>(row, [&](HeadSlice<T>& slice, int head, bool active) {
    if constexpr (kTableHeads > 1) angles = inputs.rotation(batch, token, head);
    if constexpr (!kAcrossHeads) mean = mean_square(slice);
    if (!active) return;
    if constexpr (kAcrossHeads) load_weight(head * kHeadDim);
    angles.norm_and_rotate(slice, mean, weight);
    slice.store(out + head * kHeadDim);
  });
}

DEVICE void copy_values(const T* row, T* out) {
  for_heads<kKvHeads>(row + kQSize + kKvSize, [&](const HeadSlice<T>& slice, int head, bool active) {
    if (active) slice.store(out + head * kHeadDim);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
#if KEYS_ONLY
KERNEL(PROJECTION_INPUTS, TABLE_SHAPE int image_tokens, int text_tokens, T* __restrict__ workspace) {
#else
KERNEL(PROJECTION_INPUTS, TABLE_SHAPE int image_tokens, int text_tokens, T* __restrict__ q, T* __restrict__ k,
       T* __restrict__ v) {
#endif
  const Projections inputs = PROJECTIONS;
  const u32 tokens = inputs.tokens(), batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const i64 out_row = blockIdx.x;
  const T* row = inputs.row(batch, token);
  Rotation angles = inputs.rotation(batch, token, 0);
#if KEYS_ONLY
  T* k = workspace + out_row * (1 + HAS_TEXT) * kKvSize;
  norm_and_rotate<true>(inputs, row, batch, token, angles, k);
  if (HAS_TEXT && text_tokens % kSeamRows && token / kSeamRows == text_tokens / kSeamRows) copy_values(row, k + kKvSize);
#else
  norm_and_rotate<false>(inputs, row, batch, token, angles, q + out_row * kQSize);
  norm_and_rotate<true>(inputs, row, batch, token, angles, k + out_row * kKvSize);
  copy_values(row, v + out_row * kKvSize);
#endif
}
