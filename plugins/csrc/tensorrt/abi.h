// The part of TensorRT 11's C++ interface that the plugin library uses. No wheel ships the headers, and none is
// needed: an interface is the order and the signatures of its virtual functions. The classes keep TensorRT's qualified
// names, because a dynamic_cast inside TensorRT compares those.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nvinfer1 {

constexpr int32_t kMaxRank = 8;

enum class DataType : int32_t { kFloat = 0, kHalf = 1, kBool = 4, kBf16 = 7 };
enum class TensorFormat : int32_t { kLinear = 0 };
enum class FieldType : int32_t { kFloat32 = 1, kInt8 = 3, kInt32 = 5, kChar = 6, kInt64 = 10 };
enum class Capability : int32_t { kCore = 0, kBuild = 1, kRuntime = 2 };
enum class Operation : int32_t { kSum = 0, kProduct = 1, kFloorDivide = 7 };
enum class Language : int32_t { kCpp = 0 };
enum class Severity : int32_t { kError = 1 };

struct Dims {
  int32_t rank;
  int64_t sizes[kMaxRank];
};
struct TensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};
struct DynamicTensorDesc {
  TensorDesc desc;  // a dynamic size is -1
  Dims min, max, opt;
};

struct Field {
  const char* name;
  const void* data;
  FieldType type;
  int32_t length;  // in elements
};
struct FieldCollection {
  int32_t count;
  const Field* fields;
};

// The builder's symbolic sizes. An IExprBuilder is a handle to the object that has the virtual functions.
struct DimensionExpr;
struct DimsExprs {
  int32_t rank;
  const DimensionExpr* sizes[kMaxRank];
};
struct ExprBuilderImpl {
  virtual ~ExprBuilderImpl() = default;
  virtual const DimensionExpr* Constant(int64_t value) = 0;
  virtual const DimensionExpr* Apply(Operation operation, const DimensionExpr* left, const DimensionExpr* right) = 0;
};
struct ExprBuilder {
  void* virtual_table;
  ExprBuilderImpl* impl;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

struct IVersionedInterface {
  virtual Language GetLanguage() const noexcept { return Language::kCpp; }
  virtual InterfaceInfo GetInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() = default;
};

// A function that returns an int32 status gives 0 for success.
namespace v_1_0 {

struct ILogger : IVersionedInterface {
  virtual void Log(Severity severity, const char* message) noexcept = 0;
};

struct IPluginCapability : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo GetInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* GetCapability(Capability capability) noexcept = 0;
  virtual IPluginV3* Clone() noexcept = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo GetInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* GetName() const noexcept = 0;
  virtual const char* GetVersion() const noexcept = 0;
  virtual const char* GetNamespace() const noexcept = 0;
};

struct IPluginV3OneBuild : IPluginCapability {
  virtual int32_t Configure(const DynamicTensorDesc* inputs, int32_t input_count, const DynamicTensorDesc* outputs,
                            int32_t output_count) noexcept = 0;
  virtual int32_t GetOutputTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                 int32_t input_count) const noexcept = 0;
  virtual int32_t GetOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs* shape_inputs,
                                  int32_t shape_input_count, DimsExprs* outputs, int32_t output_count,
                                  ExprBuilder& builder) noexcept = 0;
  virtual bool SupportsFormat(int32_t position, const DynamicTensorDesc* tensors, int32_t input_count,
                              int32_t output_count) noexcept = 0;
  virtual int32_t GetOutputCount() const noexcept = 0;
  virtual size_t GetWorkspaceSize(const DynamicTensorDesc* inputs, int32_t input_count, const DynamicTensorDesc* outputs,
                                  int32_t output_count) const noexcept = 0;
  virtual int32_t GetTactics(int32_t* tactics, int32_t count) noexcept = 0;
  virtual int32_t GetTacticCount() noexcept = 0;
  virtual const char* GetTimingCacheId() noexcept = 0;
  virtual int32_t GetFormatLimit() noexcept { return 100; }
  virtual const char* GetMetadata() noexcept = 0;
};

struct IPluginV3OneRuntime : IPluginCapability {
  InterfaceInfo GetInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t SetTactic(int32_t tactic) noexcept = 0;
  virtual int32_t OnShapeChange(const TensorDesc* inputs, int32_t input_count, const TensorDesc* outputs,
                                int32_t output_count) noexcept = 0;
  virtual int32_t Enqueue(const TensorDesc* input_descs, const TensorDesc* output_descs, const void* const* inputs,
                          void* const* outputs, void* workspace, void* stream) noexcept = 0;
  virtual IPluginV3* AttachToContext(void* resources) noexcept = 0;
  virtual const FieldCollection* GetFieldsToSerialize() noexcept = 0;
};

struct IPluginCreatorInterface : IVersionedInterface {};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  static constexpr const char* kKind = "PLUGIN CREATOR_V3ONE";
  InterfaceInfo GetInterfaceInfo() const noexcept override { return {kKind, 1, 0}; }
  virtual IPluginV3* CreatePlugin(const char* layer, const FieldCollection* fields, int32_t phase) noexcept = 0;
  virtual const FieldCollection* GetFieldNames() noexcept = 0;
  virtual const char* GetName() const noexcept = 0;
  virtual const char* GetVersion() const noexcept = 0;
  virtual const char* GetNamespace() const noexcept = 0;
};

}  // namespace v_1_0

namespace v_2_0 {

struct IPluginV3OneBuild : v_1_0::IPluginV3OneBuild {
  InterfaceInfo GetInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
  virtual int32_t GetAliasedInput(int32_t) noexcept { return -1; }
};

}  // namespace v_2_0

struct IPluginRegistry {
  virtual ~IPluginRegistry() = default;
  virtual void SetErrorRecorder(void*) noexcept = 0;
  virtual void* GetErrorRecorder() const noexcept = 0;
  virtual bool IsParentSearchEnabled() const = 0;
  virtual void SetParentSearchEnabled(bool) = 0;
  virtual void* LoadLibrary(const char*) noexcept = 0;
  virtual void DeregisterLibrary(void*) noexcept = 0;
  virtual bool RegisterCreator(v_1_0::IPluginCreatorInterface& creator, const char* plugin_namespace) noexcept = 0;
  virtual v_1_0::IPluginCreatorInterface* const* GetAllCreators(int32_t* count) const noexcept = 0;
};

}  // namespace nvinfer1
