// The library's entry point for PyTorch's CPU tensors, called through ctypes by plugins/ort/cpu_kernels.py.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "cpu/kernels.h"

namespace trt_attn {
namespace {

struct PlainTensor {
  void* data;
  int32_t dtype, rank;
  int64_t shape[4];
};

// A list of these ends with a null name.
struct PlainAttribute {
  const char* name;
  const char* text;
  double number;
};

void Assign(std::string& member, const PlainAttribute& from) { member = from.text; }
void Assign(std::optional<std::string>& member, const PlainAttribute& from) { member = from.text; }
template <class Number>
void Assign(Number& member, const PlainAttribute& from) { member = from.number; }

void RunOnThreads(size_t threads, size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t index; (index = next++) < count;) task(index);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The process is at its limit of threads. Those that started share the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

ParallelFor OnThreads(size_t threads) {
  return [threads](size_t count, const auto& task) { RunOnThreads(threads, count, task); };
}

template <class Op>
Op WithAttributes(Op op, const PlainAttribute* attributes) {
  op.Fields([attributes](const char* name, auto& member) {
    for (const PlainAttribute* attribute = attributes; attribute->name; ++attribute)
      if (!std::strcmp(attribute->name, name)) Assign(member, *attribute);
  });
  return op;
}

Tensors Unpack(const PlainTensor* first, size_t count) {
  Tensors tensors;
  for (const PlainTensor* x = first; x < first + count; ++x)
    tensors.push_back({static_cast<DType>(x->dtype), {x->shape, x->shape + x->rank}, x->data});
  return tensors;
}

template <class Op>
void RunForward(const Op& op, const Tensors& inputs, const PlainTensor* allocated, size_t threads) {
  op.CheckAttributes();
  Tensors outputs = op.Outputs(inputs);
  for (Tensor& output : outputs) output.data = allocated++->data;
  RunOnCpu(op, inputs, outputs, OnThreads(threads));
}

}  // namespace

// `tensors` holds the inputs, then the outputs. Returns null, or an error that lasts until this thread's next call.
extern "C" __attribute__((visibility("default"))) const char* trt_attn_run_on_cpu(const char* op_type,
                                                                                  const void* attributes,
                                                                                  const void* tensors,
                                                                                  size_t num_inputs, size_t threads) {
  thread_local char message[512];
  try {
    const auto* given = static_cast<const PlainAttribute*>(attributes);
    const auto* first = static_cast<const PlainTensor*>(tensors);
    const Tensors inputs = Unpack(first, num_inputs);
    bool found = false;
    ForEachOp([&](auto op) {
      if (std::strcmp(op_type, op.kName)) return;
      RunForward(WithAttributes(op, given), inputs, first + num_inputs, threads);
      found = true;
    });
    ForEachTorchOnlyOp([&](auto op) {
      if (std::strcmp(op_type, op.kName)) return;
      RunOnCpu(WithAttributes(op, given), inputs, Unpack(first + num_inputs, op.kOutputs), OnThreads(threads), threads);
      found = true;
    });
    if (!found) throw std::invalid_argument("the library has no such op; build it again with `make install`");
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s: %s.", op_type, error.what());
    return message;
  }
}

}  // namespace trt_attn
