// Hopper primitives: wgmma, a pipeline of shared tiles guarded by mbarriers, and the roles of a block's warpgroups.
//
// A block has one producer warpgroup, which copies with cp.async and so needs no tensor map, and two consumers of
// 64 query rows each.
#pragma once

#include "tiles.cuh"

constexpr int kWarpgroupThreads = 128, kConsumers = 2, kThreads = kWarpgroupThreads * (1 + kConsumers);

// The shuffle tells the compiler that a warp agrees on it.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0); }
DEVICE int consumer_row() { return (read_thread_index() - kWarpgroupThreads) / 32 * 16; }

// Each thread starts with 168 registers, and 40 + 2 * 232 = 3 * 168.
DEVICE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// Ping-pong scheduling: the consumers alternate in one phase of their loop, so that one's softmax runs under the
// other's products.
struct PingPongBarrier {
  int id;  // the named barrier: 1 or 2

  DEVICE explicit PingPongBarrier(int warpgroup) : id(warpgroup) {
    if (id == 2) arrive();
  }
  DEVICE ~PingPongBarrier() {
    if (id == 1) sync();  // the last arrival
  }
  DEVICE void sync() const { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
  // ptxas moves arithmetic across a barrier freely. Depending on `after`, never negative, keeps the arrival behind it.
  DEVICE void arrive(float after = 0) const {
    asm volatile("bar.arrive %0, 256;" ::"r"(after < 0 ? 0 : 3 - id) : "memory");
  }
};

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
    UNROLL for (int n = 0; n < kStages; ++n) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(full(n)), "n"(kWarpgroupThreads) : "memory");
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty(n)), "n"(4 * kConsumers) : "memory");
    }
  }

  // `copy(tile)` starts the copies. Each thread's arrival follows when its own have landed.
  template <class Copy>
  DEVICE void produce(u32 n, Copy copy) const {
    wait(empty(n), n / kStages % 2 ^ 1);  // passes at once in the first round
    copy(tile(n));
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(n)) : "memory");
  }

  DEVICE Tile consumer_wait(u32 n) const {
    wait(full(n), n / kStages % 2);
    return tile(n);
  }

  // Once the warp has waited for its products of that tile.
  DEVICE void consumer_release(u32 n) const {
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0; @first mbarrier.arrive.shared.b64 _, [%0]; }"
                 ::"r"(empty(n)), "r"(lane_index()) : "memory");
  }

  DEVICE static void wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred over; RETRY: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra RETRY; }"
                 ::"r"(barrier), "r"(parity) : "memory");
  }
};

// Between waiting for tiles and multiplying them: wgmma reads through another proxy than cp.async writes.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

// Stops the compiler from moving a register's reads and writes across the neighbouring wgmma fence or wait.
template <int kN>
DEVICE void fence_operand(Accumulator<kN>& acc) {
  acc.each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}
template <int kSteps>
DEVICE void fence_operand(Fragment (&a_fragments)[kSteps]) {
  UNROLL for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a_fragments[i / 4].r[i % 4])::"memory");
}

#define ACC_4(g) "+f"(acc.x[g][0]), "+f"(acc.x[g][1]), "+f"(acc.x[g][2]), "+f"(acc.x[g][3])
#define ACC_16(g) ACC_4(g), ACC_4(g + 1), ACC_4(g + 2), ACC_4(g + 3)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                              \
  NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_AT(width, types, names, operands, add_name, modes, ...)                                              \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, " add_name ", 0; wgmma.mma_async.sync.aligned.m64n" width types \
               " {" names "}, " operands ", add, 1, 1" modes "; }"                                                 \
               : __VA_ARGS__                                                                                       \
               : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b), "r"(u32(add)))
#define WGMMA(types, modes)                                                                             \
  do {                                                                                                  \
    if constexpr (kN == 32)                                                                             \
      WGMMA_AT("32", types, NAMES_16, "{%16, %17, %18, %19}, %20", "%21", modes, ACC_16(0));            \
    else if constexpr (kN == 64)                                                                        \
      WGMMA_AT("64", types, NAMES_32, "{%32, %33, %34, %35}, %36", "%37", modes, ACC_16(0), ACC_16(4)); \
    else                                                                                                \
      WGMMA_AT("128", types, NAMES_64, "{%64, %65, %66, %67}, %68", "%69", modes, ACC_16(0), ACC_16(4), \
               ACC_16(8), ACC_16(12));                                                                  \
  } while (false)

// Starts acc = (kAccumulate ? acc : 0) + A times the tile (kTransposeB) or times its transpose, as one group.
template <class E, bool kTransposeB, bool kAccumulate, int kN, int kSteps, class Tile>
DEVICE void wgmma_async(Accumulator<kN>& acc, Fragment (&a_fragments)[kSteps], const Tile& tile) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  // From the top: the 128-byte swizzle, the step between groups of 8 rows, and the step between panels.
  constexpr u64 kLayout = u64(1) << 62 | u64(1024 / 16) << 32 | Tile::kPanelBytes / 16 << 16;
  const u64 first = kLayout | tile.base / 16 % (1 << 14);
  fence_operand(acc), fence_operand(a_fragments);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const u32 offset = kTransposeB ? step * 16 * 128 : step / 4 * Tile::kPanelBytes + step % 4 * 32;
    const u64 b = first + offset / 16;
    const Fragment& a = a_fragments[step];
    const bool add = kAccumulate || step > 0;
    if constexpr (kSame<E, e4m3>) WGMMA("k32.f32.e4m3.e4m3", "");
    else if constexpr (kSame<E, bf16> && kTransposeB) WGMMA("k16.f32.bf16.bf16", ", 1");
    else if constexpr (kSame<E, bf16>) WGMMA("k16.f32.bf16.bf16", ", 0");
    else if constexpr (kTransposeB) WGMMA("k16.f32.f16.f16", ", 1");
    else WGMMA("k16.f32.f16.f16", ", 0");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all products but the newest kLater; `acc` is the last one that this covers.
template <int kLater, int kN>
DEVICE void wgmma_wait(Accumulator<kN>& acc) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  fence_operand(acc);
}
