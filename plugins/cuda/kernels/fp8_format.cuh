// How K and V are stored in e4m3, between quantize_kv.cu and the attention kernels.
//
// One QuantizedKv for each sample, K/V head and tile of 128 keys, in that order. Keys past the end and channels past
// kHeadDim are zero. Each scale is a power of two, so scaling adds no rounding of its own.
#pragma once

#include "numbers.cuh"

constexpr int kQuantBlockN = 128, kPaddedDim = round_up(kHeadDim, 32);

struct alignas(128) QuantizedKv {
  e4m3 k[kQuantBlockN][kPaddedDim];
  // Transposed, as 8-bit products need it. Within each 16 keys the order is that of accumulator_to_a.
  e4m3 v[kPaddedDim][kQuantBlockN];
  float2 scales;  // what a stored K, and a stored V, must be multiplied by
};

// The scale that puts `amax` between 128 and 256, below e4m3's 448. The floor keeps products of scales normal.
DEVICE float scale_for(float amax) { return __uint_as_float(max(__float_as_uint(amax) >> 23, 84u) - 7 << 23); }
DEVICE float inverse_of(float scale) { return __uint_as_float((254u << 23) - __float_as_uint(scale)); }

template <class E, int kCount>
DEVICE float abs_max(const Elements<E, kCount>& elements, float amax) {
  UNROLL for (int i = 0; i < kCount; ++i) amax = fmaxf(amax, fabsf(elements.get(i)));
  return amax;
}

template <class E, int kCount>
DEVICE u32 quantize(const Elements<E, kCount>& x, int first, float factor) {
  return pack_e4m3(x.get(first) * factor, x.get(first + 1) * factor, x.get(first + 2) * factor,
                   x.get(first + 3) * factor);
}
