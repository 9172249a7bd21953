// AttentionMerge in one pass over memory.
//
// A block takes one query, whose heads lie in one run of kHeads * kHeadDim floats in each partial. A thread steps
// through that run four channels (16 bytes) at a time. It works out its head's weights for itself, which costs less
// than the loads that it overlaps, so there is no shared memory or barrier. Sums run in the order of the inputs.
//
// The variant defines Out, HAS_LSE, kPartials, kHeads, kHeadDim, kThreads, and EACH_PARTIAL(F) as F(0), F(1), ...
#include "numbers.cuh"

#define PARAMETERS(p) const float *__restrict__ out_##p, const float *__restrict__ lse_##p
#define OUT(p) out_##p
#define LSE(p) lse_##p

constexpr float kLog2e = 1.4426950408889634f;
constexpr int kWidth = kHeads * kHeadDim;

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(EACH_PARTIAL(PARAMETERS), int queries, Out* __restrict__ out
#if HAS_LSE
       , float* __restrict__ lse
#endif
) {
  const float *partial_outs[] = {EACH_PARTIAL(OUT)}, *partial_lses[] = {EACH_PARTIAL(LSE)};
  const u32 batch = blockIdx.x / queries, query = blockIdx.x % queries;
  _Pragma("unroll 1") for (u32 column = 4 * threadIdx.x; column < kWidth; column += 4 * kThreads) {
    const i64 at = i64(blockIdx.x) * kWidth + column, row = (i64(batch) * kHeads + column / kHeadDim) * queries + query;
    Elements<float, 4> parts[kPartials];
    float lses[kPartials], lse_max = -infinity();
    UNROLL for (int p = 0; p < kPartials; ++p) parts[p].load(partial_outs[p] + at), lses[p] = partial_lses[p][row];
    UNROLL for (int p = 0; p < kPartials; ++p) lse_max = fmaxf(lse_max, lses[p]);

    const float shift = lse_max == -infinity() ? 0 : lse_max;
    float acc[4] = {}, weight_sum = 0;
    UNROLL for (int p = 0; p < kPartials; ++p) {
      const float weight = exp2_fast((lses[p] - shift) * kLog2e);
      weight_sum += weight;
      // A partial with no visible key may hold anything, and 0 x NaN is NaN.
      UNROLL for (int i = 0; i < 4; ++i) acc[i] = fmaf(weight, lses[p] == -infinity() ? 0 : parts[p].get(i), acc[i]);
    }
    const float factor = weight_sum == 0 ? 0 : 1 / weight_sum;
    UNROLL for (int i = 0; i < 4; ++i) acc[i] *= factor;
    Elements<Out, 4> result;
    result.set(acc);
    result.store(out + at);
#if HAS_LSE
    if (column % kHeadDim == 0) lse[row] = shift + logf(weight_sum);
#endif
  }
}
