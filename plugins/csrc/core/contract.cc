#include "core/contract.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace trt_attn {
namespace {

using std::string;
using std::to_string;

constexpr int64_t kAny = -1;

[[noreturn]] void Fail(const string& message) { throw std::invalid_argument(message); }

void ExpectOneOf(const string& name, const string& value, const std::vector<string>& allowed) {
  if (std::count(allowed.begin(), allowed.end(), value)) return;
  string list;
  for (const string& choice : allowed) list += (list.empty() ? "" : ", ") + choice;
  // The message reaches Python as UTF-8, which the attribute's bytes may not be.
  string shown = value.substr(0, 40);
  std::replace_if(shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  Fail("Unknown " + name + " '" + shown + "'; use one of: " + list);
}

void ExpectFlag(const string& name, int64_t value) {
  if (value != 0 && value != 1) Fail(name + " is " + to_string(value) + "; use 0 or 1");
}

void ExpectFinite(const string& name, float value) {
  if (!std::isfinite(value)) Fail(name + " is " + to_string(value) + "; use a finite number");
}

void ExpectDType(const string& name, const Tensor& tensor, std::vector<DType> allowed) {
  if (std::count(allowed.begin(), allowed.end(), tensor.dtype)) return;
  allowed.erase(std::unique(allowed.begin(), allowed.end()), allowed.end());
  string list;
  for (DType dtype : allowed) list += (list.empty() ? "" : " or ") + Name(dtype);
  Fail(name + " is " + Name(tensor.dtype) + "; cast it to " + list);
}

void ExpectShape(const string& name, const Tensor& tensor, const Shape& expected) {
  const auto matches = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (!std::equal(tensor.shape.begin(), tensor.shape.end(), expected.begin(), expected.end(), matches))
    Fail(name + " has shape " + Show(tensor.shape) + ", expected " + Show(expected));
}

void CheckPromises(const Promises& op) {
  if (op.precision) ExpectOneOf("precision", *op.precision, {"bf16", "fp16", "fp32", "fp8", "int8"});
  ExpectFlag("deterministic", op.deterministic);
}

template <class Op>
void CheckFirst(const Tensors& inputs, const string& first) {
  if (inputs.size() != Op::kRequiredInputs && inputs.size() != Op::kInputs)
    Fail("got " + to_string(inputs.size()) + " inputs; pass " + to_string(Op::kRequiredInputs) + " or " +
         to_string(Op::kInputs));
  ExpectDType(first, inputs[0], {DType::kBf16, DType::kFp16, DType::kFp32});
}

void CheckPrecision(const Promises& op, DType dtype) {
  const string own = Name(dtype), precision = op.precision.value_or(own);
  if (precision != own && precision != "fp32" && precision != "fp8" && precision != "int8")
    Fail("precision " + precision + " does not suit " + own + " inputs; use fp32, fp8, int8 or the inputs' dtype");
}

void CheckTables(const FusedQKNormRope& op, const Tensor& cos, const Tensor& sin, int64_t batch, int64_t tokens) {
  const Shape& found = cos.shape;
  const int64_t most = op.head_dim / 2, pairs = found.empty() || found.back() < 1 ? most : std::min(found.back(), most);
  Shape expected{tokens, pairs};
  if (op.rope == "none") {
    expected = {1, 1};
  } else if (found.size() == 4) {
    if (found[2] != 1 && op.KvHeads() != op.num_heads)
      Fail("cos has angles for " + to_string(found[2]) + " heads, but Q and K differ in their head counts; " +
           "use one table for all heads");
    expected = {found[0] == 1 ? 1 : batch, tokens, found[2] == 1 ? 1 : op.num_heads, pairs};
  }
  for (const auto& [name, table] : {std::pair{"cos", &cos}, std::pair{"sin", &sin}}) {
    ExpectDType(name, *table, {DType::kFp32});
    ExpectShape(name, *table, expected);
  }
}

}  // namespace

string Show(const Shape& shape) {
  string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + (size == kAny ? "?" : to_string(size));
  return "[" + text + "]";
}

string Name(DType dtype) {
  switch (dtype) {
    case DType::kFp32: return "fp32";
    case DType::kFp16: return "fp16";
    case DType::kBf16: return "bf16";
    case DType::kBool: return "bool";
  }
  return "ONNX element type " + to_string(static_cast<int>(dtype));
}

void FusedQKNormRope::CheckAttributes() const {
  CheckPromises(*this);
  const std::pair<string, int64_t> sizes[] = {
      {"num_heads", num_heads}, {"head_dim", head_dim}, {"num_kv_heads", KvHeads()}};
  for (const auto& [name, value] : sizes)
    if (value < 1 || value > 65536) Fail(name + " is " + to_string(value) + "; use a whole number from 1 to 65536");
  if (head_dim % 2) Fail("head_dim is " + to_string(head_dim) + "; RoPE rotates pairs, so use an even number");
  ExpectFinite("eps", eps);
  if (eps < 0) Fail("eps is " + to_string(eps) + "; use a number that is not negative");
  ExpectOneOf("norm", norm, {"per_head", "across_heads"});
  ExpectOneOf("rope", rope, {"interleaved", "half", "none"});
}

Tensors FusedQKNormRope::Outputs(const Tensors& inputs) const {
  CheckFirst<FusedQKNormRope>(inputs, "qkv");
  const DType dtype = inputs[0].dtype;
  const int64_t width = (num_heads + 2 * KvHeads()) * head_dim;
  int64_t batch = kAny, tokens = 0;
  for (size_t first = 0; first < inputs.size(); first += 5) {
    const string prefix = first ? "txt_" : "";
    const Tensor& packed = inputs[first];
    ExpectDType(prefix + "qkv", packed, {dtype});
    ExpectShape(prefix + "qkv", packed, {batch, kAny, kAny});
    batch = packed.shape[0];
    tokens += packed.shape[1];
    if (packed.shape[2] < width)
      Fail(prefix + "qkv has " + to_string(packed.shape[2]) + " columns, expected at least " + to_string(width) +
           " for Q, K and V");
    for (bool is_k : {false, true}) {
      const string name = prefix + (is_k ? "k_weight" : "q_weight");
      const int64_t heads = norm == "per_head" ? 1 : is_k ? KvHeads() : num_heads;
      ExpectDType(name, inputs[first + 1 + is_k], {dtype, DType::kFp32});
      ExpectShape(name, inputs[first + 1 + is_k], {heads * head_dim});
    }
  }
  CheckTables(*this, inputs[3], inputs[4], batch, tokens);
  CheckPrecision(*this, dtype);
  const Tensor kv{dtype, {batch, tokens, KvHeads(), head_dim}};
  return {Tensor{dtype, {batch, tokens, num_heads, head_dim}}, kv, kv};
}

void FlashAttention::CheckAttributes() const {
  CheckPromises(*this);
  ExpectFinite("scale", scale);
  ExpectFlag("causal", causal);
  ExpectFlag("partial", partial);
}

Tensors FlashAttention::Outputs(const Tensors& inputs) const {
  CheckFirst<FlashAttention>(inputs, "q");
  const Tensor &q = inputs[0], &k = inputs[1], &v = inputs[2];
  if (q.dtype != k.dtype || q.dtype != v.dtype)
    Fail("q, k and v are " + Name(q.dtype) + ", " + Name(k.dtype) + " and " + Name(v.dtype) +
         "; cast them to one dtype");
  ExpectShape("q", q, {kAny, kAny, kAny, kAny});
  const int64_t batch = q.shape[0], queries = q.shape[1], heads = q.shape[2], head_dim = q.shape[3];
  ExpectShape("k", k, {batch, kAny, kAny, head_dim});
  ExpectShape("v", v, k.shape);
  if (heads == 0 || k.shape[2] == 0 || head_dim == 0)
    Fail("q is " + Show(q.shape) + " and k " + Show(k.shape) + "; heads and head_dim must be positive");
  if (heads % k.shape[2])
    Fail("q has " + to_string(heads) + " heads, expected a multiple of k's " + to_string(k.shape[2]));
  if (inputs.size() == 4) {
    const Shape &mask = inputs[3].shape, full{batch, heads, queries, k.shape[1]};
    ExpectDType("mask", inputs[3], {DType::kBool, DType::kBf16, DType::kFp16, DType::kFp32});
    const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
    if (mask.size() > 4 || !std::equal(mask.rbegin(), mask.rend(), full.rbegin(), fits))
      Fail("mask has shape " + Show(mask) + ", expected one that broadcasts to " + Show(full));
  }
  CheckPrecision(*this, q.dtype);
  if (!partial) return {Tensor{q.dtype, q.shape}};
  return {Tensor{DType::kFp32, q.shape}, Tensor{DType::kFp32, {batch, heads, queries}}};
}

void SparseAttention::CheckAttributes() const {
  FlashAttention::CheckAttributes();
  if (causal) Fail("causal is 1, but sparse attention cannot be causal; use dense attention");
}

Tensors SparseAttention::Outputs(const Tensors& inputs) const {
  CheckFirst<SparseAttention>(inputs, "q");
  const Tensors outputs = FlashAttention::Outputs(DenseInputs(inputs));
  ExpectDType("sparsity", inputs[3], {DType::kFp32});
  ExpectShape("sparsity", inputs[3], {3});
  if (const int64_t keys = inputs[1].shape[1]; keys > kMostKeys)
    Fail("k has " + to_string(keys) + " keys, expected at most " + to_string(kMostKeys) + "; use dense attention");
  if (inputs.size() == kInputs) {
    const Shape& mask = inputs[4].shape;
    for (size_t from_end = 2; from_end <= std::min<size_t>(3, mask.size()); ++from_end)
      if (mask[mask.size() - from_end] != 1)
        Fail("mask has shape " + Show(mask) + ", expected one for all heads and queries, like [batch, 1, 1, keys]; " +
             "use dense attention for any other");
  }
  return outputs;
}

void AttentionMerge::CheckAttributes() const {
  CheckPromises(*this);
  ExpectOneOf("out_dtype", out_dtype, {"bf16", "fp16", "fp32"});
  ExpectFlag("partial", partial);
  if (partial && out_dtype != "fp32")
    Fail("out_dtype is " + out_dtype + ", but a partial is fp32; round only in the last merge");
}

Tensors AttentionMerge::Outputs(const Tensors& inputs) const {
  if (inputs.empty() || inputs.size() % 2 || inputs.size() > kInputs)
    Fail("got " + to_string(inputs.size()) + " inputs; pass 1 to " + to_string(kMaxPartials) + " pairs of out and lse");
  ExpectShape("out_0", inputs[0], {kAny, kAny, kAny, kAny});
  const Shape &shape = inputs[0].shape, rows{shape[0], shape[2], shape[1]};
  if (shape[2] == 0 || shape[3] == 0) Fail("out_0 is " + Show(shape) + "; heads and head_dim must be positive");
  for (size_t index = 0; index < inputs.size(); ++index) {
    const string name = (index % 2 ? "lse_" : "out_") + to_string(index / 2);
    if (inputs[index].dtype != DType::kFp32)
      Fail(name + " is " + Name(inputs[index].dtype) + ", expected fp32; take it from attention with partial=1");
    ExpectShape(name, inputs[index], index % 2 ? rows : shape);
  }
  CheckPrecision(*this, DType::kFp32);
  if (!partial) return {Tensor{OutDType(), shape}};
  return {Tensor{DType::kFp32, shape}, Tensor{DType::kFp32, rows}};
}

}  // namespace trt_attn
