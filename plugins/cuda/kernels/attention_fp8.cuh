// What the 8-bit attention kernels share. K and V come as QuantizedKv tiles; Q is quantised here, row by row.
//
// 8-bit tensor cores sum with about 13 bits of fraction. So each key tile's product starts from zero, and is added to
// the output in fp32.
#pragma once

#include "attention.cuh"
#include "fp8_format.cuh"

static_assert(kBlockN == kQuantBlockN);

// On Hopper the arithmetic between the products bounds the speed, so there the output is rescaled only when it must be.
constexpr int kRescaleThreshold = __CUDA_ARCH__ == 900 ? 8 : 0;
using Softmax = OnlineSoftmax<kRescaleThreshold, 8, true>;
using KTile = SharedTile<kBlockN, kPaddedDim / 16>;
using VTile = SharedTile<kBlockD, kBlockN / 16>;

DEVICE const QuantizedKv* first_kv_tile(const QuantizedKv* kv_tiles, const Block& block) {
  return kv_tiles + (i64(block.batch) * kKvHeads + block.kv_head()) * ceil_div(block.keys, kBlockN);
}

template <int kThreads>
DEVICE void copy_keys(const KTile& tile, const QuantizedKv& kv_tile) {
  tile.copy_async<kThreads, kPaddedDim>(kv_tile.k);
}

template <int kThreads>
DEVICE void copy_values(const VTile& tile, const QuantizedKv& kv_tile, const Block& block) {
  const int rows = kHeadDimSplits * kBlockD > kPaddedDim ? kPaddedDim - block.first_column : kBlockD;
  tile.copy_async<kThreads, kBlockN>(kv_tile.v[block.first_column], rows);
}

// 16 rows of Q as A operands.
struct QuantizedQ {
  static constexpr int kSteps = kPaddedDim / 32;
  Fragment a[kSteps];
  RowScale scale;

  DEVICE QuantizedQ(const T* q, const Block& block, int first_row) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const T* row = q + block.q_offset(min(first_row + int(lane_index()) / 4 + 8 * half, block.queries - 1));
      Elements<T, 4> parts[2 * kSteps] = {};
      float amax = 0;
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
        const int channel = 16 * i + lane_index() % 4 * 4;
        if (channel < kHeadDim) parts[i].load(row + channel);
        amax = abs_max(parts[i], amax);
      }
      const float row_scale = scale_for(warp_reduce_max<4>(amax));
      UNROLL for (int i = 0; i < 2 * kSteps; ++i)
        a[i / 2].r[i % 2 * 2 + half] = quantize(parts[i], 0, inverse_of(row_scale));
      scale.of[half] *= row_scale;
    }
  }

  // The same, from 16-bit A operands. There a lane has two pairs of each 16 channels, 8 apart; here they are adjacent.
  DEVICE explicit QuantizedQ(const Fragment (&wide)[2 * kSteps]) {
    const u32 quad = lane_index() & ~3, place = lane_index() % 4;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto part = [&](int i) { return Elements<T, 4>{{wide[i].r[half], wide[i].r[2 + half]}}; };
      float amax = 0;
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) amax = abs_max(part(i), amax);
      const float row_scale = scale_for(warp_reduce_max<4>(amax));
      UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
        const u32 pairs = quantize(part(i), 0, inverse_of(row_scale));
        const u32 first = __shfl_sync(~0u, pairs, quad + place % 2 * 2);
        const u32 second = __shfl_sync(~0u, pairs, quad + place % 2 * 2 + 1);
        a[i / 2].r[i % 2 * 2 + half] = __byte_perm(first, second, place < 2 ? 0x5410 : 0x7632);
      }
      scale.of[half] *= row_scale;
    }
  }

  DEVICE RowScale scale_with(float2 scales) const { return {{scale.of[0] * scales.x, scale.of[1] * scales.x}}; }
};

// From one tile's masked scores to the A operands of P V. `scales` are the tile's. Returns as update_max does.
DEVICE bool softmax_to_a(Accumulator<kBlockN>& scores, Softmax& softmax, RowScale scale, float2 scales,
                         Fragment (&p)[kBlockN / 32]) {
  const bool max_changed = softmax.update_max(scores, scale);
  softmax.exponentiate(scores, scale);
  UNROLL for (int i = 0; i < kBlockN / 32; ++i) p[i] = accumulator_to_a<e4m3>(scores, 32 * i);
  UNROLL for (int half = 0; half < 2; ++half) softmax.tile_scale[half] *= scales.y;
  return max_changed;
}

// Adds one tile's P V to the output, on Hopper.
DEVICE void accumulate(Accumulator<kBlockD>& output, const Accumulator<kBlockD>& product, const Softmax& softmax,
                       bool max_changed) {
  if (max_changed) softmax.rescale(output);
  output.each([&](float& value, int half, int column) {
    value = fmaf(product.x[column / 8][2 * half + column % 2], softmax.tile_scale[half], value);
  });
}
