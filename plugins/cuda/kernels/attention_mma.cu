// FlashAttention on mma.sync, for sm_80 and later.
//
// A block of 4 warps takes kBlockM queries of one head through all keys, kBlockN at a time. Each warp keeps
// kMmaTilesM tiles of 16 rows in registers: their scores, softmax state and kBlockD channels of output. Shared memory
// holds one tile each of K, V and Q. V's copy runs under Q K^T, and the next K's under P V.
// The widest heads leave Q in global memory (kQInShared), and spread their channels over several blocks.
//
// With kFp32Precision no operand is rounded: fp32 ones are split in two TF32 terms, and beside 16-bit V P is split
// in three bf16 or two fp16 terms. Tensor cores truncate their sums, so these products start from zero in each step.
//
// With IS_8BIT, for GPUs that have no e4m3, Q K^T is in int8: K comes as QuantizedKv tiles, and Q is quantised on its way
// into shared memory.
#include "attention.cuh"
#if IS_8BIT
#include "quantized_q.cuh"
using Key = Qk;
#else
using Key = T;
#endif

constexpr int kThreads = 128, kMmaTilesM = kBlockM / 64;
constexpr int kPerChunk = 16 / sizeof(T), kMmaK = 2 * kPerChunk;  // elements in a chunk, and in one product's depth
constexpr int kHeadChunks = kHeadDim / kPerChunk, kPaddedChunks = ceil_div(kHeadDim * sizeof(Key), 32) * 2;
constexpr int kTerms = !kFp32Precision || kSame<T, fp32> ? 1 : kSame<T, bf16> ? 3 : 2;
// Unrolling a long Q K^T lets the compiler hoist its loads until registers spill.
constexpr int kPanelsUnrolled = kQInShared && sizeof(T) == 2 ? 4 : 1;
constexpr int kQPitch = kHeads * kHeadDim * sizeof(T), kKvPitch = kKvHeads * kHeadDim * sizeof(T);

using KTile = SharedTile<kBlockN, kPaddedChunks>;
using VTile = SharedTile<kBlockN, kBlockD / kPerChunk>;
using QTile = SharedTile<kBlockM, kPaddedChunks>;
using Softmax = OnlineSoftmax<kFp32Precision ? 0 : 8, kTerms == 2 ? 14 : 0>;
constexpr int kWaitingBytes = IS_8BIT ? 4 * kBlockM + 16 : 0;
static_assert(KTile::kBytes + VTile::kBytes + (kQInShared ? QTile::kBytes : 0) + kWaitingBytes == kSharedBytes);
static_assert(kQInShared || !IS_8BIT);

