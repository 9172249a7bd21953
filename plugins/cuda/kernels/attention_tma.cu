// FlashAttention in bf16 and fp16 on Hopper (sm_90a), at head sizes 64 and 128: the main loop for persistent.cuh.
//
// The arithmetic is that of attention_wgmma.cu. A consumer starts the scores of tile n together with the output of tile
// n - 1. It releases K as soon as it has the scores, and V halfway through the softmax, by when that product has ended.
#include "attention.cuh"

using Operand = T;
using KTile = SharedTile<kBlockN, kHeadDim / 8>;
using VTile = KTile;
using Softmax = OnlineSoftmax<8>;

#include "persistent.cuh"

DEVICE void attend(Consumer& self, const Block& block, const KeyView& masks, Queries& queries, const QuantizedKv*,
                   Softmax& softmax, Accumulator<kBlockD>& output) {
  const Shared& shared = self.shared;
  u32& n = self.n;
  KeyCursor at(masks, block);
  Fragment p[kBlockN / 16];
  const auto step = [&](auto first) {
    constexpr bool kFirst = decltype(first)::value;
    Accumulator<kBlockN> scores;
    const VTile values = kFirst ? VTile{} : shared.v.consumer_wait(n - 1);
    const KTile keys = shared.k.consumer_wait(n);
    self.ping_pong.sync();
    wgmma_async<T, false, false>(scores, queries, keys);
    if constexpr (!kFirst) wgmma_async<T, true, true>(output, p, values);
    self.ping_pong.arrive();

    wgmma_wait<!kFirst>(scores);
    shared.k.consumer_release(n);
    at.mask(scores, masks, block);
    const bool max_changed = softmax.update_max(scores);
    softmax.exponentiate(scores, {}, [&] {
      if constexpr (!kFirst) {
        // This wait passes at once. It is a branch, which stops ptxas from moving the next one above the softmax.
        fence_operand(scores);
        shared.v.consumer_wait(n - 1);
        wgmma_wait<0>(output);
        shared.v.consumer_release(n - 1);
      }
    });
    UNROLL for (int i = 0; i < kBlockN / 16; ++i) p[i] = accumulator_to_a<T>(scores, 16 * i);
    if (!kFirst && max_changed) softmax.rescale(output);
    ++n, at.advance(masks, block);
  };
  if (at.key >= block.visible_keys()) return;
  step(BoolConstant<true>());
  _Pragma("unroll 1") while (at.key < block.visible_keys()) step(BoolConstant<false>());
  keep_through_loop(queries, block.keys);
  wgmma_async<T, true, true>(output, p, shared.v.consumer_wait(n - 1));
  wgmma_wait<0>(output);
  shared.v.consumer_release(n - 1);
}
