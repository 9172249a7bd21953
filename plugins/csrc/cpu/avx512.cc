// Attention on AVX-512. Its lanes never meet in a sum, so it gives the bits of the AVX2 build. The other kernels wait
// for memory, and stay on AVX2.
#if defined(__x86_64__)

// Everything that other files share comes before the pragma, or the linker might keep an AVX-512 copy of it.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/kernels.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define TRT_ATTN_LANES 16
#include "cpu/attention.h"
#include "cpu/attention_backward.h"
#include "cpu/block_attention.h"

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const trt_attn::CpuKernels& trt_attn::Avx512Kernels() {
  static const CpuKernels kernels = [] {
    CpuKernels wider = kAvx2Kernels;
    wider.name = "avx512";
    wider.attention = Attention;
    wider.block_attention = BlockAttention;
    wider.attention_backward = AttentionBackward;
    return wider;
  }();
  return kernels;
}

#endif
