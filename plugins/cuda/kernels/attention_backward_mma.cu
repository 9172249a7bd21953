// FlashAttention's backward pass on mma.sync, for sm_80 and later. attention_backward.cuh has the scheme.
//
// Each warp owns 16 resident rows. Shared memory holds those of the block, and two stages, so that the next tiles arrive
// under this step's products. The widest heads leave the resident rows in global memory (kResidentInShared), and spread
// the gradients' channels over several blocks.
//
// With kFp32Precision no operand is rounded: fp32 ones, P and dS among them, are split in two TF32 terms.
#include "attention_backward.cuh"

constexpr int kThreads = 2 * kBlockM;
constexpr int kResidentBytes = kResidentInShared ? 2 * ResidentTile::kBytes : 0;
// Unrolling a long product lets the compiler hoist its loads until registers spill.
constexpr int kPanelsUnrolled = kFp32Precision ? 1 : 2;
static_assert(kStages == 2 && kResidentBytes + kStages * Stage::kBytes == kSharedBytes);

// acc = A tile^T, where a(chunk) gives A's fragments.
template <class A>
DEVICE void gemm_transposed(Accumulator<kBlockN>& acc, A a, const StreamedTile& tile) {
  _Pragma("unroll kPanelsUnrolled") for (u32 panel = 0; panel < ceil_div(kPaddedChunks, 8); ++panel) {
    UNROLL for (u32 offset = 0; offset < 8; offset += 2) {
      const u32 chunk = panel * 8 + offset;
      if (kPaddedChunks % 8 && chunk >= kPaddedChunks) break;
      const Fragment left = a(chunk);
      UNROLL for (int row = 0; row < kBlockN; row += 16) mma_n16<T>(acc, row, left, load_b(tile, row, chunk));
    }
  }
}

// Columns [column, +16) of `acc` += a b, for two steps of fp32 `a`, each in two terms, and a 16-bit `b`, which TF32 holds
// exactly. As in mma_n16, the sum starts from zero and takes the small terms first.
template <class E>
DEVICE void mma_n16_widened(Accumulator<kBlockD>& acc, int column, const Fragment (&a)[2][2], const Fragment& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const float2 first = unpack<E>(b.r[2 * half]), second = unpack<E>(b.r[2 * half + 1]);
    const Fragment wide{{__float_as_uint(first.x), __float_as_uint(first.y), __float_as_uint(second.x),
                         __float_as_uint(second.y)}};
    float sum[4] = {};
    UNROLL for (int i = 3; i >= 0; --i) mma<fp32>(sum, a[i % 2][i / 2], wide, i % 2);
    UNROLL for (int i = 0; i < 4; ++i) acc.x[column / 8 + half][i] += sum[i];
  }
}

// acc += weights tile
template <class E = T>
DEVICE void gemm(Accumulator<kBlockD>& acc, Accumulator<kBlockN>& weights, const StreamedTile& tile) {
  UNROLL for (int row = 0; row < kBlockN; row += 2 * kPerChunk) {
    if constexpr (kFp32Precision && sizeof(E) == 2) {
      Fragment a[2][2];
      UNROLL for (int i = 0; i < 2; ++i) split_tf32(accumulator_to_a<fp32>(weights, row + 8 * i), a[i][0], a[i][1]);
      UNROLL for (int column = 0; column < kBlockD; column += 16)
        mma_n16_widened<E>(acc, column, a, load_b_trans<E>(tile, row, column));
    } else {
      const Fragment a = accumulator_to_a<E>(weights, row);
      UNROLL for (int column = 0; column < kBlockD; column += 16)
        mma_n16<E>(acc, column, a, load_b_trans<E>(tile, row, column));
    }
  }
}

template <bool kForKeys, class Masks>
DEVICE void run(const Tensors& x, int queries, int keys, Masks masks) {
  const BackwardBlock<kForKeys> block(queries, keys);
  const ResidentTile first{shared_memory()}, second{first.base + ResidentTile::kBytes};
  const auto stage_of = [&](u32 n) { return Stage{first.base + kResidentBytes + n % kStages * Stage::kBytes}; };
  const int warp_row = threadIdx.x / 32 * 16, steps = block.steps();
  const auto resident = [&](const ResidentTile& tile, const T* rows) {
    return [&, rows](int chunk) {
      if constexpr (kResidentInShared) return load_a(tile, warp_row, 0, chunk);
      const auto start = [&](int row) { return rows + block.offset(min(row, block.rows() - 1)); };
      return load_a_from_global(start, block.first_row + warp_row, chunk);
    };
  };
  const auto own_channels = [&](StreamedTile tile) {
    return StreamedTile{tile.base + block.first_column / kPerChunk / 8 * StreamedTile::kPanelBytes};
  };

  Step step = block.first_step();
  if (steps > 0) {
    if constexpr (kResidentInShared) block.template copy_resident<kThreads>(x, first, second);
    block.template copy_streamed<kThreads>(x, stage_of(0), step);
  }
  const SoftmaxBackward<kForKeys> softmax(block, x, warp_row);
  Gradients<kForKeys> gradients;
  _Pragma("unroll 1") for (int n = 0; n < steps; ++n, step = block.after(step)) {
    cp_async_commit(), cp_async_wait_all();
    __syncthreads();  // this stage is visible, and the other is free
    if (n + 1 < steps) {  // Split operands leave no registers for the block's addresses, so these are worked out afresh.
      const auto same = kFp32Precision ? BackwardBlock<kForKeys>(queries, keys) : block;
      same.template copy_streamed<kThreads>(x, stage_of(n + 1), block.after(step));
    }

    const Stage stage = stage_of(n);
    Accumulator<kBlockN> p = {}, ds = {};
    gemm_transposed(p, resident(first, kForKeys ? x.k : x.q), stage.first());
    softmax.exponentiate(p, block, masks(block.batch, step.head), stage, step);
    if constexpr (kForKeys) gemm(gradients.of_values, p, own_channels(stage.second()));
    gemm_transposed(ds, resident(second, kForKeys ? x.v : x.d_out), stage.second());
    softmax.differentiate(ds, p, stage);
    gemm(gradients.of_first, ds, own_channels(stage.first()));
  }
  gradients.store(x, queries, keys, read_thread_index() / 32 * 16);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) KERNEL(BACKWARD_PARAMETERS) {
  const auto masks = [&](int batch, int head) { return MASK_VIEW(Block(queries, keys, batch, head, 0)); };
  if (BlockNumber(queries, keys).for_keys) run<true>(BACKWARD_TENSORS, queries, keys, masks);
  else run<false>(BACKWARD_TENSORS, queries, keys, masks);
}
