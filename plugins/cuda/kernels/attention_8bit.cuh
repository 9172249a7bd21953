// What the attention kernels with both products in 8 bits share. K and V come as QuantizedKv tiles.
//
// With e4m3 operands, tensor cores sum with about 13 bits of fraction. So each key tile's product starts from zero, and is
// added to the output in fp32.
#pragma once

#include "quantized_q.cuh"

static_assert(kBlockN == kKeyBlock);

constexpr bool kIsHopper = __CUDA_ARCH__ == 900;
// On Hopper the arithmetic between the products bounds the speed, so there the output is rescaled only when it must be.
constexpr int kRescaleThreshold = kIsHopper ? 8 : 0;
using Softmax = OnlineSoftmax<kRescaleThreshold, 8, true>;
using KTile = SharedTile<kBlockN, kPaddedDim / 16>;
using VTile = SharedTile<kBlockD, kBlockN / 16>;

template <int kThreads>
DEVICE void copy_keys(const KTile& tile, const QuantizedKv& kv_tile) {
  tile.copy_async<kThreads, kPaddedDim, !kIsHopper>(kv_tile.k);
}

template <int kThreads>
DEVICE void copy_values(const VTile& tile, const QuantizedKv& kv_tile, const Block& block) {
  const int rows = kHeadDimSplits * kBlockD > kPaddedDim ? kPaddedDim - block.first_column : kBlockD;
  tile.copy_async<kThreads, kBlockN, !kIsHopper>(kv_tile.v[block.first_column], rows);
}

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
