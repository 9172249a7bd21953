// How the kernels that run before attention read 128 tokens of one head.
//
// A thread holds 8 channels, in two parts of 4, of the tokens first_token() + 16 i. With IS_PAIR, K comes from the inputs
// of FusedQKNormRope, and is normed and rotated on the way.
#pragma once

#include "arguments.cuh"
#include "key_blocks.cuh"

constexpr int kRowLanes = kPaddedDim / 8, kThreads = 16 * kRowLanes;
using Rows = float[8][8];

DEVICE int first_token() { return threadIdx.x / kRowLanes; }

// A bit for each of 128 tokens.
struct TokenBits {
  u32 words[4];

  DEVICE TokenBits(uint4 bits) : words{bits.x, bits.y, bits.z, bits.w} {}
  // The first `count` tokens.
  DEVICE explicit TokenBits(int count) {
    UNROLL for (int i = 0; i < 4; ++i) words[i] = count >= 32 * (i + 1) ? ~0u : (1u << max(count - 32 * i, 0)) - 1;
  }

  DEVICE bool has_row(int i) const { return words[i / 2] >> (first_token() + i % 2 * 16) & 1; }
  // Of the tokens [16 group, +16).
  DEVICE u32 group(int group) const {
    return (group < 4 ? group < 2 ? words[0] : words[1] : group < 6 ? words[2] : words[3]) >> group % 2 * 16;
  }
  DEVICE int count() const { return __popc(words[0]) + __popc(words[1]) + __popc(words[2]) + __popc(words[3]); }
};

// The bits of `test(token)`, in every thread.
template <class Test>
DEVICE uint4 ballot_of_tokens(Test test) {
  extern __shared__ uint4 votes[];
  __syncthreads();  // shared memory is free
  _Pragma("unroll 1") for (int token = threadIdx.x; token < kKeyBlock; token += kThreads) {
    const u32 word = __ballot_sync(~0u, test(token));
    if (token % 32 == 0) reinterpret_cast<u32*>(votes)[token / 32] = word;
  }
  __syncthreads();
  return votes[0];
}

// The tokens that are not `wanted` become zero, and are not read.
template <int kPitch>
DEVICE void load_rows(Rows& rows, const T* first_row, const TokenBits& wanted) {
  const int channel = threadIdx.x % kRowLanes * 8;
  Elements<T, 8> loaded[8] = {};
  UNROLL for (int i = 0; i < 8; ++i)
    if (wanted.has_row(i) && channel < kHeadDim) loaded[i].load(first_row + i64(first_token() + 16 * i) * kPitch + channel);
  UNROLL for (int i = 0; i < 64; ++i) rows[i / 8][i % 8] = loaded[i / 8].get(i % 8);
}

// Adds up each channel over the block's 16 rows of threads, in their order. Every thread gets its own channels' totals.
DEVICE void add_across_threads(float (&sums)[8]) {
  extern __shared__ float4 of_threads[];
  __syncthreads();  // shared memory is free
  UNROLL for (int part = 0; part < 2; ++part)
    of_threads[part * kThreads + threadIdx.x] = {sums[4 * part], sums[4 * part + 1], sums[4 * part + 2], sums[4 * part + 3]};
  __syncthreads();
  UNROLL for (int part = 0; part < 2; ++part) {
    float* four = sums + 4 * part;
    four[0] = four[1] = four[2] = four[3] = 0;
    UNROLL for (int row = 0; row < 16; ++row) {
      const float4 x = of_threads[part * kThreads + row * kRowLanes + threadIdx.x % kRowLanes];
      four[0] += x.x, four[1] += x.y, four[2] += x.z, four[3] += x.w;
    }
  }
}

// The sums over all 128 tokens, in the order of block_means in ops/sparse_attention.py.
DEVICE void add_rows(const Rows& rows, float (&sums)[8]) {
  UNROLL for (int c = 0; c < 8; ++c) {
    sums[c] = 0;
    UNROLL for (int i = 0; i < 8; ++i) sums[c] += rows[i][c];
  }
  add_across_threads(sums);
}

#if IS_PAIR

#include "norm_rope.cuh"

#define KEY_INPUTS PROJECTION_INPUTS, MASK_INPUT
#define KEY_LENGTHS TABLE_SHAPE int image_tokens, int text_tokens, MASK_SHAPE
#define KEY_SOURCE KeySource{PROJECTIONS}

struct KeySource {
  Projections inputs;

  DEVICE int queries() const { return inputs.tokens(); }
  DEVICE int keys() const { return inputs.tokens(); }
  DEVICE static int channel(int part) { return HeadSlice<T>::offset(part); }

  DEVICE void load_keys(Rows& rows, int batch, int head, int first_key, const TokenBits& wanted) const {
    HeadSlice<T> slices[8];
    inputs.load_normed<true>(slices, batch, head, first_key + first_token(), 16);
    UNROLL for (int i = 0; i < 8; ++i) (wanted.has_row(i) ? slices[i] : HeadSlice<T>{}).get(rows[i]);
  }

  DEVICE const T* value(int batch, int head, int key) const {
    return inputs.row(batch, key) + kQSize + kKvSize + head * kHeadDim;
  }
};

#else

#define KEY_INPUTS ATTENTION_INPUTS
#define KEY_LENGTHS int query_count, int key_count, MASK_SHAPE
#define KEY_SOURCE KeySource{k, v, query_count, key_count}

struct KeySource {
  static constexpr int kPitch = kKvHeads * kHeadDim;
  const T *k, *v;
  int query_count, key_count;

  DEVICE int queries() const { return query_count; }
  DEVICE int keys() const { return key_count; }
  DEVICE static int channel(int part) { return threadIdx.x % kRowLanes * 8 + 4 * part; }
  DEVICE i64 offset(int batch, int head, int key) const { return (i64(batch) * key_count + key) * kPitch + head * kHeadDim; }

  DEVICE void load_keys(Rows& rows, int batch, int head, int first_key, const TokenBits& wanted) const {
    load_rows<kPitch>(rows, k + offset(batch, head, first_key), wanted);
  }

  DEVICE const T* value(int batch, int head, int key) const { return v + offset(batch, head, key); }
};

#endif

// Moves a thread's 8 channels to and from an fp32 row of kPaddedDim.
DEVICE void store_channels(const float (&values)[8], float* row) {
  UNROLL for (int part = 0; part < 2; ++part) {
    Elements<float, 4> four;
    four.set(values + 4 * part);
    four.store(row + KeySource::channel(part));
  }
}

DEVICE void add_channels(float (&sums)[8], const float* row) {
  UNROLL for (int part = 0; part < 2; ++part) {
    Elements<float, 4> four;
    four.load(row + KeySource::channel(part));
    UNROLL for (int c = 0; c < 4; ++c) sums[4 * part + c] += four.get(c);
  }
}
