// AttentionDelta in one pass over memory. A block takes one query, and kLanes neighbouring lanes share a head.
//
// The variant defines T (of d_out), kHeads, kHeadDim and kThreads.
#include "numbers.cuh"

constexpr int kLanes = 8;

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(const float* __restrict__ out, const T* __restrict__ d_out, int queries, float* __restrict__ delta) {
  const u32 batch = blockIdx.x / queries, query = blockIdx.x % queries, lane = threadIdx.x % kLanes;
  _Pragma("unroll 2") for (int first = 0; first < kHeads; first += kThreads / kLanes) {
    const int head = first + threadIdx.x / kLanes;
    float sum = 0;
    UNROLL for (int step = 0; step < ceil_div(kHeadDim, 4 * kLanes); ++step) {
      const int column = 4 * (step * kLanes + lane);
      const i64 at = (i64(blockIdx.x) * kHeads + head) * kHeadDim + column;
      Elements<float, 4> values = {};
      Elements<T, 4> gradients = {};
      if (head < kHeads && column < kHeadDim) values.load(out + at), gradients.load(d_out + at);
      UNROLL for (int i = 0; i < 4; ++i) sum = fmaf(values.get(i), gradients.get(i), sum);
    }
    sum = warp_reduce_sum<kLanes>(sum);
    if (head < kHeads && lane == 0) delta[(i64(batch) * kHeads + head) * queries + query] = sum;
  }
}
