// All of the persistent Hopper attention kernels but their main loops: the schedule, the producer and the epilogue.
//
// One block stays on each SM. A cluster takes kCluster * kBlockM queries of one head at a time, and its blocks share
// each tile of K and V. One warp issues every load, and runs ahead into the next queries while the consumers write out
// the last ones. Q passes through shared memory into registers, and a 16-bit output leaves through it in whole lines.
//
// The variant defines kStages and kCluster. The including file defines KTile, VTile, Operand (their element type) and
// Softmax before this, and `attend` after it.
#pragma once

#include "attention.cuh"
#include "tma.cuh"

static_assert(!kCausal && kBlockD == kHeadDim && kHeadDim % 64 == 0);
static_assert(!IS_SPARSE || (kCluster == 1 && kBlockM == kKeyBlock), "each tile of queries chooses its own keys");
using RowTile = SharedTile<kBlockM, kHeadDim / 8>;  // of Q, or of the output
using Queries = Fragment[kHeadDim / 16];

struct Shared {
  using QPipeline = TmaPipeline<RowTile, 1, 1>;
  using KPipeline = TmaPipeline<KTile, kStages, kCluster>;
  using VPipeline = TmaPipeline<VTile, kStages, kCluster>;
  static constexpr int kTileBytes = (kPartial ? 1 : 2) * RowTile::kBytes + KPipeline::kBytes + VPipeline::kBytes;
  static_assert(kTileBytes + QPipeline::kBarrierBytes + 2 * KPipeline::kBarrierBytes == kSharedBytes);

  KPipeline k{shared_memory(), shared_memory() + kTileBytes};
  VPipeline v{k.tiles + k.kBytes, k.barriers + k.kBarrierBytes};
  QPipeline q{v.tiles + v.kBytes, v.barriers + v.kBarrierBytes};
  RowTile out{q.tiles + q.kBytes};  // An fp32 output goes straight from the accumulators.
};

#include "sources.cuh"

// Clusters take items in turn, and neighbouring items share a head, so L2 holds the K and V of only a few heads at once.
// If the last wave would leave enough clusters idle, its items are split, into one for each consumer. A row's
// arithmetic is the same either way.
struct Schedule {
  int queries, keys;
  u32 tiles, whole, count;  // items for each head; those that are not split; and all, once the rest are

  DEVICE Schedule(int queries, int keys, int batch)
      : queries(queries), keys(keys), tiles(ceil_div(queries, kCluster * kBlockM)) {
    const u32 items = tiles * kHeads * batch, rest = items % stride();
    whole = rest * kConsumers <= stride() ? items - rest : items;
    count = whole + (items - whole) * kConsumers;
  }

  DEVICE static u32 first() { return read_block_index() / kCluster; }
  DEVICE static u32 stride() { return gridDim.x / kCluster; }
  DEVICE int rows(u32 item) const { return item < whole ? kBlockM : 64; }  // for each block

  DEVICE Block block(u32 item) const {
    asm volatile("" : "+r"(item));  // so that this is worked out here, not kept in registers from an earlier call
    const u32 past = item < whole ? 0 : item - whole, index = item - past + past / kConsumers;
    const int row = (past % kConsumers * kCluster + cluster_rank()) * rows(item);
    return {queries, keys, int(index / tiles / kHeads), int(index / tiles % kHeads),
            int(index % tiles) * kCluster * kBlockM + row};
  }
};

// A warp's place among the tiles of keys.
struct KeyCursor {
  int key, unmasked;

  DEVICE KeyCursor(const KeyView& masks, const Block& block, int from = 0)
      : key(masks.next_tile(from, block)), unmasked(masks.unmasked_until(key, block)) {}

  DEVICE void advance(const KeyView& masks, const Block& block) {
    key += kBlockN;
    if (kJumps && key >= unmasked) *this = {masks, block, key};
  }

  DEVICE void mask(Accumulator<kBlockN>& scores, const KeyView& masks, const Block& block, RowScale scale = {}) const {
    const int first_row = block.first_row + consumer_row();
    if ((HAS_MASK && !kKeyMask) || key + kBlockN > unmasked) apply_masks<true>(scores, block, masks, first_row, key, scale);
    else apply_masks<false>(scores, block, masks, first_row, key, scale);
  }
};

// What a consumer warp keeps from item to item.
struct Consumer {
  Shared shared;
  PingPongBarrier ping_pong;
  u32 n;  // tiles of keys so far
};

// Takes the warp's 16 rows through all visible keys, with one ping-pong turn for each tile.
DEVICE void attend(Consumer& self, const Block& block, const KeyView& masks, Queries& queries,
                   const QuantizedKv* kv_tiles, Softmax& softmax, Accumulator<kBlockD>& output);

