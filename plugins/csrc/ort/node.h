// Reads a node's attributes and tensors from ONNX Runtime, and turns exceptions into OrtStatus.
#pragma once

#include <memory>
#include <stdexcept>

#include "core/contract.h"
#include "ort/abi.h"

namespace trt_attn {

inline void Check(ort::Status* status) {
  if (!status) return;
  const std::string message = ort::GetErrorMessage(status);
  ort::ReleaseStatus(status);
  throw std::runtime_error(message);
}

inline bool Succeeded(ort::Status* status) {
  if (status) ort::ReleaseStatus(status);
  return !status;
}

// No exception may cross the C interface.
template <class F>
ort::Status* AsStatus(const char* op_name, F&& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    const bool bad_input = dynamic_cast<const std::invalid_argument*>(&error);
    const std::string message = std::string(op_name) + ": " + error.what() + ".";
    return ort::CreateStatus(bad_input ? ort::kInvalidArgument : ort::kFail, message.c_str());
  }
}

// A field visitor that fills members from a node. An absent attribute leaves the default.
class AttributeReader {
 public:
  explicit AttributeReader(const ort::KernelInfo* info) : info_(info) {}

  template <class T>
  void operator()(const char* name, T& member) const {
    if (Read(name, member)) return;
    // ONNX Runtime reports a wrong type as absence, and the default must not replace what the author meant.
    int64_t integer;
    float real;
    std::string text;
    size_t size;
    if (Read(name, integer) || Read(name, real) || Read(name, text) ||
        Succeeded(ort::KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size)) ||
        Succeeded(ort::KernelInfoGetAttributeArray_float(info_, name, nullptr, &size)))
      throw std::invalid_argument(std::string(name) + " has the wrong attribute type; write it as " + Kind(member));
  }

 private:
  static const char* Kind(int64_t) { return "an int"; }
  static const char* Kind(float) { return "a float"; }
  static const char* Kind(const std::string&) { return "a string"; }
  template <class T>
  static const char* Kind(const std::optional<T>&) { return Kind(T{}); }

  bool Read(const char* name, int64_t& out) const {
    return Succeeded(ort::KernelInfoGetAttribute_int64(info_, name, &out));
  }
  bool Read(const char* name, float& out) const {
    return Succeeded(ort::KernelInfoGetAttribute_float(info_, name, &out));
  }
  bool Read(const char* name, std::string& out) const {
    size_t size = 0;  // counts the final NUL
    if (!Succeeded(ort::KernelInfoGetAttribute_string(info_, name, nullptr, &size))) return false;
    out.resize(size);
    Check(ort::KernelInfoGetAttribute_string(info_, name, out.data(), &size));
    out.pop_back();
    return true;
  }
  template <class T>
  bool Read(const char* name, std::optional<T>& out) const {
    T value{};
    if (Read(name, value)) out = value;
    return out.has_value();
  }

  const ort::KernelInfo* info_;
};

using OwnedTypeAndShape = std::unique_ptr<ort::TypeAndShape, decltype(ort::ReleaseTensorTypeAndShapeInfo)>;

inline Tensor Describe(const ort::TypeAndShape* info) {
  int dtype;
  size_t rank;
  Check(ort::GetTensorElementType(info, &dtype));
  Check(ort::GetDimensionsCount(info, &rank));
  Tensor tensor{static_cast<DType>(dtype), Shape(rank)};
  Check(ort::GetDimensions(info, tensor.shape.data(), rank));
  return tensor;
}

inline Tensor View(const ort::Value* value) {
  ort::TypeAndShape* info;
  Check(ort::GetTensorTypeAndShape(value, &info));
  Tensor tensor = Describe(OwnedTypeAndShape(info).get());
  Check(ort::GetTensorMutableData(value, &tensor.data));
  return tensor;
}

// The inputs that are present. The op's count check refuses a gap among them.
inline Tensors Inputs(const ort::KernelContext* context) {
  size_t count;
  Check(ort::KernelContext_GetInputCount(context, &count));
  Tensors inputs;
  for (size_t index = 0; index < count; ++index) {
    const ort::Value* value = nullptr;
    Check(ort::KernelContext_GetInput(context, index, &value));
    if (value) inputs.push_back(View(value));
  }
  return inputs;
}

inline void Allocate(ort::KernelContext* context, Tensors& outputs) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    Tensor& output = outputs[index];
    ort::Value* value = nullptr;
    Check(ort::KernelContext_GetOutput(context, index, output.shape.data(), output.shape.size(), &value));
    const std::string name = "output " + std::to_string(index);
    if (!value) throw std::invalid_argument(name + " has no name; name every output");
    // The graph decides the element size of the buffer, so a wrong declaration would overflow it.
    const Tensor allocated = View(value);
    if (allocated.dtype != output.dtype)
      throw std::invalid_argument(name + " is declared " + Name(allocated.dtype) + ", expected " + Name(output.dtype));
    output.data = allocated.data;
  }
}

}  // namespace trt_attn
