// Hopper's asynchronous matrix products, with B in a shared tile.
#pragma once

#include "tiles.cuh"

// Between an ordinary access to shared memory, cp.async's too, and one by wgmma or TMA, which use another proxy.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stops the compiler from moving a register's reads and writes across the neighbouring wgmma fence or wait.
template <int kN>
DEVICE void fence_operand(Accumulator<kN>& acc) {
  acc.each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}
template <int kN>
DEVICE void fence_operand(Accumulator<kN, int>& acc) {
  acc.each([](int& value, int, int) { asm volatile("" : "+r"(value)::"memory"); });
}
template <int kSteps>
DEVICE void fence_operand(Fragment (&a_fragments)[kSteps]) {
  UNROLL for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a_fragments[i / 4].r[i % 4])::"memory");
}

// After a loop whose products read the same A operand in every round. Unless that has a later use, ptxas 13.0 may give
// its registers away after the first round, with no warning. `count` is never negative, so nothing is stored.
template <int kSteps>
DEVICE void keep_through_loop(const Fragment (&a_fragments)[kSteps], int count) {
  UNROLL for (const Fragment& a : a_fragments)
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, 0; @p st.shared.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"r"(count),
                 "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]));
}

#define ACC_4(g) "+f"(acc.x[g][0]), "+f"(acc.x[g][1]), "+f"(acc.x[g][2]), "+f"(acc.x[g][3])
#define ACC_16(g) ACC_4(g), ACC_4(g + 1), ACC_4(g + 2), ACC_4(g + 3)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define ACC_32 ACC_16(0), ACC_16(4)
#define ACC_64 ACC_32, ACC_16(8), ACC_16(12)
#define WGMMA_AT(width, types, names, operands, add_name, modes, ...)                                              \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, " add_name ", 0; wgmma.mma_async.sync.aligned.m64n" width types \
               " {" names "}, " operands ", add, 1, 1" modes "; }"                                                 \
               : __VA_ARGS__                                                                                       \
               : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b), "r"(u32(add)))
#define WGMMA(types, modes)                                                                          \
  do {                                                                                               \
    if constexpr (kN == 32)                                                                          \
      WGMMA_AT("32", types, NAMES_16, "{%16, %17, %18, %19}, %20", "%21", modes, ACC_16(0));         \
    else if constexpr (kN == 64)                                                                     \
      WGMMA_AT("64", types, NAMES_32, "{%32, %33, %34, %35}, %36", "%37", modes, ACC_32);            \
    else if constexpr (kN == 96)                                                                     \
      WGMMA_AT("96", types, NAMES_48, "{%48, %49, %50, %51}, %52", "%53", modes, ACC_32, ACC_16(8)); \
    else if constexpr (kN == 128)                                                                    \
      WGMMA_AT("128", types, NAMES_64, "{%64, %65, %66, %67}, %68", "%69", modes, ACC_64);           \
    else                                                                                             \
      WGMMA_AT("160", types, NAMES_80, "{%80, %81, %82, %83}, %84", "%85", modes, ACC_64, ACC_16(16)); \
  } while (false)

#define INTS_4(g) "+r"(acc.x[g][0]), "+r"(acc.x[g][1]), "+r"(acc.x[g][2]), "+r"(acc.x[g][3])
#define INTS_16(g) INTS_4(g), INTS_4(g + 1), INTS_4(g + 2), INTS_4(g + 3)
DEVICE void wgmma_s8(Accumulator<128, int>& acc, const Fragment& a, u64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" NAMES_64
               "}, {%64, %65, %66, %67}, %68, add; }"
               : INTS_16(0), INTS_16(4), INTS_16(8), INTS_16(12)
               : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b), "r"(u32(add)));
}

template <class Tile>
DEVICE u64 matrix_descriptor(const Tile& tile) {
  // From the top: the 128-byte swizzle, the step between groups of 8 rows, and the step between panels.
  constexpr u64 kLayout = u64(1) << 62 | u64(1024 / 16) << 32 | Tile::kPanelBytes / 16 << 16;
  return kLayout | tile.base / 16 % (1 << 14);
}

// Starts acc = (kAccumulate ? acc : 0) + A times the tile (kTransposeB) or times its transpose, as one group.
template <class E, bool kTransposeB, bool kAccumulate, int kN, class Sum, int kSteps, class Tile>
DEVICE void wgmma_async(Accumulator<kN, Sum>& acc, Fragment (&a_fragments)[kSteps], const Tile& tile) {
  static_assert(kN % 32 == 0 && kN <= 160);
  const u64 first = matrix_descriptor(tile);
  fence_operand(acc), fence_operand(a_fragments);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const u32 offset = kTransposeB ? step * 16 * 128 : step / 4 * Tile::kPanelBytes + step % 4 * 32;
    const u64 b = first + offset / 16;
    const Fragment& a = a_fragments[step];
    const bool add = kAccumulate || step > 0;
    if constexpr (kSame<E, s8>) wgmma_s8(acc, a, b, add);
    else if constexpr (kSame<E, e4m3>) WGMMA("k32.f32.e4m3.e4m3", "");
    else if constexpr (kSame<E, bf16> && kTransposeB) WGMMA("k16.f32.bf16.bf16", ", 1");
    else if constexpr (kSame<E, bf16>) WGMMA("k16.f32.bf16.bf16", ", 0");
    else if constexpr (kTransposeB) WGMMA("k16.f32.f16.f16", ", 1");
    else WGMMA("k16.f32.f16.f16", ", 0");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#define WGMMA_FROM_SHARED(types)                                                                                 \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" \
               NAMES_32 "}, %32, %33, add, 1, 1, 0, 0; }"                                                        \
               : ACC_32                                                                                          \
               : "l"(a), "l"(b), "r"(u32(step > 0)))

// Starts acc = rows [first_row, +64) of one 16-bit tile times the transpose of another, as one group.
template <class E, int kSteps, class ATile, class BTile>
DEVICE void wgmma_async_from_shared(Accumulator<64>& acc, const ATile& a_tile, int first_row, const BTile& b_tile) {
  const u64 first_a = matrix_descriptor(ATile{a_tile.base + first_row * 128}), first_b = matrix_descriptor(b_tile);
  fence_operand(acc);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const u64 a = first_a + (step / 4 * ATile::kPanelBytes + step % 4 * 32) / 16;
    const u64 b = first_b + (step / 4 * BTile::kPanelBytes + step % 4 * 32) / 16;
    if constexpr (kSame<E, bf16>) WGMMA_FROM_SHARED("bf16.bf16");
    else WGMMA_FROM_SHARED("f16.f16");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all products but the newest kLater; `acc` is the last one that this covers.
template <int kLater, int kN, class Sum>
DEVICE void wgmma_wait(Accumulator<kN, Sum>& acc) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  fence_operand(acc);
}

// 8-bit A times the transpose of the tile, waited for. Calls `release` as soon as the tile has been read.
template <class E, int kN, int kSteps, class Tile, class Release>
DEVICE void wgmma_8bit(Accumulator<kN>& acc, Fragment (&a_fragments)[kSteps], const Tile& tile, Release release) {
  const auto multiply = [&](auto& sums) {
    wgmma_async<E, false, false>(sums, a_fragments, tile);
    wgmma_wait<0>(sums);
    release();
  };
  if constexpr (kSame<E, s8>) {
    Accumulator<kN, int> sums;
    multiply(sums);
    acc.each([&](float& value, int half, int column) { value = sums.x[column / 8][2 * half + column % 2]; });
  } else {
    multiply(acc);
  }
}
