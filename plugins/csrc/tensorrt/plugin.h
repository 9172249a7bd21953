// The IPluginV3 of every op. What is particular to an op comes from its Node.
#pragma once

#include "tensorrt/node.h"

namespace trt_attn {

// Engines name these. An engine may run on another engine's copy of this library, so the version must rise whenever
// an older copy could not run a new engine's fields.
constexpr const char *kPluginNamespace = "trt_attn", *kPluginVersion = "1";

// TensorRT owns the result.
nvinfer1::v_1_0::IPluginV3* NewPlugin(const std::string& layer, std::shared_ptr<Node> node);

}  // namespace trt_attn
