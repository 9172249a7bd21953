// One fused node as TensorRT's plugin fields hold it: the op's attributes, its launch file and its cubins.
#pragma once

#include <mutex>

#include "core/cuda_launcher.h"
#include "tensorrt/abi.h"

namespace trt_attn {

// A copy of the fields that a plugin was made from. The same ones go into the engine.
class Fields {
 public:
  static constexpr const char *kLaunch = "launch", *kCubins = "cubins";

  explicit Fields(const nvinfer1::FieldCollection& given);
  Fields(const Fields&) = delete;

  const nvinfer1::FieldCollection* collection() const { return &collection_; }
  std::string Text(const char* name) const;
  std::string_view Bytes(const char* name) const;

  // A visitor for an op's Fields(). An absent attribute leaves the default.
  template <class T>
  void operator()(const char* name, T& member) const {
    if (values_.count(name)) Read(name, member);
  }

 private:
  struct Value {
    nvinfer1::FieldType type;
    std::string bytes;
  };
  const Value& Find(const char* name, nvinfer1::FieldType type, const char* kind) const;
  void Read(const char* name, int64_t& out) const;
  void Read(const char* name, float& out) const;
  void Read(const char* name, std::string& out) const { out = Text(name); }
  template <class T>
  void Read(const char* name, std::optional<T>& out) const {
    Read(name, out.emplace());
  }

  std::map<std::string, Value> values_;
  std::vector<nvinfer1::Field> views_;
  nvinfer1::FieldCollection collection_;
};

// Every clone of a plugin shares this, on any thread.
class Node {
 public:
  template <class Op>
  Node(Op op, const nvinfer1::FieldCollection& given) : op_type(Op::kName), fields(given), file(ReadLaunchFile(fields)) {
    op.Fields(fields);
    op.CheckAttributes();
    CheckAgrees(NodeLine(op, file.inputs.at(0).dtype));
    contract_ = [op](const Tensors& inputs) { return op.Outputs(inputs); };
  }

  // Throws unless the inputs keep the op's contract and suit the stored kernels, and the outputs follow from them.
  void Check(const Tensors& inputs, const Tensors& outputs) const;

  // Loaded into the current context on first use.
  const LoadedVariant& Variant(size_t index);

  const char* const op_type;
  const Fields fields;
  const LaunchFile file;
  const std::string timing_cache_id = TimingCacheId();

 private:
  static LaunchFile ReadLaunchFile(const Fields& fields);
  std::string TimingCacheId() const;
  void CheckAgrees(const std::string& node_line) const;
  std::string Cubin(const std::string& name) const;

  std::function<Tensors(const Tensors&)> contract_;
  std::mutex mutex_;
  std::map<std::pair<cuda::Handle, size_t>, LoadedVariant> loaded_;  // by context and index
};

}  // namespace trt_attn
