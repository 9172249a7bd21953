// The roles of a block's warpgroups on Hopper, and a pipeline of shared tiles that cp.async fills.
//
// A block has one producer warpgroup, which only copies, and a consumer for each 64 query rows.
#pragma once

#include "wgmma.cuh"

constexpr int kWarpgroupThreads = 128, kConsumers = kBlockM / 64, kThreads = kWarpgroupThreads * (1 + kConsumers);
static_assert(kBlockM == 128 || kBlockM == 192);

// The shuffle tells the compiler that a warp agrees on it.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0); }
DEVICE int consumer_row() { return (read_thread_index() - kWarpgroupThreads) / 32 * 16; }

// The roles share out the registers that the block starts with: 168 for each of 384 threads, or 128 for each of 512.
constexpr int kConsumerRegisters = (65536 / kThreads / 8 * 8 * (1 + kConsumers) - kProducerRegisters) / kConsumers;
DEVICE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters)); }
DEVICE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters)); }

// Ping-pong scheduling: the consumers take turns in one phase of their loop, so that one's softmax runs under
// another's products.
struct PingPongBarrier {
  int id;  // the named barrier: 1 to kConsumers

  DEVICE explicit PingPongBarrier(int warpgroup) : id(warpgroup) {
    if (id == kConsumers) arrive();
  }
  DEVICE ~PingPongBarrier() {
    if (id == 1) sync();  // the last arrival
  }
  DEVICE void sync() const { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
  // ptxas moves arithmetic across a barrier freely. Depending on `after`, never negative, keeps the arrival behind it.
  DEVICE void arrive(float after = 0) const {
    const int next = kConsumers == 2 ? 3 - id : id % kConsumers + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(after < 0 ? 0 : next) : "memory");
  }
};

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Until the phase with that parity is over. Parity 1 passes at once on a new barrier.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred over; RETRY: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra RETRY; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// A wait lasts about as long as one tile takes. Past kEagerRetries, retry n first sleeps for n ns, so the last comes
// after about 20 s. Counting retries, unlike reading a clock, leaves out any time for which the block was preempted.
constexpr u32 kEagerRetries = 1024, kMostRetries = 200000;

// The producer's wait, which ends a deadlock with a trap: once a consumer is stuck, the producer runs out of empty
// stages. The consumers' own waits have no bound, since with a trap in their loop ptxas spills and serialises wgmma.
DEVICE void mbarrier_wait_or_trap(u32 barrier, u32 parity) {
  _Pragma("unroll 1") for (u32 retries = 0;; ++retries) {
    u32 over;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(over) : "r"(barrier), "r"(parity) : "memory");
    if (__builtin_expect(over, 1)) return;
    if (retries > kEagerRetries) __nanosleep(retries);
    if (retries > kMostRetries) __trap();
  }
}

// kStages tiles, each with a barrier for "full" and one for "empty". The n-th tile of a sequence uses stage n %
// kStages.
template <class Tile>
struct Pipeline {
  static constexpr int kBytes = kStages * Tile::kBytes, kBarrierBytes = kStages * 16;
  u32 tiles, barriers;

  DEVICE Tile tile(u32 n) const { return {tiles + n % kStages * Tile::kBytes}; }
  DEVICE u32 full(u32 n) const { return barriers + n % kStages * 16; }
  DEVICE u32 empty(u32 n) const { return full(n) + 8; }

  // By one thread, before a __syncthreads.
  DEVICE void initialise() const {
    UNROLL for (int n = 0; n < kStages; ++n)
      mbarrier_init(full(n), kWarpgroupThreads), mbarrier_init(empty(n), 4 * kConsumers);
  }

  // `copy(tile)` starts the copies. Each thread's arrival follows when its own have landed.
  template <class Copy>
  DEVICE void produce(u32 n, Copy copy) const {
    mbarrier_wait_or_trap(empty(n), n / kStages % 2 ^ 1);
    copy(tile(n));
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(n)) : "memory");
  }

  DEVICE Tile consumer_wait(u32 n) const {
    mbarrier_wait(full(n), n / kStages % 2);
    return tile(n);
  }

  // Once the warp has waited for its products of that tile.
  DEVICE void consumer_release(u32 n) const {
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0; @first mbarrier.arrive.shared.b64 _, [%0]; }"
                 ::"r"(empty(n)), "r"(lane_index()) : "memory");
  }
};

// A pipeline for K and one for V, filling the block's shared memory.
template <class KTile, class VTile>
struct KvPipelines {
  static constexpr int kTileBytes = Pipeline<KTile>::kBytes + Pipeline<VTile>::kBytes;
  static_assert(kTileBytes + 2 * Pipeline<KTile>::kBarrierBytes == kSharedBytes);
  Pipeline<KTile> k{shared_memory(), shared_memory() + kTileBytes};
  Pipeline<VTile> v{k.tiles + k.kBytes, k.barriers + k.kBarrierBytes};

  DEVICE KvPipelines() {
    if (threadIdx.x == 0) k.initialise(), v.initialise();
    __syncthreads();
  }
};
