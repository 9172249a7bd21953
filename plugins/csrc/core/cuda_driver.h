// The CUDA driver, loaded on first use, so that the library also loads on a machine without one.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace trt_attn::cuda {

using Handle = void*;  // a context, module, function or stream
using Address = uint64_t;
constexpr int kSmCount = 16, kMajorVersion = 75, kMinorVersion = 76;  // device attributes
constexpr int kMaxDynamicSharedBytes = 8;                             // a function attribute

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream = nullptr;
  void* attributes = nullptr;
  unsigned attribute_count = 0;
};

inline void* Symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

// Calls throw if the driver lacks the function, or reports an error.
template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name) : name_(name), call_(reinterpret_cast<int (*)(Arguments...)>(Symbol(name))) {}

  void operator()(Arguments... arguments) const {
    if (!call_) throw std::runtime_error(std::string("libcuda.so.1 with ") + name_ + " was not found; install the driver");
    if (const int status = call_(arguments...))
      throw std::runtime_error(std::string(name_) + " failed with CUDA error " + std::to_string(status));
  }
  bool Succeeds(Arguments... arguments) const { return call_ && !call_(arguments...); }
  void IgnoringErrors(Arguments... arguments) const {
    if (call_) call_(arguments...);
  }

 private:
  const char* name_;
  int (*call_)(Arguments...);
};

struct Driver {
  Function<Handle*> CurrentContext{"cuCtxGetCurrent"};
  Function<Handle> SetCurrentContext{"cuCtxSetCurrent"};
  Function<Handle, Handle*> StreamContext{"cuStreamGetCtx"};
  Function<Handle> Synchronize{"cuStreamSynchronize"};
  Function<int*> Version{"cuDriverGetVersion"};
  Function<int*> CurrentDevice{"cuCtxGetDevice"};
  Function<char*, int, int> DeviceName{"cuDeviceGetName"};
  Function<int*, int, int> DeviceAttribute{"cuDeviceGetAttribute"};
  Function<Handle*, const void*> LoadModule{"cuModuleLoadData"};
  Function<Handle> UnloadModule{"cuModuleUnload"};
  Function<Handle*, Handle, const char*> FindFunction{"cuModuleGetFunction"};
  Function<Handle, int, int> SetFunctionAttribute{"cuFuncSetAttribute"};
  Function<int*, Handle, const LaunchConfig*> MaxActiveClusters{"cuOccupancyMaxActiveClusters"};
  Function<Address*, size_t> Allocate{"cuMemAlloc_v2"};
  Function<Address> Free{"cuMemFree_v2"};
  Function<Address*, size_t, Handle> AllocateInOrder{"cuMemAllocAsync"};
  Function<Address, Handle> FreeInOrder{"cuMemFreeAsync"};
  Function<Address, const void*, size_t> Upload{"cuMemcpyHtoD_v2"};
  Function<void*, Address, size_t> Download{"cuMemcpyDtoH_v2"};
  // After the rank and the address: sizes, strides, box, element steps, interleave, swizzle, L2 promotion and fill.
  Function<TensorMap*, int, uint32_t, Address, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int,
           int, int, int>
      EncodeTensorMap{"cuTensorMapEncodeTiled"};
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**> Launch{
      "cuLaunchKernel"};
};

inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

inline Handle CurrentContext() {
  Handle context;
  driver().CurrentContext(&context);
  return context;
}

inline int DeviceAttribute(int attribute) {
  int device, value;
  driver().CurrentDevice(&device);
  driver().DeviceAttribute(&value, attribute, device);
  return value;
}

// Device memory. With a stream it is allocated and freed in that stream's order, which not every device can do.
class Buffer {
 public:
  explicit Buffer(size_t bytes, std::optional<Handle> stream = {}) : stream_(stream) {
    if (bytes) stream ? driver().AllocateInOrder(&address_, bytes, *stream) : driver().Allocate(&address_, bytes);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (address_) stream_ ? driver().FreeInOrder.IgnoringErrors(address_, *stream_) : driver().Free.IgnoringErrors(address_);
  }
  Address address() const { return address_; }

 private:
  Address address_ = 0;
  std::optional<Handle> stream_;
};

}  // namespace trt_attn::cuda
