// The CPU kernels. They compute in fp32 whatever `precision` says, and their bits never depend on the batch or the
// thread count, so `deterministic` always holds.
#pragma once

#include <functional>

#include "core/contract.h"

namespace trt_attn {

// Runs task(0) to task(count - 1), in any order and on any threads. Tasks do not throw.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& task)>;

// The inputs have passed the op's checks, and the outputs are allocated.
void RunOnCpu(const FusedQKNormRope& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
void RunOnCpu(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);
void RunOnCpu(const AttentionMerge& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel);

// One build of the kernels. Their headers are compiled once for each instruction set.
struct CpuKernels {
  const char* name;
  void (*qk_norm_rope)(const FusedQKNormRope&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*attention)(const FlashAttention&, const Tensors&, const Tensors&, const ParallelFor&);
  void (*merge)(const AttentionMerge&, const Tensors&, const Tensors&, const ParallelFor&);
};
extern const CpuKernels kPortableKernels, kAvx2Kernels;

// The best build that this CPU runs, or the one that TRT_ATTN_CPU_KERNELS names.
const CpuKernels& ChosenCpuKernels();

int64_t CoreCount();

// A thread's working memory, aligned to a cache line and kept between calls. Throws std::bad_alloc.
float* Scratch(size_t floats);

}  // namespace trt_attn
