// Finds a node's kernels in a folder of launch files, and takes the first variant that passes its self-check.
#pragma once

#include "core/cuda_launcher.h"

namespace trt_attn {

// The op on the CPU, for the self-check.
struct Reference {
  std::function<Tensors(const Tensors& inputs)> outputs;  // their dtypes and shapes
  std::function<void(const Tensors& inputs, const Tensors& outputs)> run;
};

struct CudaPlan {
  LaunchFile file;
  LoadedVariant variant;

  void Launch(const Tensors& inputs, const Tensors& outputs, cuda::Handle stream, bool crowded = false) const {
    const cuda::Buffer workspace(variant.stored().WorkspaceBytes(inputs), stream);
    variant.Launch(inputs, outputs, workspace.address(), stream, crowded);
  }
};

// For the current context. Nodes that need the same plan share it.
std::shared_ptr<const CudaPlan> PlanFor(const std::string& folder, const std::string& node, const Tensors& inputs,
                                        const Reference& reference);

// Throws unless the plan's variant agrees with the reference on a small random input.
void SelfCheck(const CudaPlan& plan, const Reference& reference);

}  // namespace trt_attn
