// The CPU kernels. They compute in fp32, and 8-bit attention rounds its operands first. Their bits never depend on the
// batch or the thread count, so `deterministic` always holds.
#pragma once

#include "cpu/backward_ops.h"
#include "cpu/key_summaries.h"
#include "cpu/parallel.h"

namespace trt_attn {

// The inputs have passed the op's checks, and the outputs are allocated.
void RunOnCpu(const FusedQKNormRope& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
void RunOnCpu(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
void RunOnCpu(const SparseAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
void RunOnCpu(const AttentionMerge& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
// The ops that only PyTorch runs also get the number of `threads` behind `parallel`, to share out their work by.
void RunOnCpu(const FlashAttentionSplitLse& op, const Tensors& inputs, const Tensors& outputs,
              const ParallelFor& parallel, int64_t threads);
void RunOnCpu(const QKNormRopeBackward& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
              int64_t threads);
void RunOnCpu(const AttentionDelta& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
              int64_t threads);
void RunOnCpu(const FlashAttentionBackward& op, const Tensors& inputs, const Tensors& outputs,
              const ParallelFor& parallel, int64_t threads);

// One build of the kernels. Their headers are compiled once for each instruction set.
struct CpuKernels {
  const char* name;
  void (*qk_norm_rope)(const FusedQKNormRope&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*attention)(const FlashAttention&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*block_attention)(const FlashAttention&, const Tensors&, const Tensors&, const ParallelFor&, const VisibleKeys*,
                          const BlockChoice*);
  void (*merge)(const AttentionMerge&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*qk_norm_rope_backward)(const QKNormRopeBackward&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*delta)(const AttentionDelta&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*attention_backward)(const FlashAttentionBackward&, const Tensors&, const Tensors&, const ParallelFor&, int64_t);
};
extern const CpuKernels kPortableKernels, kAvx2Kernels;
const CpuKernels& Avx512Kernels();

// The best build that this CPU runs, or the one that TRT_ATTN_CPU_KERNELS names.
const CpuKernels& ChosenCpuKernels();

int64_t CoreCount();

// A thread's working memory, aligned to a cache line and kept between calls. Throws std::bad_alloc.
float* Scratch(size_t floats);

}  // namespace trt_attn
