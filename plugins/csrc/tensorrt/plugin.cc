#include "tensorrt/plugin.h"

#include <algorithm>
#include <numeric>

#include "tensorrt/host.h"

namespace trt_attn {
namespace {

using namespace nvinfer1;

constexpr std::pair<DType, DataType> kTypes[] = {{DType::kFp32, DataType::kFloat}, {DType::kFp16, DataType::kHalf},
                                                 {DType::kBf16, DataType::kBf16}, {DType::kBool, DataType::kBool}};

DataType ToTensorRt(DType dtype) {
  for (const auto& [ours, theirs] : kTypes)
    if (ours == dtype) return theirs;
  throw std::invalid_argument("no kernel takes " + Name(dtype));
}

DType FromTensorRt(DataType type) {
  for (const auto& [ours, theirs] : kTypes)
    if (theirs == type) return ours;
  throw std::invalid_argument("no kernel takes TensorRT's data type " + std::to_string(static_cast<int>(type)));
}

Tensor View(DataType type, const Dims& dims, const void* data = nullptr) {
  if (dims.rank < 0 || dims.rank > kMaxRank) throw std::invalid_argument("a tensor has no shape");
  return {FromTensorRt(type), Shape(dims.sizes, dims.sizes + dims.rank), const_cast<void*>(data)};
}

Tensors Views(const TensorDesc* descs, size_t count, const void* const* data = nullptr) {
  Tensors tensors;
  for (size_t i = 0; i < count; ++i) tensors.push_back(View(descs[i].type, descs[i].dims, data ? data[i] : nullptr));
  return tensors;
}

void ExpectCount(const char* what, size_t found, size_t expected) {
  if (found != expected)
    throw std::invalid_argument(std::string("the layer has ") + std::to_string(found) + " " + what + ", expected " +
                                std::to_string(expected));
}

struct SymbolicSizes {
  const DimsExprs* inputs;
  ExprBuilderImpl& builder;

