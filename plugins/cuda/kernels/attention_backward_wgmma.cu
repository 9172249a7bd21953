// FlashAttention's backward pass in bf16 and fp16 on Hopper (sm_90a), at head sizes 64 and 128. attention_backward.cuh
// has the scheme.
//
// Each of two consumers owns 64 resident rows. dK and dV fill half of its registers, so the products for S and dP read
// those rows from shared memory. The exponentials run under the product for dP, and the rest of one consumer's arithmetic
// under the other's products.
#include "attention_backward.cuh"
#include "hopper.cuh"

static_assert(kBlockD == kHeadDim);

struct Shared {
  static constexpr int kTileBytes = 2 * ResidentTile::kBytes + Pipeline<Stage>::kBytes;
  static_assert(kTileBytes + Pipeline<Stage>::kBarrierBytes == kSharedBytes);
  ResidentTile first{shared_memory()}, second{first.base + ResidentTile::kBytes};
  Pipeline<Stage> stages{second.base + ResidentTile::kBytes, first.base + kTileBytes};
};

// The resident rows arrive with the first stage.
template <bool kForKeys>
DEVICE void produce(const Shared& shared, const Tensors& x, int queries, int keys) {
  const BackwardBlock<kForKeys> block(queries, keys);
  const int steps = block.steps();
  if (steps > 0) block.template copy_resident<kWarpgroupThreads>(x, shared.first, shared.second);
  Step step = block.first_step();
  _Pragma("unroll 1") for (int n = 0; n < steps; ++n, step = block.after(step))
    shared.stages.produce(n, [&](Stage stage) { block.template copy_streamed<kWarpgroupThreads>(x, stage, step); });
  cp_async_commit(), cp_async_wait_all();
}

template <bool kForKeys, class Masks>
DEVICE void consume(const Shared& shared, const Tensors& x, int queries, int keys, int warpgroup, Masks masks) {
  const BackwardBlock<kForKeys> block(queries, keys);
  const SoftmaxBackward<kForKeys> softmax(block, x, consumer_row());
  const int steps = block.steps(), own_rows = (warpgroup - 1) * 64;
  Gradients<kForKeys> gradients;
  Step step = block.first_step();
  _Pragma("unroll 1") for (int n = 0; n < steps; ++n, step = block.after(step)) {
    const Stage stage = shared.stages.consumer_wait(n);
    fence_proxy_async();
    Accumulator<kBlockN> p = {}, ds = {};  // Undefined, they would hold their registers through the whole loop.
    wgmma_async_from_shared<T, kHeadDim / 16>(p, shared.first, own_rows, stage.first());
    wgmma_async_from_shared<T, kHeadDim / 16>(ds, shared.second, own_rows, stage.second());
    wgmma_wait<1>(p);
    softmax.exponentiate(p, block, masks(block.batch, step.head), stage, step);
    fence_operand(p);
    wgmma_wait<0>(ds);
    softmax.differentiate(ds, p, stage);

    Fragment p_operand[kBlockN / 16], ds_operand[kBlockN / 16];
    UNROLL for (int i = 0; i < kBlockN / 16; ++i)
      p_operand[i] = accumulator_to_a<T>(p, 16 * i), ds_operand[i] = accumulator_to_a<T>(ds, 16 * i);
    if constexpr (kForKeys) {
      fence_operand(ds_operand), fence_operand(gradients.of_first);
      wgmma_async<T, true, true>(gradients.of_values, p_operand, stage.second());
    }
    wgmma_async<T, true, true>(gradients.of_first, ds_operand, stage.first());
    wgmma_wait<0>(gradients.of_first);
    if constexpr (kForKeys) fence_operand(gradients.of_values);
    shared.stages.consumer_release(n);
  }
  gradients.store(x, queries, keys, consumer_row());
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) KERNEL(BACKWARD_PARAMETERS) {
  const Shared shared;
  if (threadIdx.x == 0) shared.stages.initialise();
  __syncthreads();
  const auto masks = [&](int batch, int head) { return MASK_VIEW(Block(queries, keys, batch, head, 0)); };
  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    warpgroup_reg_dealloc();
    if (BlockNumber(queries, keys).for_keys) produce<true>(shared, BACKWARD_TENSORS, queries, keys);
    else produce<false>(shared, BACKWARD_TENSORS, queries, keys);
  } else {
    warpgroup_reg_alloc();
    if (BlockNumber(queries, keys).for_keys) consume<true>(shared, BACKWARD_TENSORS, queries, keys, warpgroup, masks);
    else consume<false>(shared, BACKWARD_TENSORS, queries, keys, warpgroup, masks);
  }
}
