// The part of ONNX Runtime's C interface that this library uses. No wheel ships the header, and none is needed:
// OrtApi is a table of function pointers that only ever grows, so an entry is its position and its signature.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

constexpr uint32_t kApiVersion = 18;

struct Status;
struct SessionOptions;
struct CustomOpDomain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TypeAndShape;
struct ShapeInferContext;
struct Attribute;
struct CustomOp;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum Characteristic : int { kRequired = 0, kOptional = 1 };
enum AttributeType : int { kInt = 1, kString = 5 };
constexpr int kAnyElementType = 0, kDefaultMemory = 0;

struct ApiBase {
  const void* const* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

inline const void* const* api = nullptr;

template <size_t kPosition, class Signature>
struct Entry;
template <size_t kPosition, class Result, class... Arguments>
struct Entry<kPosition, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(const_cast<void*>(api[kPosition]))(arguments...);
  }
};

constexpr Entry<0, Status*(ErrorCode, const char*)> CreateStatus;
constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
constexpr Entry<26, Status*(const char*, CustomOpDomain**)> CreateCustomOpDomain;
constexpr Entry<27, Status*(CustomOpDomain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status*(SessionOptions*, CustomOpDomain*)> AddCustomOpDomain;
constexpr Entry<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Entry<57, Status*(TypeAndShape**)> CreateTensorTypeAndShapeInfo;
constexpr Entry<58, Status*(TypeAndShape*, int)> SetTensorElementType;
constexpr Entry<59, Status*(TypeAndShape*, const int64_t*, size_t)> SetDimensions;
constexpr Entry<60, Status*(const TypeAndShape*, int*)> GetTensorElementType;
constexpr Entry<61, Status*(const TypeAndShape*, size_t*)> GetDimensionsCount;
constexpr Entry<62, Status*(const TypeAndShape*, int64_t*, size_t)> GetDimensions;
constexpr Entry<63, Status*(const TypeAndShape*, const char**, size_t)> GetSymbolicDimensions;
constexpr Entry<65, Status*(const Value*, TypeAndShape**)> GetTensorTypeAndShape;
constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Entry<88, Status*(const KernelContext*, size_t*)> KernelContext_GetInputCount;
constexpr Entry<90, Status*(const KernelContext*, size_t, const Value**)> KernelContext_GetInput;
constexpr Entry<91, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput;
constexpr Entry<93, void(Status*)> ReleaseStatus;
constexpr Entry<99, void(TypeAndShape*)> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<162, Status*(const KernelInfo*, const char*, float*, size_t*)> KernelInfoGetAttributeArray_float;
constexpr Entry<163, Status*(const KernelInfo*, const char*, int64_t*, size_t*)> KernelInfoGetAttributeArray_int64;
constexpr Entry<193, Status*(const KernelContext*, void**)> KernelContext_GetGPUComputeStream;
constexpr Entry<231, Status*(const KernelInfo*, size_t*)> KernelInfo_GetOutputCount;
constexpr Entry<238, Status*(const SessionOptions*, const char*, char*, size_t*)> GetSessionConfigEntry;
constexpr Entry<268, Status*(const ShapeInferContext*, size_t, TypeAndShape**)> ShapeInferContext_GetInputTypeShape;
constexpr Entry<269, Status*(const ShapeInferContext*, const char*, const Attribute**)> ShapeInferContext_GetAttribute;
constexpr Entry<270, Status*(const ShapeInferContext*, size_t, const TypeAndShape*)>
    ShapeInferContext_SetOutputTypeShape;
constexpr Entry<271, Status*(TypeAndShape*, const char**, size_t)> SetSymbolicDimensions;
constexpr Entry<272, Status*(const Attribute*, AttributeType, void*, size_t, size_t*)> ReadOpAttr;
constexpr Entry<274, Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;

// OrtCustomOp, as of kApiVersion. Members that stay null are optional, or replaced by their V2.
struct CustomOp {
  uint32_t version = kApiVersion;
  void* CreateKernel = nullptr;
  const char* (*GetName)(const CustomOp*) = nullptr;
  const char* (*GetExecutionProviderType)(const CustomOp*) = nullptr;
  int (*GetInputType)(const CustomOp*, size_t) = nullptr;
  size_t (*GetInputTypeCount)(const CustomOp*) = nullptr;
  int (*GetOutputType)(const CustomOp*, size_t) = nullptr;
  size_t (*GetOutputTypeCount)(const CustomOp*) = nullptr;
  void* KernelCompute = nullptr;
  void (*KernelDestroy)(void*) = nullptr;
  Characteristic (*GetInputCharacteristic)(const CustomOp*, size_t) = nullptr;
  Characteristic (*GetOutputCharacteristic)(const CustomOp*, size_t) = nullptr;
  int (*GetInputMemoryType)(const CustomOp*, size_t) = nullptr;
  void* variadic_queries[4] = {};
  Status* (*CreateKernelV2)(const CustomOp*, const void*, const KernelInfo*, void**) = nullptr;
  Status* (*KernelComputeV2)(void*, KernelContext*) = nullptr;
  Status* (*InferOutputShapeFn)(const CustomOp*, ShapeInferContext*) = nullptr;
  void* version_queries[2] = {};
  void* aliasing_queries[4] = {};
};

}  // namespace ort
