// The IPluginV3 of every op. What is particular to an op comes from its Node.
#pragma once

#include "tensorrt/node.h"

namespace trt_attn {

// Engines name these. An engine may run on another engine's copy of this library, so add a version whenever an older
// copy could not run a new engine's nodes. `build` writes the last. Copies that have only "1" refuse every RoPE table but
// [tokens, head_dim / 2], precision=int8, and variants with several temporaries.
constexpr const char *kPluginNamespace = "trt_attn", *kPluginVersions[] = {"1", "2"};

// TensorRT owns the result.
nvinfer1::v_1_0::IPluginV3* NewPlugin(const std::string& layer, const char* version, std::shared_ptr<Node> node);

}  // namespace trt_attn
