// Copies by Hopper's tensor memory accelerator (TMA), and a pipeline of shared tiles that it fills for a whole cluster.
#pragma once

#include "hopper.cuh"

// A CUtensorMap of three axes, innermost first, whose boxes are one panel of a SharedTile wide.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

#define TENSOR_MAP const __grid_constant__ TensorMap  // as a kernel's parameter

// Where a box starts. What lies outside the tensor loads as zero and is not stored.
struct Corner {
  int column, row, sample;
};

// True in one lane of the warp, always the same one.
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE u32 cluster_rank() { return read_block_index() % kCluster; }

// By every thread, after the mbarriers' initialisation and before any block of the cluster uses them.
DEVICE void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (kCluster == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The box lands at `to`, and its bytes are counted at `barrier`, in each of the cluster's first kBlocks blocks; or if
// that is 1, in this one.
template <int kBlocks>
DEVICE void tma_load(u32 to, const TensorMap& map, Corner at, u32 barrier) {
#define TMA_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (kBlocks == 1)
    asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(at.column), "r"(at.row),
                 "r"(at.sample), "r"(barrier) : "memory");
  else
    asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map),
                 "r"(at.column), "r"(at.row), "r"(at.sample), "r"(barrier), "h"(u16((1 << kBlocks) - 1)) : "memory");
}

DEVICE void tma_store(const TensorMap& map, Corner at, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.sample), "r"(from) : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until this thread's stores have read their shared memory.
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// kDepth tiles, each with a barrier for "full" and one for "empty". The n-th tile of a sequence uses stage n % kDepth.
//
// kBlocks blocks share each tile: every one loads its part of the rows for all. So each "full" expects the whole tile,
// and each "empty" the consumers of all the blocks.
template <class Tile, int kDepth, int kBlocks>
struct TmaPipeline {
  static constexpr int kBytes = kDepth * Tile::kBytes, kBarrierBytes = kDepth * 16;
  static constexpr int kBoxRows = Tile::kPanelBytes / 128 / kBlocks;
  static_assert(kBoxRows % 8 == 0, "a box must start where the swizzle's pattern does");
  u32 tiles, barriers;

  DEVICE Tile tile(u32 n) const { return {tiles + n % kDepth * Tile::kBytes}; }
  DEVICE u32 full(u32 n) const { return barriers + n % kDepth * 16; }
  DEVICE u32 empty(u32 n) const { return full(n) + 8; }
  // The first of the rows that this block loads.
  DEVICE static int own_row() { return kBlocks == 1 ? 0 : cluster_rank() * kBoxRows; }

  DEVICE void initialise() const {
    UNROLL for (int n = 0; n < kDepth; ++n)
      mbarrier_init(full(n), 1), mbarrier_init(empty(n), 4 * kConsumers * kBlocks);
  }

  // By a whole warp. `at` is the corner of the tile, in elements of E.
  template <class E>
  DEVICE void produce(u32 n, const TensorMap& map, Corner at) const {
    wait_until_empty(n);
    if (elect_one()) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(n)), "n"(Tile::kBytes) : "memory");
      UNROLL for (int panel = 0; panel < Tile::kBytes / Tile::kPanelBytes; ++panel) {
        const Corner box = {at.column + panel * int(128 / sizeof(E)), at.row + own_row(), at.sample};
        tma_load<kBlocks>(tile(n).base + panel * Tile::kPanelBytes + own_row() * 128, map, box, full(n));
      }
    }
    __syncwarp();
  }

  // After n tiles. Other blocks arrive at this one's barriers, so it must outlive their last arrivals.
  DEVICE void producer_tail(u32 n) const {
    UNROLL for (int stage = 0; stage < kDepth * (kBlocks > 1); ++stage) wait_until_empty(n + stage);
  }

  DEVICE void wait_until_empty(u32 n) const { mbarrier_wait_or_trap(empty(n), n / kDepth % 2 ^ 1); }

  DEVICE Tile consumer_wait(u32 n) const {
    mbarrier_wait(full(n), n / kDepth % 2);
    return tile(n);
  }

  // Passes over a tile. Each lane polls for itself, and one that was still polling when the stage filled again would
  // miss its phase and wait for ever.
  DEVICE void consumer_skip(u32 n) const {
    consumer_wait(n);
    __syncwarp();  // every lane has seen the phase
    consumer_release(n);
  }

  // Once the warp has finished reading that tile, and has converged since. Lane i tells block i.
  DEVICE void consumer_release(u32 n) const {
    if constexpr (kBlocks == 1) {
      asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
                   ::"r"(empty(n)), "r"(lane_index()) : "memory");
    } else {
      u32 first;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(first) : "r"(barriers), "r"(lane_index() % kBlocks));
      asm volatile("{ .reg .pred p; setp.lt.u32 p, %1, %2; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                   ::"r"(first + (empty(n) - barriers)), "r"(lane_index()), "n"(kBlocks) : "memory");
    }
  }
};
