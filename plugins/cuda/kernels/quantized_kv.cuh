// How K and V are stored in 8 bits, between quantize_kv.cu and the attention kernels. ops/eight_bit.py defines the values.
//
// One QuantizedKv for each sample, K/V head and tile of 128 keys, in that order. Keys that no query sees and channels past
// kHeadDim are zero. The variant defines Qk, the type of Q and K: e4m3 or s8.
#pragma once

#include "key_blocks.cuh"

struct alignas(128) QuantizedKv {
  Qk k[kKeyBlock][kPaddedDim];
#if QUANTIZES_V
  // Transposed, as 8-bit products need it. Within each 16 keys the order is that of accumulator_to_a.
  e4m3 v[kPaddedDim][kKeyBlock];
#endif
  float2 scales;  // what a stored K, and a stored V, must be multiplied by
#if STORES_MEAN
  alignas(128) float mean[kPaddedDim];  // what was subtracted from K; only in a head's first tile
#endif
};

// Unlike fmaxf, this keeps a NaN, which then reaches the output through a scale. An int8 could not carry it.
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class E, int kCount>
DEVICE float abs_max(const Elements<E, kCount>& elements, float amax) {
  UNROLL for (int i = 0; i < kCount; ++i) amax = max_or_nan(amax, fabsf(elements.get(i)));
  return amax;
}

// Maps `amax` to the largest value of E. The floor keeps products of scales normal.
template <class E>
struct Quantizer {
  static constexpr float kLargest = kSame<E, s8> ? 127 : 448;
  float scale, factor;

  DEVICE explicit Quantizer(float amax) {
    amax = max_or_nan(amax, 0x1p-42f);
    scale = amax * (1 / kLargest), factor = kLargest / amax;
  }

  DEVICE u32 operator()(float first, float second, float third, float fourth) const {
    const auto scaled = [&](float x) { return __fmul_rn(x, factor); };
    if constexpr (kSame<E, s8>) return pack_s8(scaled(first), scaled(second), scaled(third), scaled(fourth));
    else return pack_e4m3(scaled(first), scaled(second), scaled(third), scaled(fourth));
  }

  DEVICE u32 operator()(const Elements<T, 4>& x) const { return (*this)(x.get(0), x.get(1), x.get(2), x.get(3)); }
};
