// The arithmetic of attention_tma.cu's 128 x 128 tile within 48 KB, for deterministic or sparse attention.
//
// The products are the same instructions in the same order, but their operands arrive in slices of 16 KB: K by 64
// channels, and V by as many keys as fit. Three slices fill the shared memory and leave no room for mbarriers, so there
// is no producer. Both warpgroups copy, two slices ahead of the one that they multiply.
#include "attention.cuh"
#include "wgmma.cuh"

constexpr int kThreads = 256, kSlices = kHeadDim / 64, kSliceKeys = kBlockN / kSlices;
constexpr int kPitch = kKvHeads * kHeadDim;
using KSlice = SharedTile<kBlockN, 8>;
using VSlice = SharedTile<kSliceKeys, kHeadDim / 8>;
static_assert(kBlockM == 128 && kBlockD == kHeadDim && 3 * KSlice::kBytes == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(ATTENTION_INPUTS TEMPORARIES int queries, int keys, MASK_SHAPE OUTPUTS) {
  const Block block(queries, keys);
  const KeyView masks = KEY_VIEW(block);
  const int first_row = block.first_row + threadIdx.x / 32 * 16, end = block.visible_keys();
  const auto stage = [](u32 n) { return shared_memory() + n % 3 * KSlice::kBytes; };
  // A tile's slices are those of K, then those of V.
  const auto copy = [&](u32 to, int key, int slice) {
    const int skipped = slice < kSlices ? 0 : (slice - kSlices) * kSliceKeys;
    const i64 offset = block.kv_offset() + i64(key + skipped) * kPitch;
    const int rows = (IS_SPARSE ? keys : end) - key;
#if IS_SPARSE
    if (key >= block.first_mean()) {
      if (slice < kSlices) copy_means<kThreads, false>(KSlice{to}, key_blocks, block, key, 64 * slice, 8);
      else copy_means<kThreads, true>(VSlice{to}, key_blocks, block, key + skipped, 0, kHeadDim / 8);
      return cp_async_commit();
    }
#endif
    if (slice < kSlices) KSlice{to}.copy_async<kThreads, kPitch * sizeof(T)>(k + offset + 64 * slice, rows);
    else VSlice{to}.copy_async<kThreads, kPitch * sizeof(T)>(v + offset, rows - skipped);
    cp_async_commit();
  };
  int key = masks.next_tile(0, block);
  copy(stage(0), key, 0), copy(stage(1), key, 1);

  Fragment rows[kSlices][4];
  UNROLL for (int i = 0; i < 4 * kSlices; ++i) rows[i / 4][i % 4] = load_q_fragment(q, block, first_row, 2 * i);
  OnlineSoftmax<8> softmax;
  Accumulator<kBlockD> output = {};
  _Pragma("unroll 1") for (u32 n = 0; key < end;) {
    const int next = masks.next_tile(key + kBlockN, block);
    const auto next_slice = [&](int slice) {
      cp_async_wait<1>();
      fence_proxy_async();
      __syncthreads();  // this slice is visible, and the last one is free
      copy(stage(n + 2), slice + 2 < 2 * kSlices ? key : next, (slice + 2) % (2 * kSlices));
      return stage(n++);
    };
    Accumulator<kBlockN> scores;
    wgmma_async<T, false, false>(scores, rows[0], KSlice{next_slice(0)}), wgmma_wait<0>(scores);
    if constexpr (kSlices == 2)
      wgmma_async<T, false, true>(scores, rows[kSlices - 1], KSlice{next_slice(1)}), wgmma_wait<0>(scores);

    const bool is_plain = (IS_SPARSE || !HAS_MASK) && key + kBlockN <= masks.unmasked_until(key, block);
    if (!is_plain) apply_masks<true>(scores, block, masks, first_row, key);
    else apply_masks<false>(scores, block, masks, first_row, key);
    if (softmax.update_max(scores)) softmax.rescale(output);
    softmax.exponentiate(scores);
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      Fragment p[kSliceKeys / 16];
      UNROLL for (int i = 0; i < kSliceKeys / 16; ++i) p[i] = accumulator_to_a<T>(scores, slice * kSliceKeys + 16 * i);
      wgmma_async<T, true, true>(output, p, VSlice{next_slice(kSlices + slice)}), wgmma_wait<0>(output);
    }
    key = next;
  }
  UNROLL for (int slice = 0; slice < kSlices; ++slice) keep_through_loop(rows[slice], keys);
  cp_async_wait_all();  // the last two only write zeros, but must not outlive the block
  softmax.store(output, Block(queries, 0), read_thread_index() / 32 * 16, out, LSE);
}
