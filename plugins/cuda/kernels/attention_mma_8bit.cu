// FlashAttention with 8-bit products on mma.sync, for sm_89 and sm_120: Q K^T in e4m3 or int8, and P V in e4m3.
//
// Each warp keeps 16 rows of Q, and of the output, in registers. Shared memory holds one tile's K and V, 128 keys,
// and the copies overlap the products as in attention_mma.cu. `k` and `v` are not read.
#include "attention_8bit.cuh"

constexpr int kThreads = kBlockM / 16 * 32;
static_assert(KTile::kBytes + VTile::kBytes == kSharedBytes);

// A times the transpose of the tile's first kWidth rows.
template <class E, int kWidth, int kSteps, class Tile>
DEVICE Accumulator<kWidth> product(const Fragment (&a)[kSteps], const Tile& tile) {
  Accumulator<kWidth> acc;
  begin_sums<E>(acc);
  UNROLL for (int step = 0; step < kSteps; ++step) {
    __syncwarp();  // stops ptxas from hoisting loads until it spills
    UNROLL for (int row = 0; row < kWidth; row += 16)
      mma_n16<E>(acc, row, a[step], load_b(tile, row, 2 * step));
  }
  if constexpr (kSame<E, s8>) end_sums(acc, {1, 1});
  return acc;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(ATTENTION_INPUTS TEMPORARIES int queries, int keys, MASK_SHAPE OUTPUTS) {
  const Block block(queries, keys);
  const KeyView masks = KEY_VIEW(block);
  const KTile k_tile{shared_memory()};
  const VTile v_tile{k_tile.base + KTile::kBytes};
  const int first_row = block.first_row + threadIdx.x / 32 * 16, end = block.visible_keys();
  int first_key = masks.next_tile(0, block), unmasked = masks.unmasked_until(first_key, block);
  const QuantizedKv* kv_tile = first_kv_tile(kv_tiles, block) + u32(first_key) / kBlockN;

#if IS_SPARSE  // The mask is seldom read, so its address holds no registers through the loop.
  const auto with_fresh_mask = [&] { return masks.with_mask(MASK_VIEW(Block(queries, keys))); };
#else
  const auto with_fresh_mask = [&] { return masks; };
#endif

  if (first_key < end) copy_keys<kThreads>(k_tile, *kv_tile);
  cp_async_commit();
  const QuantizedQ rows(q, block, first_row);
  Softmax softmax;
  Accumulator<kBlockD> output = {};
  _Pragma("unroll 1") while (first_key < end) {
    const bool run_ends = kJumps && first_key + kBlockN >= unmasked;
    const int next = run_ends ? masks.next_tile(first_key + kBlockN, block) : first_key + kBlockN;
    cp_async_wait_all();  // K
    __syncthreads();    // K is visible, and V is free
    copy_values<kThreads>(v_tile, *kv_tile, block);
    cp_async_commit();
    const float2 scales = kv_tile->scales;
    Accumulator<kBlockN> scores = product<Qk, kBlockN>(rows.a, k_tile);

    cp_async_wait_all();  // V
    __syncthreads();    // V is visible, and K is free
    kv_tile += u32(next - first_key) / kBlockN;
    if (next < end) copy_keys<kThreads>(k_tile, *kv_tile);
    cp_async_commit();

    Fragment p[kBlockN / 32];
    const RowScale scale = rows.scale.times(scales.x);
    if (first_key + kBlockN <= unmasked)
      apply_masks<false>(scores, block, masks, first_row, first_key, scale);
    else
      apply_masks<true>(scores, block, with_fresh_mask(), first_row, first_key, scale);
    softmax_to_a(scores, softmax, scale, scales, p);
    output.scale_and_add(softmax.correction, product<e4m3, kBlockD>(p, v_tile), softmax.tile_scale);
    first_key = next;
    if (run_ends) unmasked = masks.unmasked_until(next, block);
  }

  queries = read_again(queries);
  const int local_row = read_thread_index() / 32 * 16;
  restore_mean(softmax, q, kv_tiles, Block(queries, keys), local_row);
  softmax.store(output, Block(queries, 0), local_row, out, LSE);
}
