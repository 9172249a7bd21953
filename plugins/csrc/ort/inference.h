// The dtypes and shapes of a node's outputs, which ONNX Runtime asks for when it loads a graph.
#pragma once

#include <atomic>
#include <deque>
#include <string>

#include "ort/node.h"

namespace trt_attn {

// A dimension is a size, a name, or neither.
struct Dimension {
  int64_t size = -1;
  const char* name = "";
};
struct Declaration {
  DType dtype;
  std::vector<Dimension> shape;
};

inline Declaration FirstInput(const ort::ShapeInferContext* context, size_t rank) {
  ort::TypeAndShape* info;  // owned by the context
  Check(ort::ShapeInferContext_GetInputTypeShape(context, 0, &info));
  const Tensor tensor = Describe(info);
  Declaration input{tensor.dtype, std::vector<Dimension>(rank)};
  if (tensor.shape.size() != rank) return input;
  std::vector<const char*> names(rank);
  Check(ort::GetSymbolicDimensions(info, names.data(), rank));
  for (size_t axis = 0; axis < rank; ++axis) input.shape[axis] = {tensor.shape[axis], names[axis]};
  return input;
}

inline int64_t IntAttribute(const ort::ShapeInferContext* context, const char* name, int64_t otherwise) {
  const ort::Attribute* attribute;
  int64_t value;
  size_t size;
  const bool found = Succeeded(ort::ShapeInferContext_GetAttribute(context, name, &attribute)) &&
                     Succeeded(ort::ReadOpAttr(attribute, ort::kInt, &value, sizeof value, &size));
  return found ? value : otherwise;
}

// Empty if it is absent, or longer than any value that an op takes.
inline std::string ShortTextAttribute(const ort::ShapeInferContext* context, const char* name) {
  const ort::Attribute* attribute;
  char text[16] = {};  // Not every version of ONNX Runtime writes the final NUL.
  size_t size;
  const bool found = Succeeded(ort::ShapeInferContext_GetAttribute(context, name, &attribute)) &&
                     Succeeded(ort::ReadOpAttr(attribute, ort::kString, text, sizeof text - 1, &size));
  return found ? text : "";
}

// What is known of the outputs when the graph loads. Faults are reported later, by the kernel.
inline std::vector<Declaration> Declare(const FusedQKNormRope&, const ort::ShapeInferContext* context) {
  const Declaration qkv = FirstInput(context, 3);
  const int64_t heads = IntAttribute(context, "num_heads", -1), dim = IntAttribute(context, "head_dim", -1);
  const Declaration kv{qkv.dtype, {qkv.shape[0], {}, {IntAttribute(context, "num_kv_heads", heads)}, {dim}}};
  return {{qkv.dtype, {qkv.shape[0], {}, {heads}, {dim}}}, kv, kv};
}

inline std::vector<Declaration> Declare(const FlashAttention&, const ort::ShapeInferContext* context) {
  const Declaration q = FirstInput(context, 4);
  if (!IntAttribute(context, "partial", 0)) return {q};
  return {{DType::kFp32, q.shape}, {DType::kFp32, {q.shape[0], q.shape[2], q.shape[1]}}};
}

inline std::vector<Declaration> Declare(AttentionMerge op, const ort::ShapeInferContext* context) {
  const std::vector<Dimension> shape = FirstInput(context, 4).shape;
  op.out_dtype = ShortTextAttribute(context, "out_dtype");
  if (!IntAttribute(context, "partial", 0)) return {{op.OutDType(), shape}};
  return {{DType::kFp32, shape}, {DType::kFp32, {shape[0], shape[2], shape[1]}}};
}

inline void SetOutputs(const ort::ShapeInferContext* context, const std::vector<Declaration>& outputs) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    std::vector<int64_t> sizes;
    std::vector<const char*> names;
    std::deque<std::string> made_up;
    for (const Dimension& dimension : outputs[index].shape) {
      // The runtime would take an unnamed -1 for a size, and takes equal names for equal sizes.
      static std::atomic<uint64_t> count;
      const bool unknown = dimension.size < 0 && !(dimension.name && *dimension.name);
      if (unknown) made_up.push_back("trt_attn_" + std::to_string(count++));
      sizes.push_back(dimension.size), names.push_back(unknown ? made_up.back().c_str() : dimension.name);
    }
    ort::TypeAndShape* info;
    Check(ort::CreateTensorTypeAndShapeInfo(&info));
    const OwnedTypeAndShape owner(info);
    Check(ort::SetTensorElementType(info, static_cast<int>(outputs[index].dtype)));
    Check(ort::SetDimensions(info, sizes.data(), sizes.size()));
    Check(ort::SetSymbolicDimensions(info, names.data(), names.size()));
    Check(ort::ShapeInferContext_SetOutputTypeShape(context, index, info));
  }
}

}  // namespace trt_attn
