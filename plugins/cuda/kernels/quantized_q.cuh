// What every attention kernel with 8-bit scores shares: Q, quantised row by row, and what K's mean adds to `lse`.
#pragma once

#include "attention.cuh"
#include "quantized_kv.cuh"

DEVICE const QuantizedKv* first_kv_tile(const QuantizedKv* kv_tiles, const Block& block) {
  return kv_tiles + (i64(block.batch) * kKvHeads + block.kv_head()) * tile_count(block.keys);
}

// One of a lane's two rows of Q, among the 16 from `first_row`.
DEVICE const T* query_row(const T* q, const Block& block, int first_row, int half) {
  return q + block.q_offset(min(first_row + int(lane_index()) / 4 + 8 * half, block.queries - 1));
}

// 16 rows of Q as A operands.
struct QuantizedQ {
  static constexpr int kSteps = kPaddedDim / 32;
  Fragment a[kSteps];
  float factors[2];  // what the lane's two rows must be multiplied by
  RowScale scale;    // those, times kScale

  DEVICE QuantizedQ(const T* q, const Block& block, int first_row) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const T* row = query_row(q, block, first_row, half);
      Elements<T, 4> parts[2 * kSteps] = {};
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
        const int channel = 16 * i + lane_index() % 4 * 4;
        if (channel < kHeadDim) parts[i].load(row + channel);
      }
      const Quantizer<Qk> quantize = row_quantizer(half, [&](int i) { return parts[i]; });
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) a[i / 2].r[i % 2 * 2 + half] = quantize(parts[i]);
    }
  }

  // The same, from 16-bit A operands. There a lane has two pairs of each 16 channels, 8 apart; here they are adjacent.
  DEVICE explicit QuantizedQ(const Fragment (&wide)[2 * kSteps]) {
    const u32 quad = lane_index() & ~3, place = lane_index() % 4;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto part = [&](int i) { return Elements<T, 4>{{wide[i].r[half], wide[i].r[2 + half]}}; };
      const Quantizer<Qk> quantize = row_quantizer(half, part);
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
        const u32 pairs = quantize(part(i));
        const u32 first = __shfl_sync(~0u, pairs, quad + place % 2 * 2);
        const u32 second = __shfl_sync(~0u, pairs, quad + place % 2 * 2 + 1);
        a[i / 2].r[i % 2 * 2 + half] = __byte_perm(first, second, place < 2 ? 0x5410 : 0x7632);
      }
    }
  }

 private:
  template <class Part>
  DEVICE Quantizer<Qk> row_quantizer(int half, Part part) {
    float amax = 0;
    UNROLL for (int i = 0; i < 2 * kSteps; ++i) amax = abs_max(part(i), amax);
    UNROLL for (int step = 1; step < 4; step *= 2) amax = max_or_nan(amax, __shfl_xor_sync(~0u, amax, step));
    const Quantizer<Qk> quantize(amax);
    factors[half] = quantize.scale;
    scale.of[half] *= quantize.scale;
    return quantize;
  }
};

// Subtracting K's mean lowered each score of a row by the same amount. This adds it back, for the rows' `lse`.
template <class Softmax>
DEVICE void restore_mean(Softmax& softmax, const T* q, const QuantizedKv* kv_tiles, const Block& block, int local_row) {
#if STORES_MEAN
  if (block.keys == 0) return;
  const float* mean = first_kv_tile(kv_tiles, block)->mean;
  UNROLL for (int half = 0; half < 2; ++half) {
    const T* row = query_row(q, block, block.first_row + local_row, half);
    float product = 0;
    _Pragma("unroll 2") for (int channel = lane_index() % 4 * 4; channel < kHeadDim; channel += 16) {
      Elements<T, 4> query;
      Elements<float, 4> key;
      query.load(row + channel), key.load(mean + channel);
      UNROLL for (int c = 0; c < 4; ++c) product = fmaf(query.get(c), key.get(c), product);
    }
    softmax.row_max[half] = fmaf(warp_reduce_sum<4>(product), kScale * kLog2e / softmax.kToLog2, softmax.row_max[half]);
  }
#endif
}
