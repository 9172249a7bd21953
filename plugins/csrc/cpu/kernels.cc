#include "cpu/kernels.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <thread>

namespace trt_attn {
namespace {

// An exception must not escape into a thread pool. The only one that a task can raise is std::bad_alloc.
ParallelFor Guarded(const ParallelFor& parallel) {
  return [&parallel](size_t count, const std::function<void(size_t)>& task) {
    std::atomic<bool> out_of_memory{false};
    parallel(count, [&](size_t index) {
      try {
        task(index);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    });
    if (out_of_memory) throw std::runtime_error("out of memory for a thread's tiles; use fewer threads");
  };
}

// `choice` is null for dense attention.
void Attend(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
            const BlockChoice* choice = nullptr) {
  const CpuKernels& kernels = ChosenCpuKernels();
  if (op.precision == "fp8" || op.precision == "int8") {
    const VisibleKeys centre(op, inputs, parallel);
    kernels.block_attention(op, inputs, outputs, parallel, &centre, choice);
  } else if (choice) {
    kernels.block_attention(op, inputs, outputs, parallel, nullptr, choice);
  } else {
    kernels.attention(op, inputs, outputs, parallel);
  }
}

}  // namespace

const CpuKernels& ChosenCpuKernels() {
  std::vector<const CpuKernels*> usable{&kPortableKernels};
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, for which not every compiler has a test.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&kAvx2Kernels);
  if (usable.back() == &kAvx2Kernels && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    usable.push_back(&Avx512Kernels());
#endif
  const char* wanted = std::getenv("TRT_ATTN_CPU_KERNELS");
  if (!wanted || !*wanted) return *usable.back();
  std::string names;
  for (const CpuKernels* kernels : usable) {
    if (std::string(wanted) == kernels->name) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("TRT_ATTN_CPU_KERNELS is '" + std::string(wanted) + "'; on this CPU use one of: " + names);
}

int64_t CoreCount() {
  static const int64_t cores = std::max(1u, std::thread::hardware_concurrency());
  return cores;
}

float* Scratch(size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 16 <= floats) lines.resize(floats / 16 + 1);
  return reinterpret_cast<float*>(lines.data());
}

void RunOnCpu(const FusedQKNormRope& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  ChosenCpuKernels().qk_norm_rope(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const FlashAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  Attend(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const SparseAttention& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  const Tensors dense = SparseAttention::DenseInputs(inputs);
  const float* sparsity = static_cast<const float*>(inputs[3].data);
  std::optional<BlockChoice> choice;
  if (sparsity[0] > 0) choice.emplace(op, dense, sparsity, Guarded(parallel));
  Attend(op, dense, outputs, Guarded(parallel), choice ? &*choice : nullptr);
}

void RunOnCpu(const AttentionMerge& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel) {
  ChosenCpuKernels().merge(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const FlashAttentionSplitLse& op, const Tensors& inputs, const Tensors& outputs,
              const ParallelFor& parallel, int64_t) {
  Attend(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const QKNormRopeBackward& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
              int64_t) {
  ChosenCpuKernels().qk_norm_rope_backward(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const AttentionDelta& op, const Tensors& inputs, const Tensors& outputs, const ParallelFor& parallel,
              int64_t) {
  ChosenCpuKernels().delta(op, inputs, outputs, Guarded(parallel));
}

void RunOnCpu(const FlashAttentionBackward& op, const Tensors& inputs, const Tensors& outputs,
              const ParallelFor& parallel, int64_t threads) {
  ChosenCpuKernels().attention_backward(op, inputs, outputs, Guarded(parallel), threads);
}

}  // namespace trt_attn
