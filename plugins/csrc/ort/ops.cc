// The library's entry point for ONNX Runtime: registers the ops in the domain trt_attn, for the CPU and CUDA.
#include <mutex>

#include "cpu/kernels.h"
#include "ort/cuda_plan.h"
#include "ort/inference.h"

namespace trt_attn {
namespace {

template <class Op>
Op ReadNode(const ort::KernelInfo* info) {
  Op op;
  op.Fields(AttributeReader(info));
  op.CheckAttributes();
  size_t outputs;
  Check(ort::KernelInfo_GetOutputCount(info, &outputs));
  if (outputs != op.OutputCount())
    throw std::invalid_argument("the node has " + std::to_string(outputs) + " outputs, expected " +
                                std::to_string(op.OutputCount()));
  return op;
}

template <class Op>
class CpuKernel {
 public:
  static constexpr const char* kProvider = "CPUExecutionProvider";

  CpuKernel(const ort::KernelInfo* info, const std::string&) : op_(ReadNode<Op>(info)) {}

  void Compute(ort::KernelContext* context) const {
    const Tensors inputs = Inputs(context);
    Tensors outputs = op_.Outputs(inputs);
    Allocate(context, outputs);
    RunOnCpu(op_, inputs, outputs, [context](size_t count, std::function<void(size_t)> task) {
      const auto run = [](void* task, size_t index) { (*static_cast<std::function<void(size_t)>*>(task))(index); };
      Check(ort::KernelContext_ParallelFor(context, run, count, 0, &task));
    });
  }

 private:
  const Op op_;
};

template <class Op>
class CudaKernel {
 public:
  static constexpr const char* kProvider = "CUDAExecutionProvider";

  CudaKernel(const ort::KernelInfo* info, const std::string& folder) : op_(ReadNode<Op>(info)), folder_(folder) {}

  void Compute(ort::KernelContext* context) {
    const Tensors inputs = Inputs(context);
    Tensors outputs = op_.Outputs(inputs);
    Allocate(context, outputs);
    cuda::Handle stream;
    Check(ort::KernelContext_GetGPUComputeStream(context, &stream));
    Plan(inputs)->Launch(inputs, outputs, stream);
  }

 private:
  std::shared_ptr<const CudaPlan> Plan(const Tensors& inputs) {
    const std::lock_guard<std::mutex> lock(mutex_);  // a session may run on several threads
    if (plan_ && plan_->file.Accepts(inputs)) return plan_;
    const auto in_turn = [](size_t count, const auto& task) {
      for (size_t index = 0; index < count; ++index) task(index);
    };
    const Reference reference{[&](const Tensors& in) { return op_.Outputs(in); },
                              [&](const Tensors& in, const Tensors& out) { RunOnCpu(op_, in, out, in_turn); }};
    return plan_ = PlanFor(folder_, NodeLine(op_, inputs[0].dtype), inputs, reference);
  }

  const Op op_;
  const std::string folder_;
  std::mutex mutex_;
  std::shared_ptr<const CudaPlan> plan_;
};

template <class Op, template <class> class Kernel>
struct Definition : ort::CustomOp {
  const std::string folder;  // of the compiled CUDA kernels

  explicit Definition(const std::string& folder) : folder(folder) {
    using Self = const ort::CustomOp*;
    GetName = [](Self) { return Op::kName; };
    GetExecutionProviderType = [](Self) { return Kernel<Op>::kProvider; };
    GetInputTypeCount = [](Self) { return Op::kInputs; };
    GetOutputTypeCount = [](Self) { return Op::kOutputs; };
    GetInputType = GetOutputType = [](Self, size_t) { return ort::kAnyElementType; };
    GetInputCharacteristic = [](Self, size_t i) { return i < Op::kRequiredInputs ? ort::kRequired : ort::kOptional; };
    // ONNX Runtime allows a required output of any type only beside a single such input. ReadNode counts them instead.
    GetOutputCharacteristic = [](Self, size_t) { return ort::kOptional; };
    GetInputMemoryType = [](Self, size_t) { return ort::kDefaultMemory; };
    InferOutputShapeFn = [](Self, ort::ShapeInferContext* context) {
      return AsStatus(Op::kName, [&] { SetOutputs(context, Declare(Op{}, context)); });
    };
    CreateKernelV2 = [](Self self, const void*, const ort::KernelInfo* info, void** kernel) {
      return AsStatus(Op::kName, [&] { *kernel = new Kernel<Op>(info, static_cast<const Definition*>(self)->folder); });
    };
    KernelComputeV2 = [](void* kernel, ort::KernelContext* context) {
      return AsStatus(Op::kName, [&] { static_cast<Kernel<Op>*>(kernel)->Compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel<Op>*>(kernel); };
  }
};

// Sessions point into a domain and its definitions, so neither is ever released.
ort::CustomOpDomain* NewDomain(const std::string& folder) {
  ort::CustomOpDomain* domain;
  Check(ort::CreateCustomOpDomain("trt_attn", &domain));
  ForEachOp([&](auto op) {
    Check(ort::CustomOpDomain_Add(domain, new Definition<decltype(op), CpuKernel>(folder)));
    Check(ort::CustomOpDomain_Add(domain, new Definition<decltype(op), CudaKernel>(folder)));
  });
  return domain;
}

// The session's config entry trt_attn.kernels, or else the folder `kernels` beside this library.
std::string KernelFolder(const ort::SessionOptions* options) {
  size_t size = 0;
  if (Succeeded(ort::GetSessionConfigEntry(options, "trt_attn.kernels", nullptr, &size))) {
    std::string folder(size, '\0');
    Check(ort::GetSessionConfigEntry(options, "trt_attn.kernels", folder.data(), &size));
    return folder.c_str();
  }
  Dl_info library{};
  const std::string path = dladdr(reinterpret_cast<void*>(&NewDomain), &library) ? library.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1) + "kernels";
}

}  // namespace
}  // namespace trt_attn

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                                                                 const ort::ApiBase* base) {
  using namespace trt_attn;
  static std::mutex mutex;
  static auto* const domains = new std::map<std::string, ort::CustomOpDomain*>;  // by kernel folder
  const std::lock_guard<std::mutex> lock(mutex);
  const void* const* table = base->GetApi(ort::kApiVersion);
  if (!ort::api) ort::api = table ? table : base->GetApi(1);
  return AsStatus("trt_attn", [&] {
    if (!table)
      throw std::runtime_error("ONNX Runtime is " + std::string(base->GetVersionString()) + "; use 1.18 or later");
    const std::string folder = KernelFolder(options);
    ort::CustomOpDomain*& domain = (*domains)[folder];
    if (!domain) domain = NewDomain(folder);
    Check(ort::AddCustomOpDomain(options, domain));
  });
}
