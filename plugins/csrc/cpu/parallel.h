// How a kernel shares its work among its host's threads.
#pragma once

#include <cstddef>
#include <functional>

namespace trt_attn {

// Runs task(0) to task(count - 1), in any order and on any threads. Tasks do not throw.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& task)>;

}  // namespace trt_attn
