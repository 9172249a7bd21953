// Writes K and V as the QuantizedKv tiles of fp8_format.cuh, reading each element once.
//
// A block makes one tile. For K, a thread holds 8 channels of 8 keys. For V, it holds 4 channels of 16 keys, which
// is one 16-byte store for each channel, so the transposition needs no shared memory.
#include "fp8_format.cuh"

constexpr int kThreads = 2 * kPaddedDim, kPitch = kKvHeads * kHeadDim;

DEVICE float block_scale(float amax) {
  return scale_for(block_reduce<kThreads>(amax, [](float a, float b) { return fmaxf(a, b); }));
}

DEVICE float quantize_keys(const T* k, int keys, QuantizedKv& kv_tile) {
  const int channel = threadIdx.x % (kPaddedDim / 8) * 8, first_key = threadIdx.x / (kPaddedDim / 8);
  Elements<T, 8> rows[8] = {};
  float amax = 0;
  UNROLL for (int i = 0; i < 8; ++i)
    if (first_key + 16 * i < keys && channel < kHeadDim) rows[i].load(k + i64(first_key + 16 * i) * kPitch + channel);
  UNROLL for (int i = 0; i < 8; ++i) amax = abs_max(rows[i], amax);
  const float scale = block_scale(amax), factor = inverse_of(scale);
  UNROLL for (int i = 0; i < 8; ++i) {
    const Elements<e4m3, 8> bytes{{quantize(rows[i], 0, factor), quantize(rows[i], 4, factor)}};
    bytes.store(&kv_tile.k[first_key + 16 * i][channel]);
  }
  return scale;
}

DEVICE float quantize_values(const T* v, int keys, QuantizedKv& kv_tile) {
  // Neighbouring lanes take neighbouring groups of keys, so that their stores fill a sector.
  const int channel = threadIdx.x / 2 % (kPaddedDim / 4) * 4;
  const int first_key = (threadIdx.x / (kPaddedDim / 2) * 2 + threadIdx.x % 2) * 16;
  Elements<T, 4> rows[16] = {};
  float amax = 0;
  UNROLL for (int i = 0; i < 16; ++i)
    if (first_key + i < keys && channel < kHeadDim) rows[i].load(v + i64(first_key + i) * kPitch + channel);
  UNROLL for (int i = 0; i < 16; ++i) amax = abs_max(rows[i], amax);
  const float scale = block_scale(amax), factor = inverse_of(scale);
  UNROLL for (int c = 0; c < 4; ++c) {
    const auto at = [&](int key) { return rows[key].get(c) * factor; };
    Elements<e4m3, 16> bytes;
    UNROLL for (int i = 0; i < 4; ++i)
      bytes.words[i] = pack_e4m3(at(2 * i), at(2 * i + 1), at(2 * i + 8), at(2 * i + 9));
    bytes.store(&kv_tile.v[channel + c][first_key]);
  }
  return scale;
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(const T* __restrict__ k, const T* __restrict__ v, int keys, QuantizedKv* __restrict__ kv_tiles) {
  const u32 tiles = ceil_div(keys, kQuantBlockN), head = blockIdx.x / tiles % kKvHeads;
  const int first_key = blockIdx.x % tiles * kQuantBlockN;
  const i64 offset = (i64(blockIdx.x / tiles / kKvHeads) * keys + first_key) * kPitch + head * kHeadDim;
  QuantizedKv& kv_tile = kv_tiles[blockIdx.x];
  const float k_scale = quantize_keys(k + offset, keys - first_key, kv_tile);
  const float v_scale = quantize_values(v + offset, keys - first_key, kv_tile);
  if (threadIdx.x == 0) kv_tile.scales = {k_scale, v_scale};
}
