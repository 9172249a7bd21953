#include "ort/verdicts.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>

#include "core/cuda_driver.h"

namespace trt_attn {
namespace {

namespace fs = std::filesystem;

fs::path FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// As cache_folder in plugins/cuda/compiler.py.
fs::path CacheFolder() {
  if (const fs::path chosen = FromEnvironment("TRT_ATTN_CACHE"); !chosen.empty()) return chosen;
  if (const fs::path caches = FromEnvironment("XDG_CACHE_HOME"); !caches.empty()) return caches / "trt-attn";
  if (const fs::path home = FromEnvironment("HOME"); !home.empty()) return home / ".cache" / "trt-attn";
  return {};
}

// The GPU's model and the driver's CUDA version, as part of a file name.
std::string Machine() {
  int device, version;
  char model[64] = {};
  cuda::driver().CurrentDevice(&device);
  cuda::driver().DeviceName(model, sizeof model - 1, device);
  cuda::driver().Version(&version);
  std::string name = model + ("_" + std::to_string(version));
  std::replace_if(name.begin(), name.end(), [](unsigned char letter) { return !std::isalnum(letter); }, '_');
  return name;
}

}  // namespace

// A cubin's name has a hash of its source, so a changed kernel is checked afresh.
StoredVerdict::StoredVerdict(const StoredVariant& variant) {
  if (const fs::path folder = CacheFolder(); !folder.empty())
    path_ = folder / fs::path(variant.kernels.back().cubin).replace_extension(Machine() + ".verdict");
}

std::string StoredVerdict::Read() const {
  std::ifstream file(path_);
  std::string reason;
  std::getline(file, reason);
  return reason;
}

bool StoredVerdict::Write(const std::string& reason) const {
  std::error_code ignored;  // The write then fails too.
  fs::create_directories(path_.parent_path(), ignored);
  return static_cast<bool>(std::ofstream(path_) << reason << std::flush);
}

}  // namespace trt_attn
