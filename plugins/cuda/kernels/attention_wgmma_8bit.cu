// FlashAttention with 8-bit products on Hopper (sm_90a), at head sizes up to 256: Q K^T in e4m3 or int8, and P V in e4m3.
//
// The block is that of attention_wgmma.cu, and the stages hold quantised K and V, 128 keys each. P V has
// an accumulator of its own, which leaves no registers for a second tile of scores. So a consumer's softmax overlaps
// only the other consumer's products. `k` and `v` are not read.
#include "attention_8bit.cuh"
#include "hopper.cuh"

DEVICE void consume(const KvPipelines<KTile, VTile>& pipeline, const Block& block, const KeyView& masks, int warpgroup,
                    const T* q, const QuantizedKv* kv_tiles, Out* out, float* lse) {
  const int first_row = block.first_row + consumer_row();
  const QuantizedKv* first_tile = first_kv_tile(kv_tiles, block);
  const PingPongBarrier ping_pong(warpgroup);
  QuantizedQ queries(q, block, first_row);
  Softmax softmax;
  Accumulator<kBlockD> output = {};

  int n = 0, key = masks.next_tile(0, block);
  const auto step = [&](auto check_bounds) {
    Accumulator<kBlockN> scores;
    const float2 scales = first_tile[u32(key) / kBlockN].scales;
    wgmma_8bit<Qk>(scores, queries.a, pipeline.k.tile(n), [&] { pipeline.k.consumer_release(n); });

    ping_pong.sync();  // In 8 bits the softmax takes longer than the products, so the consumers alternate in it.
    const VTile values = pipeline.v.consumer_wait(n);  // a branch, which stops ptxas from starting the softmax early
    fence_operand(scores);
    Fragment p[kBlockN / 32];
    const RowScale scale = queries.scale.times(scales.x);
    apply_masks<decltype(check_bounds)::value>(scores, block, masks, first_row, key, scale);
    const bool max_changed = softmax_to_a(scores, softmax, scale, scales, p);
    ping_pong.arrive(softmax.row_sum[0] + softmax.row_sum[1]);

    key = masks.next_tile(key + kBlockN, block);
    if (key < block.visible_keys()) pipeline.k.consumer_wait(n + 1);
    fence_proxy_async();
    Accumulator<kBlockD> product;
    wgmma_8bit<e4m3>(product, p, values, [&] { pipeline.v.consumer_release(n); });
    accumulate(output, product, softmax, max_changed);
    ++n;
  };
  if (key < block.visible_keys()) pipeline.k.consumer_wait(0), fence_proxy_async();
#if IS_SPARSE
  masks.for_each_tile(key, block, step);
#else
  _Pragma("unroll 1") while (key + kBlockN <= block.unmasked_keys()) step(BoolConstant<false>());
  _Pragma("unroll 1") while (key < block.visible_keys()) step(BoolConstant<true>());
#endif
  keep_through_loop(queries.a, block.keys);
  restore_mean(softmax, q, kv_tiles, Block(block.queries, block.keys), consumer_row());
  softmax.store(output, Block(block.queries, 0), consumer_row(), out, lse);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(ATTENTION_INPUTS TEMPORARIES int queries, int keys, MASK_SHAPE OUTPUTS) {
  const Block block(queries, keys);
  const KvPipelines<KTile, VTile> pipeline;
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    warpgroup_reg_dealloc();
    kv_tiles = first_kv_tile(kv_tiles, block);
    const KeyView masks = KEY_VIEW(block);
    _Pragma("unroll 1") for (int n = 0, key = masks.next_tile(0, block); key < block.visible_keys(); ++n) {
      const QuantizedKv& kv_tile = kv_tiles[u32(key) / kBlockN];
      pipeline.k.produce(n, [&](const KTile& tile) { copy_keys<kWarpgroupThreads>(tile, kv_tile); });
      pipeline.v.produce(n, [&](const VTile& tile) { copy_values<kWarpgroupThreads>(tile, kv_tile, block); });
      key = masks.next_tile(key + kBlockN, block);
    }
    cp_async_commit(), cp_async_wait_all();
  } else {
    warpgroup_reg_alloc();
    consume(pipeline, block, KEY_VIEW(block), warpgroup, q, kv_tiles, out, LSE);
  }
}
