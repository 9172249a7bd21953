// FlashAttention with 8-bit products on Hopper (sm_90a), at head sizes 64 and 128: the main loop for persistent.cuh.
//
// The arithmetic, and the order of a consumer's steps, are those of attention_wgmma_8bit.cu.
#include "attention_8bit.cuh"

using Operand = u8;

#include "persistent.cuh"

DEVICE void attend(Consumer& self, const Block& block, const KeyView& masks, Queries& wide, const QuantizedKv* kv_tiles,
                   Softmax& softmax, Accumulator<kBlockD>& output) {
  const Shared& shared = self.shared;
  const QuantizedKv* first_tile = first_kv_tile(kv_tiles, block);
  QuantizedQ queries(wide);
  u32& n = self.n;
  _Pragma("unroll 1") for (KeyCursor at(masks, block); at.key < block.visible_keys(); ++n, at.advance(masks, block)) {
    const float2 scales = first_tile[u32(at.key) / kBlockN].scales;
    Accumulator<kBlockN> scores;
    wgmma_8bit<Qk>(scores, queries.a, shared.k.consumer_wait(n), [&] { shared.k.consumer_release(n); });

    self.ping_pong.sync();  // In 8 bits the softmax takes longer than the products, so the consumers alternate in it.
    const VTile values = shared.v.consumer_wait(n);  // a branch, which stops ptxas from starting the softmax early
    fence_operand(scores);
    Fragment p[kBlockN / 32];
    const RowScale scale = queries.scale.times(scales.x);
    at.mask(scores, masks, block, scale);
    const bool max_changed = softmax_to_a(scores, softmax, scale, scales, p);
    self.ping_pong.arrive(softmax.row_sum[0] + softmax.row_sum[1]);

    Accumulator<kBlockD> product;
    wgmma_8bit<e4m3>(product, p, values, [&] { shared.v.consumer_release(n); });
    accumulate(output, product, softmax, max_changed);
  }
  keep_through_loop(queries.a, block.keys);
}
