// The TensorRT libraries that this process has loaded. The plugin library links none of them.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "tensorrt/abi.h"

namespace trt_attn {

// What a function that takes nothing returns in that library, or null if the library is not loaded.
template <class Result>
Result* CallIn(const char* library, const char* function) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return nullptr;
  const auto call = reinterpret_cast<Result* (*)()>(dlsym(handle, function));
  Result* result = call ? call() : nullptr;
  dlclose(handle);
  return result;
}

// Only these are known to have the interfaces of abi.h.
template <class Result>
std::vector<Result*> CallInEachTensorRt(const char* function) {
  std::vector<Result*> results;
  for (const char* library : {"libnvinfer.so.11", "libnvinfer_lean.so.11"})
    if (Result* result = CallIn<Result>(library, function)) results.push_back(result);
  return results;
}

inline void LogError(const char* subject, const char* cause) noexcept {
  try {
    const std::string message = std::string("trt-attn: ") + subject + ": " + cause + ".";
    const auto loggers = CallInEachTensorRt<nvinfer1::v_1_0::ILogger>("getLogger");
    if (loggers.empty()) std::fprintf(stderr, "%s\n", message.c_str());
    else loggers[0]->Log(nvinfer1::Severity::kError, message.c_str());
  } catch (...) {  // There is no memory left to report with.
  }
}

// No exception may cross into TensorRT. One is logged instead, and gives the status -1.
template <class F>
int32_t AsStatus(const char* subject, F&& work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    LogError(subject, error.what());
  } catch (...) {
    LogError(subject, "an unknown exception");
  }
  return -1;
}

}  // namespace trt_attn
