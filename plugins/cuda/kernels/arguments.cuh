// The optional parameters of the attention kernels, and of the kernels that run before them.
//
// Inputs come first, then what earlier kernels wrote, int32 scalars and outputs: the order in which TensorRT passes them.
#pragma once

#if HAS_MASK
#define MASK_INPUT const Mask *__restrict__ mask,
#define MASK_SHAPE int mask_batch, int mask_heads, int mask_rows, int mask_keys,
#else
#define MASK_INPUT
#define MASK_SHAPE
#endif

struct Choices;
#if IS_SPARSE
#define SPARSITY_INPUT const float *__restrict__ sparsity,
#define CHOICES_INPUT const Choices *__restrict__ choices,
#else
#define SPARSITY_INPUT
#define CHOICES_INPUT
#endif

struct KeyBlock;
#if HAS_KEY_BLOCKS
#define KEY_BLOCKS_INPUT const KeyBlock *__restrict__ key_blocks,
#else
#define KEY_BLOCKS_INPUT
#endif

struct QuantizedKv;
#if IS_8BIT
#define KV_TILES_INPUT const QuantizedKv *__restrict__ kv_tiles,
#else
#define KV_TILES_INPUT
#endif

#define ATTENTION_INPUTS const T *__restrict__ q, const T *__restrict__ k, const T *__restrict__ v, SPARSITY_INPUT MASK_INPUT
#define TEMPORARIES KEY_BLOCKS_INPUT CHOICES_INPUT KV_TILES_INPUT
