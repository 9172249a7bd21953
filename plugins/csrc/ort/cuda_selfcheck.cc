// The same check as plugins/cuda/selfcheck.py, with the CPU kernels as the reference.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include "ort/cuda_plan.h"

#define TRT_ATTN_LANES 4
#include "cpu/vector.h"

namespace trt_attn {
namespace {

constexpr float kSampleSparsity[] = {0.4f, 130, 140};  // as in SparseAttention.sample_inputs

int64_t Count(const Tensor& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies<>());
}

// A tensor on the host and its twin on the device. Both start as NaN, so an unwritten element fails.
struct Pair {
  std::vector<char> bytes;
  cuda::Buffer buffer;
  Tensor host, device;

  explicit Pair(const Tensor& like)
      : bytes(Count(like) * SizeOf(like.dtype), '\xff'), buffer(bytes.size()),
        host{like.dtype, like.shape, bytes.data()},
        device{like.dtype, like.shape, reinterpret_cast<void*>(buffer.address())} {}

  void Upload() const { cuda::driver().Upload(buffer.address(), bytes.data(), bytes.size()); }
  void Download() { cuda::driver().Download(bytes.data(), buffer.address(), bytes.size()); }

  void Randomise(std::mt19937& generator, int gain, bool is_mask) {
    std::vector<float> values(Count(host));
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(generator);
    for (size_t i = 0; gain != 1 && i < values.size(); ++i) {
      const int64_t key = i / (host.shape.at(2) * host.shape.at(3)) % host.shape[1];
      if (key >= 300 && (key - 300) % 40 == 0) values[i] *= gain;
    }
    for (size_t i = 0; is_mask && !host.shape.empty() && i < values.size(); ++i) {  // as FlashAttention.sample_inputs
      const int64_t key = i % host.shape.back();
      if (key < 256) values[i] = key < 128 ? 0 : -INFINITY;
    }
    if (host.dtype != DType::kBool) WriteRow(host, 0, values.size(), values.data());
    else std::transform(values.begin(), values.end(), bytes.begin(), [](float value) { return value > -1; });
  }

  std::vector<float> Values() const {
    std::vector<float> values(Count(host));
    ReadRow(host, 0, values.size(), values.data());
    return values;
  }
};

double RelativeError(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] != expected[i]) error += std::pow(double{actual[i]} - expected[i], 2);
    if (std::isfinite(expected[i])) size += std::pow(expected[i], 2);  // an lse may be -inf
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

Tensors Side(const std::deque<Pair>& pairs, Tensor Pair::*side) {
  Tensors tensors;
  for (const Pair& pair : pairs) tensors.push_back(pair.*side);
  return tensors;
}

}  // namespace

void SelfCheck(const CudaPlan& plan, const Reference& reference) {
  const LaunchFile& file = plan.file;
  const bool is_sparse = file.node.rfind("SparseAttention ", 0) == 0;
  const bool is_attention = is_sparse || file.node.rfind("FlashAttention ", 0) == 0;
  std::mt19937 generator;
  std::deque<Pair> inputs, outputs;
  for (const Tensor& like : reference.outputs(file.sample)) outputs.emplace_back(like).Upload();
  for (size_t index = 0; index < file.sample.size(); ++index) {
    inputs.emplace_back(file.sample[index]).Randomise(generator, file.gains[index], is_attention && index == 3u + is_sparse);
    if (is_sparse && index == 3) WriteRow(inputs.back().host, 0, 3, kSampleSparsity);
    inputs.back().Upload();
  }
  plan.Launch(Side(inputs, &Pair::device), Side(outputs, &Pair::device), nullptr, true);
  reference.run(Side(inputs, &Pair::host), Side(outputs, &Pair::host));

  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::vector<float> expected = outputs[index].Values();
    outputs[index].Download();
    const double error = RelativeError(outputs[index].Values(), expected);
    if (!(error <= file.limits.at(index)))
      throw std::runtime_error("the error of output " + std::to_string(index) + " is " + std::to_string(error) +
                               ", above " + std::to_string(file.limits[index]));
  }
}

}  // namespace trt_attn
