// The kernels on AVX2, FMA and F16C.
#if defined(__x86_64__)

// Everything that other files share comes before the pragma, or the linker might keep an AVX2 copy of it.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/kernels.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#define TRT_ATTN_LANES 8
#include "cpu/attention.h"
#include "cpu/attention_backward.h"
#include "cpu/attention_delta.h"
#include "cpu/block_attention.h"
#include "cpu/merge.h"
#include "cpu/qk_norm_rope.h"
#include "cpu/qk_norm_rope_backward.h"

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const trt_attn::CpuKernels trt_attn::kAvx2Kernels{
    "avx2", QKNormRope, Attention, BlockAttention, Merge, NormRopeBackward, Delta, AttentionBackward};

#endif