DEVICE void gemm_pv(Accumulator<kBlockD> (&acc)[kMmaTilesM], Accumulator<kBlockN> (&probabilities)[kMmaTilesM],
                                const VTile& values) {
  UNROLL for (int key = 0; key < kBlockN; key += kMmaK) {
    Fragment p[kMmaTilesM][kTerms];
    UNROLL for (int t = 0; t < kMmaTilesM; ++t) {
      UNROLL for (int term = 0; term < kTerms; ++term)
        p[t][term] = accumulator_to_a<T, (kTerms > 1)>(probabilities[t], key);
    }
    UNROLL for (int column = 0; column < kBlockD; column += 16) {
      const Fragment v = load_b_trans<T>(values, key, column);
      UNROLL for (int t = 0; t < kMmaTilesM; ++t) {
        UNROLL for (int term = kTerms - 1; term >= 0; --term) mma_n16<T>(acc[t], column, p[t][term], v);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(ATTENTION_INPUTS TEMPORARIES int queries, int keys, MASK_SHAPE OUTPUTS) {
  const Block block(queries, keys);
  // A key mask is seldom read, so its address is worked out afresh and holds no registers through the main loop.
  const auto masks = [&](bool afresh = true) { return MASK_VIEW(kKeyMask && afresh ? Block(queries, keys) : block); };
#if IS_SPARSE
  const SparseView chosen = KEY_VIEW(block);
  const auto view = [&](bool afresh = true) { return chosen.with_mask(masks(afresh)); };
#else
  const auto view = masks;
#endif
  const KTile k_tile{shared_memory()};
  const VTile v_tile{k_tile.base + KTile::kBytes};
  const QTile q_tile{v_tile.base + VTile::kBytes};
  const int warp_row = threadIdx.x / 32 * kMmaTilesM * 16, first_row = block.first_row + warp_row;
  const int end = block.visible_keys(), v_chunks = kHeadChunks - block.first_column / kPerChunk;
  int first_key = view().next_tile(0, block);
  k += block.kv_offset();
  v += block.kv_offset() + block.first_column;
  // The pointers step from tile to tile, unless they may jump. The other way round, both spill.
  constexpr i64 kKeyStride = kKvHeads * kHeadDim;
  const auto at = [](const T* rows, int key) { return kJumps ? rows + key * kKeyStride : rows; };

  // `rows` counts up to the last real key. Past that come the means of sparse attention.
  const auto copy = [&](const auto& tile, auto values, int key, int rows, bool may_be_means) {
    constexpr bool kValues = decltype(values)::value;
    const int chunks = kValues ? v_chunks : kHeadChunks;
#if IS_SPARSE
    if (may_be_means && key >= block.first_mean()) {
      const Block afresh(queries, keys);
      return copy_means<kThreads, kValues>(tile, key_blocks, afresh, key, kValues * afresh.first_column, chunks);
    }
#endif
    tile.template copy_async<kThreads, kKvPitch>(at(kValues ? v : k, key), rows, chunks);
  };
  const int real_end = IS_SPARSE ? keys : end, key_end = IS_8BIT ? end : real_end;
#if IS_8BIT
  // The products need every register, so this waits in shared memory, after Q.
  struct Waiting {
    float2 row_scales[kThreads / 4][kMmaTilesM];
    alignas(16) u32 first_tile;  // of the head, among the QuantizedKv
  };
  static_assert(sizeof(Waiting) == kWaitingBytes);
  extern __shared__ __align__(1024) u8 shared_bytes[];
  Waiting& waiting = *reinterpret_cast<Waiting*>(shared_bytes + kSharedBytes - kWaitingBytes);
  const auto kv_tile = [&](u32 key) -> const QuantizedKv& { return kv_tiles[waiting.first_tile + key / kKeyBlock]; };
  const auto copy_keys = [&](int key, int rows) {
    if (rows > 0) k_tile.copy_async<kThreads, kPaddedDim>(kv_tile(key).k[u32(key) % kKeyBlock]);
  };
  const auto key_scale = [&](int key) { return kv_tile(key).scales.x; };
  const auto dequantize = [&](Accumulator<kBlockN>& scores, int t, float k_scale) {
    end_sums(scores, times(waiting.row_scales[read_thread_index() / 4][t], k_scale));
  };
  if (threadIdx.x == 0) waiting.first_tile = (block.batch * kKvHeads + block.kv_head()) * tile_count(keys);
  __syncthreads();
  copy_keys(first_key, key_end - first_key);
  UNROLL for (int t = 0; t < kMmaTilesM; ++t) {
    const QuantizedQ rows(q, block, first_row + 16 * t);
    UNROLL for (int step = 0; step < rows.kSteps; ++step) store_a(q_tile, warp_row + 16 * t, 2 * step, rows.a[step]);
    if (lane_index() % 4 == 0) waiting.row_scales[read_thread_index() / 4][t] = {rows.factors[0], rows.factors[1]};
  }
#else
  const auto copy_keys = [&](int key, int rows) { copy(k_tile, BoolConstant<false>(), key, rows, true); };
  const auto key_scale = [](int) { return 1.f; };
  const auto dequantize = [](Accumulator<kBlockN>&, int, float) {};
  if constexpr (kQInShared)
    q_tile.copy_async<kThreads, kQPitch>(q + block.q_offset(block.first_row), queries - block.first_row, kHeadChunks);
  copy_keys(first_key, key_end - first_key);
#endif
  cp_async_commit();

  Softmax softmax[kMmaTilesM];
  Accumulator<kBlockD> output[kMmaTilesM] = {};
  const auto step = [&](auto check_bounds) {  // Away from the edge, this tile is whole, and unless sparse so is the next.
    constexpr bool kCheckBounds = decltype(check_bounds)::value, kCheckNext = kCheckBounds || IS_SPARSE;
    cp_async_wait_all();  // K
    __syncthreads();    // K is visible, and V is free
    copy(v_tile, BoolConstant<true>(), first_key, kCheckBounds ? real_end - first_key : kBlockN, kCheckBounds);
    cp_async_commit();

    const float k_scale = key_scale(first_key);
    Accumulator<kBlockN> scores[kMmaTilesM];
    UNROLL for (int t = 0; t < kMmaTilesM; ++t) begin_sums<Key>(scores[t]);
    _Pragma("unroll kPanelsUnrolled") for (u32 panel = 0; panel < ceil_div(kPaddedChunks, 8); ++panel) {
      UNROLL for (u32 offset = 0; offset < 8; offset += 2) {
        const u32 chunk = panel * 8 + offset;
        if (kPaddedChunks % 8 && chunk >= kPaddedChunks) break;
        Fragment a[kMmaTilesM];
        UNROLL for (int t = 0; t < kMmaTilesM; ++t)
          a[t] = kQInShared ? load_a(q_tile, warp_row, 16 * t, chunk)
                                   : load_q_fragment(q, block, first_row + 16 * t, chunk);
        UNROLL for (int key = 0; key < kBlockN; key += 16) {
          const Fragment b = load_b(k_tile, key, chunk);
          UNROLL for (int t = 0; t < kMmaTilesM; ++t) mma_n16<Key>(scores[t], key, a[t], b);
        }
      }
    }

    const int next = kCheckNext ? view(kCheckBounds).next_tile(first_key + kBlockN, block) : first_key + kBlockN;
    cp_async_wait_all();  // V
    __syncthreads();    // V is visible, and K is free
    if constexpr (!kJumps) k += kBlockN * kKeyStride, v += kBlockN * kKeyStride;
    copy_keys(next, kCheckNext ? key_end - next : kBlockN);
    cp_async_commit();

    const KeyView mask = view(kCheckBounds);
    UNROLL for (int t = 0; t < kMmaTilesM; ++t) {
      dequantize(scores[t], t, k_scale);
      apply_masks<kCheckBounds>(scores[t], block, mask, first_row + 16 * t, first_key);
      if (softmax[t].update_max(scores[t]) && kTerms == 1) softmax[t].rescale(output[t]);
    }
    UNROLL for (int t = 0; t < kMmaTilesM; ++t) softmax[t].exponentiate(scores[t]);
    if constexpr (kTerms > 1) {
      Accumulator<kBlockD> product[kMmaTilesM] = {};
      gemm_pv(product, scores, v_tile);
      UNROLL for (int t = 0; t < kMmaTilesM; ++t)
        output[t].scale_and_add(softmax[t].correction, product[t], softmax[t].tile_scale);
    } else {
      gemm_pv(output, scores, v_tile);
    }
    first_key = next;
  };
#if IS_SPARSE
  chosen.for_each_tile(first_key, block, step);
#else
  if constexpr (kKeyMask) {
    _Pragma("unroll 1") while (first_key < end) {
      const int unmasked = masks().unmasked_until(first_key, block);
      _Pragma("unroll 1") while (first_key + 2 * kBlockN <= unmasked) step(BoolConstant<false>());
      step(BoolConstant<true>());
    }
  } else {
    _Pragma("unroll 1") while (first_key + 2 * kBlockN <= block.unmasked_keys()) step(BoolConstant<false>());
    _Pragma("unroll 1") while (first_key < end) step(BoolConstant<true>());
  }
#endif
  cp_async_wait_all();  // the last one only writes zeros, but must not outlive the block

  if constexpr (IS_8BIT) queries = read_again(queries);
  UNROLL for (int t = 0; t < kMmaTilesM; ++t) {
    const auto local_row = [&] { return (read_thread_index() / 32 * kMmaTilesM + t) * 16; };
#if STORES_MEAN
    restore_mean(softmax[t], q, kv_tiles, Block(queries, keys), local_row());
#endif
    softmax[t].store(output[t], Block(queries, 0), local_row(), out, LSE);
  }
}
