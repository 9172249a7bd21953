#include "ort/cuda_plan.h"

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "ort/verdicts.h"

namespace trt_attn {
namespace {

namespace fs = std::filesystem;

std::string Read(const fs::path& path) {
  std::ifstream stream(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

std::pair<fs::path, LaunchFile> FindLaunchFile(const std::string& folder, const std::string& node, const Tensors& inputs) {
  const int number = 10 * cuda::DeviceAttribute(cuda::kMajorVersion) + cuda::DeviceAttribute(cuda::kMinorVersion);
  const std::string arch = "sm_" + std::to_string(number) + (number == 90 ? "a" : "");
  const std::string advice = "store the kernels with `trt-attn kernels --bundle DIR --arch " + arch + "`";
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::path(folder) / arch, missing)) {
    if (entry.path().extension() != ".launch") continue;
    try {
      const LaunchFile file(Read(entry.path()));
      if (file.sample.size() != file.inputs.size()) throw std::invalid_argument("no sample");
      if (file.node == node && file.Accepts(inputs)) return {entry.path(), file};
    } catch (const std::logic_error&) {
      throw std::runtime_error(entry.path().string() + " is damaged, or from another version; " + advice);
    }
  }
  throw std::runtime_error(folder + " has no " + arch + " kernel for this node (" + node + "); " + advice +
                           ", and name DIR/kernels in the session's config entry trt_attn.kernels");
}

// After a kernel has faulted or trapped, every call in its context fails until the process ends.
bool ContextWorks() { return cuda::driver().Synchronize.Succeeds(nullptr); }

CudaPlan FirstThatPasses(const LaunchFile& file, const fs::path& folder, const Reference& reference) {
  if (!ContextWorks()) throw std::runtime_error("an earlier CUDA error has left this process without a GPU; start it again");
  std::string failures;
  for (const StoredVariant& stored : file.variants) {
    const StoredVerdict verdict(stored);
    if (const std::string reason = verdict.Read(); !reason.empty()) {
      failures += " " + stored.name() + " (in an earlier run: " + reason + ");";
      continue;
    }
    try {
      CudaPlan plan{file, LoadedVariant(stored, [&](const std::string& name) { return Read(folder / name); })};
      SelfCheck(plan, reference);
      if (!failures.empty())
        std::fprintf(stderr, "trt-attn warning: using %s, since the self-check failed for%s\n", stored.name().c_str(),
                     failures.c_str());
      return plan;
    } catch (const std::runtime_error& error) {
      if (!ContextWorks()) {
        const char* advice = verdict.Write(error.what())
                                 ? "start it again, and that kernel will not be used"
                                 : "set TRT_ATTN_CACHE to a writable folder, so that the failure can be remembered";
        throw std::runtime_error(stored.name() + " hung or faulted in its self-check (" + error.what() +
                                 "), which leaves this process without a GPU; " + advice);
      }
      failures += " " + stored.name() + " (" + error.what() + ");";
    }
  }
  throw std::runtime_error("no kernel in " + folder.string() + " passes its self-check:" + failures +
                           " run `trt-attn doctor`");
}

}  // namespace

std::shared_ptr<const CudaPlan> PlanFor(const std::string& folder, const std::string& node, const Tensors& inputs,
                                        const Reference& reference) {
  static std::mutex mutex;
  static std::map<std::pair<cuda::Handle, fs::path>, std::weak_ptr<const CudaPlan>> plans;  // by context and file
  const auto [path, file] = FindLaunchFile(folder, node, inputs);
  const std::lock_guard<std::mutex> lock(mutex);
  std::weak_ptr<const CudaPlan>& known = plans[{cuda::CurrentContext(), path}];
  std::shared_ptr<const CudaPlan> plan = known.lock();
  if (!plan) known = plan = std::make_shared<CudaPlan>(FirstThatPasses(file, path.parent_path(), reference));
  return plan;
}

}  // namespace trt_attn
