// FlashAttention in bf16 and fp16 on Hopper (sm_90a), at head sizes 64 and 128, with no tensor maps.
//
// A block takes 128 queries of one head through all keys, kBlockN at a time. Each consumer warp keeps 16 rows of Q, of
// the scores and of the output in registers; shared memory holds only the pipeline stages of K and V. A consumer starts
// the scores of tile n together with the output of tile n - 1, and its softmax of tile n runs under the latter.
#include "attention.cuh"
#include "hopper.cuh"

static_assert(kBlockD == kHeadDim);
using Tile = SharedTile<kBlockN, kHeadDim / 8>;

DEVICE void produce(const KvPipelines<Tile, Tile>& pipeline, const Block& block, const T* k, const T* v) {
  constexpr int kPitch = kKvHeads * kHeadDim;
  const int end = block.visible_keys(), tiles = ceil_div(end, kBlockN);
  const auto load = [&](const Pipeline<Tile>& stages, const T* source, int n, int rows) {
    source += block.kv_offset() + i64(n) * kBlockN * kPitch;
    stages.produce(n, [&](const Tile& tile) { tile.copy_async<kWarpgroupThreads, kPitch * sizeof(T)>(source, rows); });
  };
  if (tiles == 0) return;
  load(pipeline.k, k, 0, end);
  int n = 0;  // K runs one tile ahead of V, as the consumers need them.
  _Pragma("unroll 1") for (; (n + 2) * kBlockN <= end; ++n)
    load(pipeline.k, k, n + 1, kBlockN), load(pipeline.v, v, n, kBlockN);
  _Pragma("unroll 1") for (; n < tiles; ++n) {
    if (n + 1 < tiles) load(pipeline.k, k, n + 1, end - (n + 1) * kBlockN);
    load(pipeline.v, v, n, end - n * kBlockN);
  }
}

DEVICE void consume(const KvPipelines<Tile, Tile>& pipeline, const Block& block, const MaskView& masks, int warpgroup,
                    const T* q, Out* out, float* lse) {
  const int first_row = block.first_row + consumer_row(), tiles = ceil_div(block.visible_keys(), kBlockN);
  const PingPongBarrier ping_pong(warpgroup);
  Fragment queries[kHeadDim / 16], p[kBlockN / 16];
  UNROLL for (int i = 0; i < kHeadDim / 16; ++i) queries[i] = load_q_fragment(q, block, first_row, 2 * i);
  OnlineSoftmax<8> softmax;
  Accumulator<kBlockD> output = {};

  int n = 0;
  const auto step = [&](auto check_bounds, auto first) {
    constexpr bool kFirst = decltype(first)::value;
    Accumulator<kBlockN> scores;
    const Tile keys = pipeline.k.tile(n), values = kFirst ? Tile{} : pipeline.v.consumer_wait(n - 1);
    fence_proxy_async();
    ping_pong.sync();
    wgmma_async<T, false, false>(scores, queries, keys);
    if constexpr (!kFirst) wgmma_async<T, true, true>(output, p, values);
    ping_pong.arrive();

    wgmma_wait<!kFirst>(scores);
    pipeline.k.consumer_release(n);
    apply_masks<decltype(check_bounds)::value>(scores, block, masks, first_row, n * kBlockN);
    const bool max_changed = softmax.update_max(scores);
    softmax.exponentiate(scores);
    // Waiting for the next keys here is a branch, which stops ptxas from moving the wait below above the softmax.
    fence_operand(scores);
    if (n + 1 < tiles) pipeline.k.consumer_wait(n + 1);
    if constexpr (!kFirst) {
      wgmma_wait<0>(output);
      pipeline.v.consumer_release(n - 1);
      if (max_changed) softmax.rescale(output);
    }
    UNROLL for (int i = 0; i < kBlockN / 16; ++i) p[i] = accumulator_to_a<T>(scores, 16 * i);
    ++n;
  };
  if (tiles > 0) {
    pipeline.k.consumer_wait(0);
    step(BoolConstant<true>(), BoolConstant<true>());
    _Pragma("unroll 1") while ((n + 1) * kBlockN <= block.unmasked_keys())
      step(BoolConstant<false>(), BoolConstant<false>());
    _Pragma("unroll 1") while (n < tiles) step(BoolConstant<true>(), BoolConstant<false>());
    keep_through_loop(queries, block.keys);
    const Tile values = pipeline.v.consumer_wait(n - 1);
    fence_proxy_async();
    wgmma_async<T, true, true>(output, p, values);
    wgmma_wait<0>(output);
  }
  softmax.store(output, Block(block.queries, 0), consumer_row(), out, lse);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v, MASK_INPUT int queries, int keys,
       MASK_SHAPE OUTPUTS) {
  const Block block(queries, keys);
  const KvPipelines<Tile, Tile> pipeline;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    warpgroup_reg_dealloc();
    produce(pipeline, block, k, v);
    cp_async_commit(), cp_async_wait_all();
  } else {
    warpgroup_reg_alloc();
    consume(pipeline, block, MASK_VIEW(block), warpgroup, q, out, LSE);
  }
}
