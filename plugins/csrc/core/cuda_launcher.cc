#include "core/cuda_launcher.h"

#include <algorithm>
#include <mutex>

namespace trt_attn {
namespace {

using cuda::driver;

int32_t Int32(int64_t value) {
  if (value >= INT32_MAX - 1024) throw std::invalid_argument("a size of " + std::to_string(value) + " is too large; split the batch");
  return static_cast<int32_t>(value);
}

// The driver takes no length, and would read past the end of a cubin that was cut short.
void CheckWhole(const std::string& name, const std::string& image) {
  const auto field = [&](size_t offset, size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, image.data() + offset, bytes);
    return value;
  };
  // From the ELF header: the ends of the program and section tables, which come last.
  if (image.size() < 64 || image.size() < field(32, 8) + field(54, 2) * field(56, 2) ||
      image.size() < field(40, 8) + field(58, 2) * field(60, 2))
    throw std::runtime_error(name + " is missing or cut short");
}

std::shared_ptr<void> LoadOnce(const std::string& image) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::pair<cuda::Handle, std::string>, std::weak_ptr<void>>;  // by context and image
  const std::lock_guard<std::mutex> lock(mutex);
  std::weak_ptr<void>& known = modules[{cuda::CurrentContext(), image}];
  std::shared_ptr<void> module = known.lock();
  if (!module) {
    cuda::Handle handle;
    driver().LoadModule(&handle, image.data());
    known = module = {handle, [](cuda::Handle loaded) { driver().UnloadModule.IgnoringErrors(loaded); }};
  }
  return module;
}

// A persistent grid has one block an SM. A cluster cannot span two GPCs, so some SMs may be left over.
int32_t MaxBlocks(const StoredKernel& kernel, cuda::Handle function) {
  if (!kernel.persistent) return INT32_MAX;
  const int sms = cuda::DeviceAttribute(cuda::kSmCount), cluster = kernel.cluster;
  if (cluster == 1) return sms;
  int clusters;
  const cuda::LaunchConfig config{{kernel.cluster, 1, 1}, {kernel.threads, 1, 1}, kernel.shared_bytes};
  driver().MaxActiveClusters(&clusters, function, &config);
  if ((clusters = std::min(clusters, sms / cluster)) < 1)
    throw std::runtime_error("this GPU has no room for a cluster of " + kernel.name);
  return clusters * cluster;
}

// As crowded_grid in plugins/cuda/selfcheck.py.
int32_t CrowdedGrid(const StoredKernel& kernel, int32_t blocks) {
  const unsigned consumers = std::max(2u, kernel.threads / 128) - 1, tiles = blocks / kernel.cluster / consumers;
  return std::max(1u, tiles * 3 / 10) * kernel.cluster;
}

// The driver describes no empty tensor. A kernel copies nothing from one, so its map stays blank.
cuda::TensorMap Encode(const StoredTensorMap& map, cuda::Address tensor, const Tensors& inputs) {
  constexpr int kNotInterleaved = 0, kL2Promotion128 = 2, kFillWithZeros = 0;
  std::vector<uint64_t> sizes, strides;
  for (const Expression& size : map.sizes) sizes.push_back(size(inputs));
  for (const Expression& stride : map.strides) strides.push_back(stride(inputs));
  strides.push_back(0);  // never read, but a map of one axis needs an array too
  cuda::TensorMap encoded{};
  if (std::count(sizes.begin(), sizes.end(), 0)) return encoded;
  const std::vector<uint32_t> steps(sizes.size(), 1);
  const int unsigned_type = map.element_bytes / 2;                             // 1, 2 and 4 bytes are 0, 1 and 2
  const int swizzle = map.swizzle_bytes == 128 ? 3 : map.swizzle_bytes / 32;  // 0, 32 and 64 bytes likewise
  driver().EncodeTensorMap(&encoded, unsigned_type, sizes.size(), tensor + map.offset, sizes.data(), strides.data(),
                           map.box.data(), steps.data(), kNotInterleaved, swizzle, kL2Promotion128, kFillWithZeros);
  return encoded;
}

}  // namespace

LoadedVariant::LoadedVariant(const StoredVariant& stored, const CubinSource& cubins) : stored_(stored) {
  for (const StoredKernel& kernel : stored.kernels) {
    const std::string image = cubins(kernel.cubin);
    CheckWhole(kernel.cubin, image);
    const std::shared_ptr<void> module = LoadOnce(image);
    cuda::Handle function;
    driver().FindFunction(&function, module.get(), kernel.name.c_str());
    driver().SetFunctionAttribute(function, cuda::kMaxDynamicSharedBytes, kernel.shared_bytes);
    kernels_.push_back({module, function, MaxBlocks(kernel, function)});
  }
}

void LoadedVariant::Launch(const Tensors& inputs, const Tensors& outputs, cuda::Address workspace,
                           cuda::Handle stream, bool crowded) const {
  std::vector<cuda::Address> pointers;
  for (const Tensors* side : {&inputs, &outputs})
    for (const Tensor& tensor : *side) pointers.push_back(reinterpret_cast<cuda::Address>(tensor.data));
  for (size_t temporary = 0; temporary < stored_.temporary_words.size(); ++temporary)
    pointers.push_back(workspace + stored_.Offset(temporary, inputs));
  if (std::any_of(pointers.begin(), pointers.end(), [](cuda::Address address) { return address % 16; }))
    throw std::invalid_argument("a tensor is not aligned to 16 bytes; pass a copy of it");

  for (size_t index = 0; index < kernels_.size(); ++index) {
    const StoredKernel& kernel = stored_.kernels[index];
    int32_t blocks = Int32(kernel.blocks(inputs));
    if (!blocks) continue;
    if (crowded && kernel.persistent) blocks = CrowdedGrid(kernel, blocks);
    blocks = std::min(blocks, kernels_[index].max_blocks);
    std::vector<int32_t> scalars(kernel.arguments.size());
    std::vector<cuda::TensorMap> maps;
    std::vector<void*> arguments;
    for (const auto& argument : kernel.arguments) {
      if (const auto* pointer = std::get_if<PointerIndex>(&argument)) arguments.push_back(&pointers.at(pointer->value));
      else arguments.push_back(&(scalars[arguments.size()] = Int32(std::get<Expression>(argument)(inputs))));
    }
    for (const StoredTensorMap& map : kernel.tensor_maps) maps.push_back(Encode(map, pointers.at(map.tensor.value), inputs));
    for (cuda::TensorMap& map : maps) arguments.push_back(&map);
    driver().Launch(kernels_[index].function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream,
                    arguments.data(), nullptr);
  }
}

}  // namespace trt_attn
