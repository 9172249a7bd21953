// The plugin library's entry points. TensorRT meets it in two ways, often both in one process:
//
// - by a plain dlopen, as Triton, Polygraphy and `trtexec --staticPlugins` do. The library then registers itself;
// - by IPluginRegistry::loadLibrary, which is also how an engine's embedded copy loads. That calls getCreators, and
//   fails if the registry already has one of them: after the library has registered itself, and when one runtime loads
//   a second engine.
//
// So the first copy to be opened registers the ops in the global registry, which every other registry searches, and
// getCreators then gives a load only a placeholder, since an empty list fails too. The library is linked never to unload.
//
// Each load needs a placeholder of its own: engines load as /proc/self/fd/N, so two of them can get one copy of the
// library. deregisterLibrary calls getCreators again, and corrupts the heap if the list has a creator that its registry
// lacks. Nothing tells which load is being undone, so that call gets an empty list, and the placeholder stays.
#include <algorithm>
#include <atomic>
#include <utility>

#include "tensorrt/host.h"
#include "tensorrt/plugin.h"

namespace trt_attn {
namespace {

using namespace nvinfer1;
using Creators = std::vector<v_1_0::IPluginCreatorInterface*>;

class Creator : public v_1_0::IPluginCreatorV3One {
 public:
  Creator(const std::string& name, const char* version) : name_(name), version_(version) {}

  v_1_0::IPluginV3* CreatePlugin(const char*, const FieldCollection*, int32_t) noexcept override { return nullptr; }
  const FieldCollection* GetFieldNames() noexcept override { return &field_names_; }
  const char* GetName() const noexcept override { return name_.c_str(); }
  const char* GetVersion() const noexcept override { return version_; }
  const char* GetNamespace() const noexcept override { return kPluginNamespace; }

 protected:
  const std::string name_;
  const char* const version_;
  FieldCollection field_names_{};
};

FieldType TypeOf(int64_t) { return FieldType::kInt32; }
FieldType TypeOf(float) { return FieldType::kFloat32; }
FieldType TypeOf(const std::string&) { return FieldType::kChar; }
template <class T>
FieldType TypeOf(const std::optional<T>&) { return TypeOf(T{}); }

template <class Op>
class OpCreator final : public Creator {
 public:
  explicit OpCreator(const char* version) : Creator(Op::kName, version) {
    Op{}.Fields([&](const char* name, const auto& member) { fields_.push_back({name, nullptr, TypeOf(member), 1}); });
    field_names_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  v_1_0::IPluginV3* CreatePlugin(const char* name, const FieldCollection* fields, int32_t) noexcept override {
    const char* layer = name && *name ? name : Op::kName;
    v_1_0::IPluginV3* plugin = nullptr;
    AsStatus(layer, [&] {
      plugin = NewPlugin(layer, version_, std::make_shared<Node>(Op{}, fields ? *fields : FieldCollection{}));
    });
    return plugin;
  }

 private:
  std::vector<Field> fields_{{Fields::kLaunch, nullptr, FieldType::kChar, 0}, {Fields::kCubins, nullptr, FieldType::kInt8, 0}};
};

// Registries point to creators until the process ends, so none is ever deleted.
const Creators& OpCreators() {
  static const Creators* const creators = [] {
    auto* all = new Creators;
    for (const char* version : kPluginVersions) {
      ForEachOp([&](auto op) { all->push_back(new OpCreator<decltype(op)>(version)); });
      all->push_back(new OpCreator<NormRopeAttention>(version));
    }
    return all;
  }();
  return *creators;
}

// Asking the registry for a creator that it lacks would log an error. Python's creators would need the GIL.
bool Has(const IPluginRegistry& registry, const Creator& wanted) {
  int32_t count = 0;
  const auto* all = registry.GetAllCreators(&count);
  return all && std::any_of(all, all + count, [&](const v_1_0::IPluginCreatorInterface* each) {
    if (each->GetLanguage() != Language::kCpp || std::strcmp(each->GetInterfaceInfo().kind, Creator::kKind)) return false;
    const auto& creator = *static_cast<const v_1_0::IPluginCreatorV3One*>(each);
    const auto same = [](const char* theirs, const char* ours) { return theirs && !std::strcmp(theirs, ours); };
    return same(creator.GetName(), wanted.GetName()) && same(creator.GetVersion(), wanted.GetVersion()) &&
           same(creator.GetNamespace(), kPluginNamespace);
  });
}

// Returns the registries that now have every op.
std::vector<IPluginRegistry*> RegisterGlobally() {
  std::vector<IPluginRegistry*> complete;
  for (IPluginRegistry* registry : CallInEachTensorRt<IPluginRegistry>("getPluginRegistry")) {
    const auto ensure = [&](v_1_0::IPluginCreatorInterface* creator) {
      return Has(*registry, *static_cast<Creator*>(creator)) || registry->RegisterCreator(*creator, kPluginNamespace);
    };
    if (std::all_of(OpCreators().begin(), OpCreators().end(), ensure)) complete.push_back(registry);
  }
  return complete;
}

// Whether this thread is in loadLibrary, which calls setLoggerFinder before getCreators. deregisterLibrary does not.
thread_local bool loading = false;

// The name has an address in this library, so that two loaded copies give different names.
const Creators* NewPlaceholder() {
  static std::atomic<uint64_t> count;
  const std::string name = "Loaded_" + std::to_string(reinterpret_cast<uintptr_t>(&count)) + "_" + std::to_string(count++);
  return new Creators{new Creator(name, kPluginVersions[0])};
}

// The global registry of the TensorRT whose code is at that address, which may be one that we cannot register in.
IPluginRegistry* RegistryOf(void* code) {
  Dl_info library{};
  return dladdr(code, &library) ? CallIn<IPluginRegistry>(library.dli_fname, "getPluginRegistry") : nullptr;
}

// Polygraphy opens plugins before TensorRT, and counts on their linking it. The run path has the folder of its wheel.
__attribute__((constructor)) void OnOpen() {
  AsStatus("registering the plugins", [] {
    if (RegisterGlobally().empty() && dlopen("libnvinfer.so.11", RTLD_LAZY)) RegisterGlobally();
  });
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

// For a process that opened the library when no TensorRT could be found. False if there is still none.
EXPORTED bool trt_attn_register() noexcept {
  bool registered = false;
  AsStatus("registering the plugins", [&] { registered = !RegisterGlobally().empty(); });
  return registered;
}

// The finder is not kept: errors go to the global logger, which a plain dlopen can reach too.
EXPORTED void setLoggerFinder(void*) noexcept { loading = true; }

EXPORTED v_1_0::IPluginCreatorInterface* const* getCreators(int32_t& count) noexcept {
  void* const caller = __builtin_return_address(0);
  const bool is_load = std::exchange(loading, false);
  const Creators* creators = nullptr;
  AsStatus("listing the plugins", [&] {
    const std::vector<IPluginRegistry*> complete = RegisterGlobally();
    const bool registered = std::count(complete.begin(), complete.end(), RegistryOf(caller));
    if (!registered) creators = &OpCreators();
    else if (is_load) creators = NewPlaceholder();
  });
  count = creators ? creators->size() : 0;
  return creators ? creators->data() : nullptr;
}

}  // namespace trt_attn