// A consumer with no rows keeps the pipelines and the other consumers going.
DEVICE void stand_by(Consumer& self, const Block& block, const KeyView& masks) {
  _Pragma("unroll 1") for (KeyCursor at(masks, block); at.key < block.visible_keys(); at.advance(masks, block), ++self.n) {
    self.shared.k.consumer_skip(self.n);
    self.ping_pong.sync();
    self.ping_pong.arrive();
    self.shared.v.consumer_skip(self.n);
  }
}

// Each warp stages and stores its own rows, so it waits for no other.
DEVICE void store_lines(const Shared& shared, const Block& block, const Softmax& softmax, Accumulator<kBlockD>& output,
                        const TensorMap& map) {
  float factors[2];
  UNROLL for (int half = 0; half < 2; ++half)
    factors[half] = softmax.normaliser(half, warp_reduce_sum<4>(softmax.row_sum[half]));
  output.map_pairs([&](float2 pair, int half, int) { return times(pair, factors[half]); });
  const int row = consumer_row();
  tma_store_wait();  // for the last item's rows
  __syncwarp();
  UNROLL for (int i = 0; i < kHeadDim / 16; ++i) store_a(shared.out, row, 2 * i, accumulator_to_a<T>(output, 16 * i));
  fence_proxy_async();  // the rows are visible to the store
  __syncwarp();
  if (elect_one()) {
    UNROLL for (int panel = 0; panel < kHeadDim / 64; ++panel) {
      const Corner at = {block.head * kHeadDim + 64 * panel, block.first_row + row, block.batch};
      tma_store(map, at, shared.out.base + panel * RowTile::kPanelBytes + row * 128);
    }
    tma_store_commit();
  }
  __syncwarp();
}

// K runs one tile ahead of V, as the consumers need them. Returns the count of tiles so far.
DEVICE u32 produce_keys(const Shared& shared, u32 n, const Block& block, const KeyView& masks, const Sources& sources) {
  KeyCursor next(masks, block);
  if (next.key < block.visible_keys()) sources.produce_keys(shared, n, block, next.key);
  _Pragma("unroll 1") for (; next.key < block.visible_keys(); ++n) {
    const int key = next.key;
    next.advance(masks, block);
    if (next.key < block.visible_keys()) sources.produce_keys(shared, n + 1, block, next.key);
    sources.produce_values(shared, n, block, key);
  }
  return n;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
#if HAS_CLUSTER
__cluster_dims__(kCluster, 1, 1)
#endif
KERNEL(SOURCE_INPUTS TEMPORARIES
#if IS_PAIR && !IS_8BIT
       const T* workspace,
#endif
       SOURCE_LENGTHS, MASK_SHAPE int batch, OUTPUTS, SOURCE_MAPS
#if !HAS_LSE
       , TENSOR_MAP out_map
#endif
) {
#if !IS_8BIT
  const QuantizedKv* kv_tiles = nullptr;
#endif
  const Shared shared;
  const Sources sources = SOURCES;
  if (threadIdx.x == 0) {
    prefetch(sources.k_map), prefetch(sources.v_map);
    shared.q.initialise(), shared.k.initialise(), shared.v.initialise();
  }
  __syncwarp();
  publish_mbarriers();
  const Schedule schedule(sources.queries, sources.keys, batch);

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    warpgroup_reg_dealloc();
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) > 0) return;
    u32 n = 0, round = 0;
    _Pragma("unroll 1") for (u32 item = schedule.first(); item < schedule.count; item += schedule.stride(), ++round) {
      const Block block = schedule.block(item);
      sources.produce_queries(shared, round, block);
      n = produce_keys(shared, n, block, KEY_VIEW(block), sources);
    }
    shared.k.producer_tail(n), shared.v.producer_tail(n);
  } else {
    warpgroup_reg_alloc();
    Consumer self{shared, PingPongBarrier(warpgroup), 0};
    u32 round = 0;
    _Pragma("unroll 1") for (u32 item = schedule.first(); item < schedule.count; item += schedule.stride(), ++round) {
      const Block block = schedule.block(item);
      if (64 * (warpgroup - 1) >= min(schedule.rows(item), block.queries - block.first_row)) {
        sources.skip_queries(shared, round);
        stand_by(self, block, KEY_VIEW(block));
        continue;
      }
      Queries queries;
      sources.load_queries(shared, round, block, queries);
      Softmax softmax;
      Accumulator<kBlockD> output = {};
      attend(self, block, KEY_VIEW(block), queries, kv_tiles, softmax, output);
#if STORES_MEAN
      restore_mean(softmax, q, kv_tiles, schedule.block(item), consumer_row());
#endif
#if HAS_LSE
      softmax.store(output, schedule.block(item), consumer_row(), out, lse);
#else
      store_lines(shared, schedule.block(item), softmax, output, out_map);
#endif
    }
    tma_store_wait();  // Shared memory must outlive the last store.
  }
}
