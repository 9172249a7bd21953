// Writes K and V as the QuantizedKv tiles of fp8_format.cuh, reading each element once.
//
// A block makes one tile. For K, a thread holds 8 channels of 8 keys. For V, it holds 4 channels of 16 keys, which
// is one 16-byte store for each channel, so the transposition needs no shared memory.
//
// With IS_PAIR it takes the inputs of FusedQKNormRope instead, and norms and rotates K on the way.
#include "fp8_format.cuh"
#if IS_PAIR
#include "norm_rope.cuh"
#endif

constexpr int kThreads = 2 * kPaddedDim;

DEVICE float block_scale(float amax) {
  return scale_for(block_reduce<kThreads>(amax, [](float a, float b) { return fmaxf(a, b); }));
}

#if IS_PAIR
// `keys` counts from the tile's first, `first_token`. The last token's copies past the end change no maximum.
DEVICE float quantize_keys(const Projections& inputs, int batch, int head, int first_token, int keys,
                           QuantizedKv& kv_tile) {
  const int first_key = threadIdx.x / kLanes;
  HeadSlice<T> rows[8];
  inputs.load_normed<true>(rows, batch, head, first_token + first_key, 16);
  float amax = 0;
  UNROLL for (const HeadSlice<T>& row : rows) amax = abs_max(row.parts[kHalf], abs_max(row.parts[0], amax));
  const float scale = block_scale(amax), factor = inverse_of(scale);
  UNROLL for (int i = 0; i < 8; ++i) {
    Elements<e4m3, 8> bytes = {};
    if (first_key + 16 * i < keys)
      bytes = {{quantize(rows[i].parts[0], 0, factor), quantize(rows[i].parts[kHalf], kHalf ? 0 : 4, factor)}};
    e4m3* key = kv_tile.k[first_key + 16 * i];
    if constexpr (kHalf) {
      UNROLL for (int part = 0; part < 2; ++part)
        *reinterpret_cast<u32*>(key + HeadSlice<T>::offset(part)) = bytes.words[part];
    } else {
      bytes.store(key + HeadSlice<T>::offset(0));
    }
  }
  return scale;
}
#else
constexpr int kPitch = kKvHeads * kHeadDim;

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
#endif

// `row(key)` is the head's V for that key of the tile.
template <class Row>
DEVICE float quantize_values(Row row, int keys, QuantizedKv& kv_tile) {
  // Neighbouring lanes take neighbouring groups of keys, so that their stores fill a sector.
  const int channel = threadIdx.x / 2 % (kPaddedDim / 4) * 4;
  const int first_key = (threadIdx.x / (kPaddedDim / 2) * 2 + threadIdx.x % 2) * 16;
  Elements<T, 4> rows[16] = {};
  float amax = 0;
  UNROLL for (int i = 0; i < 16; ++i)
    if (first_key + i < keys && channel < kHeadDim) rows[i].load(row(first_key + i) + channel);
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
#if IS_PAIR
KERNEL(PROJECTION_INPUTS, TABLE_SHAPE int image_tokens, int text_tokens, QuantizedKv* __restrict__ kv_tiles) {
  const Projections inputs = PROJECTIONS;
  const int keys = inputs.tokens();
#else
KERNEL(const T* __restrict__ k, const T* __restrict__ v, int keys, QuantizedKv* __restrict__ kv_tiles) {
#endif
  const u32 tiles = ceil_div(keys, kQuantBlockN), head = blockIdx.x / tiles % kKvHeads;
  const int batch = blockIdx.x / tiles / kKvHeads, first_key = blockIdx.x % tiles * kQuantBlockN;
  QuantizedKv& kv_tile = kv_tiles[blockIdx.x];
#if IS_PAIR
  const float k_scale = quantize_keys(inputs, batch, head, first_key, keys - first_key, kv_tile);
  const auto row = [&](int key) { return inputs.row(batch, first_key + key) + kQSize + kKvSize + head * kHeadDim; };
#else
  const i64 offset = (i64(batch) * keys + first_key) * kPitch + head * kHeadDim;
  const float k_scale = quantize_keys(k + offset, keys - first_key, kv_tile);
  const auto row = [&](int key) { return v + offset + i64(key) * kPitch; };
#endif
  const float v_scale = quantize_values(row, keys - first_key, kv_tile);
  if (threadIdx.x == 0) kv_tile.scales = {k_scale, v_scale};
}
