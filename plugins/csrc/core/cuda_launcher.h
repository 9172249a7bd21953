// Launches the cubins that the package compiled ahead, for ONNX Runtime and TensorRT alike. Nothing here chooses a
// tile or knows an op's arithmetic.
#pragma once

#include <functional>
#include <memory>

#include "core/cuda_driver.h"
#include "core/launch_file.h"

namespace trt_attn {

// The bytes of the cubin with that name.
using CubinSource = std::function<std::string(const std::string& name)>;

// A variant's kernels in the current context. A cubin is loaded there once, for as long as any variant uses it.
class LoadedVariant {
 public:
  LoadedVariant(const StoredVariant& stored, const CubinSource& cubins);

  const StoredVariant& stored() const { return stored_; }

  // `workspace` has stored().WorkspaceBytes(inputs), and may be null if that is 0. Nothing is allocated or awaited, so
  // a stream may be capturing.
  // For a self-check, a `crowded` persistent grid has so few clusters that each takes at least three tiles.
  void Launch(const Tensors& inputs, const Tensors& outputs, cuda::Address workspace, cuda::Handle stream,
              bool crowded = false) const;

 private:
  struct Kernel {
    std::shared_ptr<void> module;
    cuda::Handle function;
    int32_t max_blocks;
  };
  StoredVariant stored_;
  std::vector<Kernel> kernels_;
};

}  // namespace trt_attn
