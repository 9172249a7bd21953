#include "tensorrt/node.h"

#include <algorithm>

namespace trt_attn {
namespace {

using nvinfer1::FieldType;

const char kAdvice[] = "; build the engine with `trt-attn build`";

size_t ElementBytes(const nvinfer1::Field& field) {
  switch (field.type) {
    case FieldType::kChar:
    case FieldType::kInt8: return 1;
    case FieldType::kFloat32:
    case FieldType::kInt32: return 4;
    case FieldType::kInt64: return 8;
  }
  throw std::invalid_argument(std::string(field.name) + " has the wrong attribute type; write an int, a float or a string");
}

template <class Number>
Number Scalar(const char* name, const std::string& bytes) {
  Number number;
  if (bytes.size() != sizeof number) throw std::invalid_argument(std::string(name) + " is a list; write one number");
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

std::string ShowAll(const Tensors& tensors) {
  std::string text;
  for (const Tensor& tensor : tensors) text += (text.empty() ? "" : ", ") + Name(tensor.dtype) + " " + Show(tensor.shape);
  return text;
}

}  // namespace

Fields::Fields(const nvinfer1::FieldCollection& given) {
  for (int32_t index = 0; index < given.count; ++index) {
    const nvinfer1::Field& field = given.fields[index];
    if (!field.name || !field.data || field.length < 1) continue;
    const std::string bytes(static_cast<const char*>(field.data), field.length * ElementBytes(field));
    const auto& [name, value] = *values_.emplace(field.name, Value{field.type, bytes}).first;
    views_.push_back({name.c_str(), value.bytes.data(), value.type, field.length});
  }
  collection_ = {static_cast<int32_t>(views_.size()), views_.data()};
}

const Fields::Value& Fields::Find(const char* name, FieldType type, const char* kind) const {
  const auto found = values_.find(name);
  if (found == values_.end()) throw std::invalid_argument(std::string("the node has no ") + name + " attribute" + kAdvice);
  if (found->second.type != type)
    throw std::invalid_argument(std::string(name) + " has the wrong attribute type; write it as " + kind);
  return found->second;
}

// The ONNX parser ends a string with a NUL, and other callers may not.
std::string Fields::Text(const char* name) const { return Find(name, FieldType::kChar, "a string").bytes.c_str(); }

std::string_view Fields::Bytes(const char* name) const { return Find(name, FieldType::kInt8, "an int8 tensor").bytes; }

void Fields::Read(const char* name, int64_t& out) const {
  if (values_.at(name).type == FieldType::kInt64) out = Scalar<int64_t>(name, values_.at(name).bytes);
  else out = Scalar<int32_t>(name, Find(name, FieldType::kInt32, "an int").bytes);
}

void Fields::Read(const char* name, float& out) const {
  out = Scalar<float>(name, Find(name, FieldType::kFloat32, "a float").bytes);
}

LaunchFile Node::ReadLaunchFile(const Fields& fields) {
  const std::string text = fields.Text(Fields::kLaunch);
  try {
    LaunchFile file(text);
    if (file.inputs.empty() || file.outputs.empty()) throw std::invalid_argument("no tensors");
    for (const StoredOutput& output : file.outputs)
      if (output.shape.size() > nvinfer1::kMaxRank) throw std::invalid_argument("too many axes");
    return file;
  } catch (const std::logic_error&) {
    throw std::invalid_argument(std::string("the launch data is damaged, or from another version") + kAdvice);
  }
}

// FNV-1a of the launch file, which spells out every attribute and names each cubin by a hash of its source.
std::string Node::TimingCacheId() const {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : fields.Text(Fields::kLaunch)) hash = (hash ^ byte) * 0x100000001b3;
  return std::to_string(hash);
}

void Node::CheckAgrees(const std::string& node_line) const {
  if (node_line != file.node)
    throw std::invalid_argument("the node is " + node_line + ", but its kernels are for " + file.node + kAdvice);
  size_t expected = 0;
  for (const auto& [name, size] : file.cubins) expected += size;
  if (const size_t found = fields.Bytes(Fields::kCubins).size(); found != expected)
    throw std::invalid_argument("the cubins have " + std::to_string(found) + " bytes, expected " + std::to_string(expected) + kAdvice);
}

void Node::Check(const Tensors& inputs, const Tensors& outputs) const {
  const Tensors expected = contract_(inputs);
  if (!file.Accepts(inputs))
    throw std::invalid_argument("the inputs are " + ShowAll(inputs) + ", but the kernels are for " + ShowAll(file.inputs));
  const auto same = [](const Tensor& a, const Tensor& b) { return a.dtype == b.dtype && a.shape == b.shape; };
  if (!std::equal(outputs.begin(), outputs.end(), expected.begin(), expected.end(), same))
    throw std::invalid_argument("the outputs are " + ShowAll(outputs) + ", expected " + ShowAll(expected));
}

std::string Node::Cubin(const std::string& name) const {
  size_t offset = 0;
  for (const auto& [each, size] : file.cubins) {
    if (each == name) return std::string(fields.Bytes(Fields::kCubins).substr(offset, size));
    offset += size;
  }
  return {};
}

const LoadedVariant& Node::Variant(size_t index) {
  const CubinSource cubins = [this](const std::string& name) { return Cubin(name); };
  const std::lock_guard<std::mutex> lock(mutex_);
  return loaded_.try_emplace({cuda::CurrentContext(), index}, file.variants.at(index), cubins).first->second;
}

}  // namespace trt_attn