  const DimensionExpr* Constant(int64_t value) const { return builder.Constant(value); }
  const DimensionExpr* Size(size_t input, size_t axis) const { return inputs[input].sizes[axis]; }
  const DimensionExpr* Apply(char sign, const DimensionExpr* left, const DimensionExpr* right) const {
    return builder.Apply(sign == '+' ? Operation::kSum : sign == '*' ? Operation::kProduct : Operation::kFloorDivide, left, right);
  }
};

// Tactic n is the launch file's n-th variant. TensorRT's 0, for "no choice made", is the first.
class Plugin final : public v_1_0::IPluginV3,
                     public v_1_0::IPluginV3OneCore,
                     public v_2_0::IPluginV3OneBuild,
                     public v_1_0::IPluginV3OneRuntime {
 public:
  Plugin(const std::string& layer, const char* version, std::shared_ptr<Node> node)
      : layer_(layer), version_(version), node_(std::move(node)) {}

  v_1_0::IPluginCapability* GetCapability(Capability capability) noexcept override {
    switch (capability) {
      case Capability::kCore: return static_cast<IPluginV3OneCore*>(this);
      case Capability::kBuild: return static_cast<IPluginV3OneBuild*>(this);
      case Capability::kRuntime: return static_cast<IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  IPluginV3* Clone() noexcept override {
    Plugin* clone = nullptr;
    Guarded([&] { clone = new Plugin(*this); });
    return clone;
  }

  const char* GetName() const noexcept override { return node_->op_type; }
  const char* GetVersion() const noexcept override { return version_; }
  const char* GetNamespace() const noexcept override { return kPluginNamespace; }

  int32_t Configure(const DynamicTensorDesc*, int32_t inputs, const DynamicTensorDesc*, int32_t outputs) noexcept override {
    return Guarded([&] { ExpectCounts(inputs, outputs); });
  }

  int32_t GetOutputTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                         int32_t input_count) const noexcept override {
    return Guarded([&] {
      ExpectCounts(input_count, output_count);
      for (int32_t i = 0; i < input_count; ++i)
        if (const DType found = FromTensorRt(inputs[i]), expected = file().inputs[i].dtype; found != expected)
          throw std::invalid_argument("input " + std::to_string(i) + " is " + Name(found) + ", expected " + Name(expected));
      for (int32_t i = 0; i < output_count; ++i) outputs[i] = ToTensorRt(file().outputs[i].dtype);
    });
  }

  int32_t GetOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t output_count, ExprBuilder& builder) noexcept override {
    return Guarded([&] {
      ExpectCounts(input_count, output_count);
      for (int32_t i = 0; i < input_count; ++i) ExpectCount("axes in an input", inputs[i].rank, file().inputs[i].shape.size());
      for (int32_t i = 0; i < output_count; ++i) {
        outputs[i].rank = 0;
        for (const Expression& size : file().outputs[i].shape)
          outputs[i].sizes[outputs[i].rank++] = size.Fold(SymbolicSizes{inputs, *builder.impl});
      }
    });
  }

  // Only the graph's own dtypes are offered, so TensorRT cannot pick narrower ones.
  bool SupportsFormat(int32_t position, const DynamicTensorDesc* tensors, int32_t input_count, int32_t) noexcept override {
    bool supported = false;
    Guarded([&] {
      const DType dtype = position < input_count ? file().inputs.at(position).dtype : file().outputs.at(position - input_count).dtype;
      supported = tensors[position].desc.format == TensorFormat::kLinear && tensors[position].desc.type == ToTensorRt(dtype);
    });
    return supported;
  }

  int32_t GetOutputCount() const noexcept override { return file().outputs.size(); }

  // For any tactic at the profile's largest shapes. A launch only adds, multiplies and divides by constants.
  size_t GetWorkspaceSize(const DynamicTensorDesc* inputs, int32_t input_count, const DynamicTensorDesc*,
                          int32_t) const noexcept override {
    size_t bytes = 0;
    Guarded([&] {
      Tensors largest;
      for (int32_t i = 0; i < input_count; ++i) largest.push_back(View(inputs[i].desc.type, inputs[i].max));
      for (const StoredVariant& variant : file().variants) bytes = std::max(bytes, variant.WorkspaceBytes(largest));
    });
    return bytes;
  }

  int32_t GetTactics(int32_t* tactics, int32_t count) noexcept override {
    return Guarded([&] {
      ExpectCount("tactics", count, file().variants.size());
      std::iota(tactics, tactics + count, 1);
    });
  }

  int32_t GetTacticCount() noexcept override { return file().variants.size(); }
  const char* GetTimingCacheId() noexcept override { return node_->timing_cache_id.c_str(); }
  const char* GetMetadata() noexcept override { return file().node.c_str(); }

  int32_t SetTactic(int32_t tactic) noexcept override {
    return Guarded([&] {
      if (tactic < 0 || tactic > GetTacticCount())
        throw std::invalid_argument("the engine asks for tactic " + std::to_string(tactic) + " of " +
                                    std::to_string(GetTacticCount()) + "; build it again");
      variant_ = std::max(tactic, 1) - 1;
    });
  }

  int32_t OnShapeChange(const TensorDesc* inputs, int32_t input_count, const TensorDesc* outputs,
                        int32_t output_count) noexcept override {
    return Guarded([&] { node_->Check(Views(inputs, input_count), Views(outputs, output_count)); });
  }

  // It checks again, since a caller that ignores a refused shape must still not reach a kernel.
  int32_t Enqueue(const TensorDesc* input_descs, const TensorDesc* output_descs, const void* const* input_data,
                  void* const* output_data, void* workspace, void* stream) noexcept override {
    return Guarded([&] {
      const Tensors inputs = Views(input_descs, file().inputs.size(), input_data);
      const Tensors outputs = Views(output_descs, file().outputs.size(), output_data);
      node_->Check(inputs, outputs);
      const bool needs_workspace = file().variants[variant_].WorkspaceBytes(inputs) > 0;
      if (needs_workspace && !workspace) throw std::invalid_argument("the kernel needs a workspace, and got none");
      if (!cuda::CurrentContext()) {  // The runtime API binds a new thread's context only when it first needs one.
        cuda::Handle context;
        cuda::driver().StreamContext(stream, &context);
        cuda::driver().SetCurrentContext(context);
      }
      node_->Variant(variant_).Launch(inputs, outputs, needs_workspace ? reinterpret_cast<cuda::Address>(workspace) : 0, stream);
    });
  }

  IPluginV3* AttachToContext(void*) noexcept override { return Clone(); }
  const FieldCollection* GetFieldsToSerialize() noexcept override { return node_->fields.collection(); }

 private:
  const LaunchFile& file() const { return node_->file; }

  template <class F>
  int32_t Guarded(F&& work) const noexcept {
    return AsStatus(layer_.c_str(), work);
  }

  void ExpectCounts(int32_t inputs, int32_t outputs) const {
    ExpectCount("inputs", inputs, file().inputs.size());
    ExpectCount("outputs", outputs, file().outputs.size());
  }

  std::string layer_;
  const char* version_;
  std::shared_ptr<Node> node_;
  size_t variant_ = 0;
};

}  // namespace

v_1_0::IPluginV3* NewPlugin(const std::string& layer, const char* version, std::shared_ptr<Node> node) {
  return new Plugin(layer, version, std::move(node));
}

}  // namespace trt_attn
