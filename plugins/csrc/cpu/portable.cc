// The kernels on 128-bit vectors, which the compiler maps to SSE2, NEON or scalars.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/kernels.h"

#define TRT_ATTN_LANES 4
#include "cpu/attention.h"
#include "cpu/attention_backward.h"
#include "cpu/attention_delta.h"
#include "cpu/block_attention.h"
#include "cpu/merge.h"
#include "cpu/qk_norm_rope.h"
#include "cpu/qk_norm_rope_backward.h"

const trt_attn::CpuKernels trt_attn::kPortableKernels{
    "portable", QKNormRope, Attention, BlockAttention, Merge, NormRopeBackward, Delta, AttentionBackward};
