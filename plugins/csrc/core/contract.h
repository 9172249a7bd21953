// The ops' attributes and checks, as trt_attn/ops/contract.py states them. A failed check throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trt_attn {

// The values are ONNX's element types.
enum class DType : int32_t { kFp32 = 1, kBool = 9, kFp16 = 10, kBf16 = 16 };

using Shape = std::vector<int64_t>;

// Always contiguous.
struct Tensor {
  DType dtype;
  Shape shape;
  void* data = nullptr;
};
using Tensors = std::vector<Tensor>;

struct Promises {
  std::optional<std::string> precision;
  int64_t deterministic = 0;

  void FillDefaults() {}  // those that depend on other attributes
};

struct FusedQKNormRope : Promises {
  static constexpr const char* kName = "FusedQKNormRope";
  static constexpr size_t kRequiredInputs = 5, kInputs = 8, kOutputs = 3;

  int64_t num_heads = 0, head_dim = 0;
  std::optional<int64_t> num_kv_heads;
  float eps = 1e-6f;
  std::string norm = "per_head", rope = "interleaved";

  // Calls `field(name, member)` for each attribute.
  template <class F>
  void Fields(F&& field) {
    field("num_heads", num_heads), field("head_dim", head_dim), field("num_kv_heads", num_kv_heads);
    field("eps", eps), field("norm", norm), field("rope", rope);
    field("precision", precision), field("deterministic", deterministic);
  }
  int64_t KvHeads() const { return num_kv_heads.value_or(num_heads); }
  void FillDefaults() { num_kv_heads = KvHeads(); }
  size_t OutputCount() const { return 3; }
  void CheckAttributes() const;
  // Checks the inputs, and returns the outputs' dtypes and shapes.
  Tensors Outputs(const Tensors& inputs) const;
};

struct FlashAttention : Promises {
  static constexpr const char* kName = "FlashAttention";
  static constexpr size_t kRequiredInputs = 3, kInputs = 4, kOutputs = 2;

  float scale = 0;
  int64_t causal = 0, partial = 0;

  template <class F>
  void Fields(F&& field) {
    field("scale", scale), field("causal", causal), field("partial", partial);
    field("precision", precision), field("deterministic", deterministic);
  }
  size_t OutputCount() const { return partial ? 2 : 1; }
  void CheckAttributes() const;
  Tensors Outputs(const Tensors& inputs) const;
};

// Takes q, k, v, sparsity and an optional key mask. trt_attn/ops/sparse_attention.py defines the choice of blocks.
struct SparseAttention : FlashAttention {
  static constexpr const char* kName = "SparseAttention";
  static constexpr size_t kRequiredInputs = 4, kInputs = 5;
  static constexpr int64_t kBlock = 128, kMostKeys = 1 << 20;

  // The inputs without `sparsity`.
  static Tensors DenseInputs(Tensors inputs) {
    inputs.erase(inputs.begin() + 3);
    return inputs;
  }
  void CheckAttributes() const;
  Tensors Outputs(const Tensors& inputs) const;
};

struct AttentionMerge : Promises {
  static constexpr const char* kName = "AttentionMerge";
  static constexpr size_t kMaxPartials = 8, kRequiredInputs = 2, kInputs = 2 * kMaxPartials, kOutputs = 2;

  std::string out_dtype = "fp32";
  int64_t partial = 0;

  template <class F>
  void Fields(F&& field) {
    field("out_dtype", out_dtype), field("partial", partial);
    field("precision", precision), field("deterministic", deterministic);
  }
  DType OutDType() const {
    return out_dtype == "bf16" ? DType::kBf16 : out_dtype == "fp16" ? DType::kFp16 : DType::kFp32;
  }
  size_t OutputCount() const { return partial ? 2 : 1; }
  void CheckAttributes() const;
  Tensors Outputs(const Tensors& inputs) const;
};

// FusedQKNormRope, then FlashAttention of its outputs and any mask. Only `build` makes it, so only TensorRT has it.
struct NormRopeAttention : FusedQKNormRope {
  static constexpr const char* kName = "NormRopeAttention";

  float scale = 0;

  template <class F>
  void Fields(F&& field) {
    FusedQKNormRope::Fields(field), field("scale", scale);
  }
  Tensors Outputs(const Tensors& inputs) const {
    const auto mask = inputs.end() - (inputs.size() == kRequiredInputs + 1 || inputs.size() == kInputs + 1);
    Tensors qkv = FusedQKNormRope::Outputs({inputs.begin(), mask});
    qkv.insert(qkv.end(), mask, inputs.end());
    return FlashAttention{*this, scale}.Outputs(qkv);
  }
};

// Every host finds its ops here.
template <class F>
void ForEachOp(F&& visit) {
  visit(FusedQKNormRope{}), visit(FlashAttention{}), visit(SparseAttention{}), visit(AttentionMerge{});
}

std::string Name(DType dtype);

// A shape for messages; a size of -1 is any.
std::string Show(const Shape& shape);

}  // namespace trt_attn
