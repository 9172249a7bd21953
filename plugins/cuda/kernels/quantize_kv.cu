// Writes K, less its mean, and V as the QuantizedKv tiles of quantized_kv.cuh.
//
// A block makes one tile. For V, a thread holds 4 channels of 16 keys, which is one 16-byte store for each channel, so the
// transposition needs no shared memory. Every block adds up its head's KeyBlocks for itself: that reads 512 bytes for each
// pair of tiles, where attention reads 32 KB. Without KeyBlocks, nothing is subtracted.
#include "key_rows.cuh"
#include "quantized_kv.cuh"

template <class E>
DEVICE Quantizer<E> tile_quantizer(float amax) {
  return Quantizer<E>(block_reduce<kThreads>(amax, [](float a, float b) { return max_or_nan(a, b); }));
}

DEVICE void mean_of_keys(const KeyBlock* blocks, int count, float (&mean)[8]) {
  int keys = 0;
  _Pragma("unroll 4") for (int index = first_token(); index < count; index += 16) {
    add_channels(mean, blocks[index].k_sum);
    keys += TokenBits(blocks[index].visible).count();
  }
  add_across_threads(mean);
  const float total = block_reduce<kThreads>(threadIdx.x % kRowLanes ? 0 : keys, [](float a, float b) { return a + b; });
  const float factor = 1 / fmaxf(total, 1);
  UNROLL for (float& channel : mean) channel = __fmul_rn(channel, factor);
}

DEVICE float quantize_keys(Rows& rows, const TokenBits& visible, const float (&mean)[8], QuantizedKv& kv_tile) {
  float amax = 0;
  UNROLL for (int i = 0; i < 64; ++i) {
    float& x = rows[i / 8][i % 8];
    x = visible.has_row(i / 8) ? x - mean[i % 8] : 0;
    amax = max_or_nan(amax, fabsf(x));
  }
  const Quantizer<Qk> quantize = tile_quantizer<Qk>(amax);
  UNROLL for (int i = 0; i < 8; ++i) {
    const float* x = rows[i];
    const Elements<Qk, 8> bytes{{quantize(x[0], x[1], x[2], x[3]), quantize(x[4], x[5], x[6], x[7])}};
    Qk* key = kv_tile.k[first_token() + 16 * i];
#if IS_PAIR
    if constexpr (kHalf) {
      UNROLL for (int part = 0; part < 2; ++part) *reinterpret_cast<u32*>(key + KeySource::channel(part)) = bytes.words[part];
      continue;
    }
#endif
    bytes.store(key + KeySource::channel(0));
  }
  return quantize.scale;
}

// `row(key)` is the head's V for that key of the tile.
template <class Row>
DEVICE float quantize_values(Row row, const TokenBits& visible, QuantizedKv& kv_tile) {
#if QUANTIZES_V
  // Neighbouring lanes take neighbouring groups of keys, so that their stores fill a sector.
  const int channel = threadIdx.x / 2 % (kPaddedDim / 4) * 4, group = threadIdx.x / (kPaddedDim / 2) * 2 + threadIdx.x % 2;
  const u32 wanted = channel < kHeadDim ? visible.group(group) : 0;
  Elements<T, 4> rows[16] = {};
  float amax = 0;
  UNROLL for (int i = 0; i < 16; ++i)
    if (wanted >> i & 1) rows[i].load(row(16 * group + i) + channel);
  UNROLL for (int i = 0; i < 16; ++i) amax = abs_max(rows[i], amax);
  const Quantizer<e4m3> quantize = tile_quantizer<e4m3>(amax);
  UNROLL for (int c = 0; c < 4; ++c) {
    const auto at = [&](int key) { return rows[key].get(c); };
    Elements<e4m3, 16> bytes;
    UNROLL for (int i = 0; i < 4; ++i) bytes.words[i] = quantize(at(2 * i), at(2 * i + 1), at(2 * i + 8), at(2 * i + 9));
    bytes.store(&kv_tile.v[channel + c][16 * group]);
  }
  return quantize.scale;
#else
  return 1;
#endif
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(KEY_INPUTS KEY_BLOCKS_INPUT CHOICES_INPUT KEY_LENGTHS QuantizedKv* __restrict__ kv_tiles) {
  const KeySource source = KEY_SOURCE;
  const u32 tiles = tile_count(source.keys()), tile = blockIdx.x % tiles;
  const int batch = blockIdx.x / tiles / kKvHeads, head = blockIdx.x / tiles % kKvHeads, first_key = tile * kKeyBlock;
  QuantizedKv& kv_tile = kv_tiles[blockIdx.x];
  float mean[8] = {};
  Rows rows;
  const auto quantize = [&](const TokenBits& visible, auto value_row) {
    const float k_scale = quantize_keys(rows, visible, mean, kv_tile);
    const float v_scale = quantize_values(value_row, visible, kv_tile);
    if (threadIdx.x == 0) kv_tile.scales = {k_scale, v_scale};
  };

#if HAS_KEY_BLOCKS
  const int count = block_count(source.keys());
  const KeyBlock* blocks = key_blocks + i64(blockIdx.x / tiles) * count;
  mean_of_keys(blocks, count, mean);
#if STORES_MEAN
  if (tile == 0 && first_token() == 0) store_channels(mean, kv_tile.mean);
#endif
#if IS_SPARSE
  if (const int first = (int(tile) - count) * kKeyBlock; first >= 0) {  // A tile of means.
    const TokenBits plain = ballot_of_tokens([&](int token) { return first + token < count && blocks[first + token].is_plain; });
    load_rows<sizeof(KeyBlock) / sizeof(T)>(rows, blocks[first].k_mean, plain);
    return quantize(plain, [&](int key) { return blocks[first + key].v_mean; });
  }
#endif
  const TokenBits visible(blocks[tile].visible);
#else
  const TokenBits visible(source.keys() - first_key);
#endif
  source.load_keys(rows, batch, head, first_key, visible);
  quantize(visible, [&](int key) { return source.value(batch, head, first_key + key); });
}
