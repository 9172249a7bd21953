// Remembers the variants whose self-check ended a CUDA context, so that the next process does not run them.
#pragma once

#include <filesystem>

#include "core/launch_file.h"

namespace trt_attn {

// A file in the kernel cache, for this GPU model and CUDA version. `trt-attn doctor` removes it.
class StoredVerdict {
 public:
  explicit StoredVerdict(const StoredVariant& variant);

  // Why the variant failed. Empty if it is not known to have.
  std::string Read() const;
  // False if the cache cannot be written.
  bool Write(const std::string& reason) const;

 private:
  std::filesystem::path path_;  // empty if there is no cache
};

}  // namespace trt_attn
