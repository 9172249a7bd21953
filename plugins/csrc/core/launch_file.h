// Which cubins run a node, and how. plugins/cuda/launch_file.py writes this text, and describes it.
#pragma once

#include <cstring>
#include <map>
#include <variant>

#include "core/expression.h"

namespace trt_attn {

// Counts a node's inputs, then its outputs, then the temporaries.
struct PointerIndex {
  size_t value;
};

struct StoredTensorMap {
  PointerIndex tensor;
  uint64_t offset;
  unsigned element_bytes, swizzle_bytes;
  std::vector<Expression> sizes, strides;
  std::vector<uint32_t> box;
};

struct StoredKernel {
  std::string cubin, name;
  unsigned threads, shared_bytes;
  Expression blocks;
  std::vector<std::variant<PointerIndex, Expression>> arguments = {};
  std::vector<StoredTensorMap> tensor_maps = {};
  unsigned cluster = 1;
  bool persistent = false;
};

struct StoredVariant {
  std::vector<Expression> temporary_words;  // They lie one after another in the workspace.
  std::vector<StoredKernel> kernels = {};

  const std::string& name() const { return kernels.back().name; }
  size_t WorkspaceBytes(const Tensors& inputs) const { return Offset(temporary_words.size(), inputs); }

  // Of a temporary, in bytes.
  size_t Offset(size_t temporary, const Tensors& inputs) const {
    size_t words = 0;
    for (size_t earlier = 0; earlier < temporary; ++earlier) words += temporary_words[earlier](inputs);
    return 4 * words;
  }
};

struct StoredOutput {
  DType dtype;
  std::vector<Expression> shape;
};

struct LaunchFile {
  std::string node;
  Tensors inputs, sample;  // dtypes and shapes only
  std::vector<int> gains;  // of the sample's late keys
  std::vector<double> limits;
  std::vector<StoredOutput> outputs;
  std::vector<std::pair<std::string, size_t>> cubins;  // their names and sizes, where they lie back to back
  std::vector<StoredVariant> variants;

  // Throws std::logic_error if the text is damaged, or from a later version.
  explicit LaunchFile(const std::string& text);

  bool Accepts(const Tensors& tensors) const;
};

// The text of a file's "node" line, with defaults spelled out.
template <class Op>
std::string NodeLine(Op op, DType dtype) {
  op.precision = op.precision.value_or(Name(dtype));
  op.FillDefaults();
  struct {
    std::string operator()(int64_t value) const { return std::to_string(value); }
    std::string operator()(const std::optional<int64_t>& value) const { return std::to_string(*value); }
    std::string operator()(const std::string& value) const { return value; }
    std::string operator()(const std::optional<std::string>& value) const { return *value; }
    std::string operator()(float value) const {
      uint32_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      return std::to_string(bits);
    }
  } word;
  std::map<std::string, std::string> sorted;
  op.Fields([&](const char* name, const auto& member) { sorted[name] = word(member); });
  std::string line = Op::kName;
  for (const auto& [name, value] : sorted) line += " " + name + "=" + value;
  return line;
}

}  // namespace trt_attn
