// Tile primitives: swizzled shared tiles, asynchronous copies, and the fragments that tensor cores multiply.
//
// Columns are counted in chunks of 16 bytes, so the same code moves 16-bit and fp32 tiles.
#pragma once

#include "numbers.cuh"

DEVICE u32 lane_index() { return threadIdx.x % 32; }

// The same as threadIdx.x and blockIdx.x, but what follows from them is worked out here, not kept from earlier.
DEVICE u32 read_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
DEVICE u32 read_block_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// Likewise for a parameter. ptxas cannot see through the shuffle.
DEVICE int read_again(int value) { return __shfl_sync(~0u, value, read_thread_index()); }

DEVICE u32 shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kLater>
DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory"); }
DEVICE void cp_async_wait_all() { cp_async_wait<0>(); }

// kRows rows of kChunks chunks, stored as panels 8 chunks wide. Within a panel, chunk c of row r sits at position
// c ^ (r % 8), so 8 rows of one chunk cover all 32 banks. This is also the 128-byte swizzle that wgmma reads.
template <int kRows, int kChunks>
struct SharedTile {
  static constexpr int kPanelBytes = kRows * 128, kBytes = ceil_div(kChunks, 8) * kPanelBytes;
  u32 base;

  // The address of (row + more_rows, chunk ^ more_chunks). With the per-lane part apart from the constant part, an
  // unrolled loop needs four address registers. more_rows is a multiple of 8, and chunk is below 8.
  DEVICE u32 at(u32 row, u32 chunk, u32 more_rows = 0, u32 more_chunks = 0) const {
    const u32 lane_part = row * 128 + (chunk ^ row % 8) * 16;
    return base + (lane_part ^ more_chunks % 8 * 16) + more_rows * 128 + more_chunks / 8 * kPanelBytes;
  }

  // Starts copying from rows kPitch bytes apart. What lies past `rows` or `chunks` becomes zero, and is not read.
  // With kAfresh, the thread's offsets hold no registers between copies.
  template <int kThreads, int kPitch, bool kAfresh = false>
  DEVICE void copy_async(const void* source, int rows = kRows, int chunks = kChunks) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    static_assert(kRowsAtOnce % 8 == 0 && kRows % kRowsAtOnce == 0);
    const u32 thread = kAfresh ? read_thread_index() : threadIdx.x;
    const int row = thread % kThreads / 8, chunk = thread % 8;
    const u8* first = static_cast<const u8*>(source) + row * i64(kPitch) + chunk * 16;
    UNROLL for (int r = 0; r < kRows; r += kRowsAtOnce) {
      UNROLL for (int c = 0; c < kChunks; c += 8) {
        const u32 bytes = row + r < rows && chunk + c < chunks ? 16 : 0;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(at(row, chunk, r, c)),
                     "l"(first + r * i64(kPitch) + c * 16), "r"(bytes)
                     : "memory");
      }
    }
  }
};

// One lane's share of four 8-row by 1-chunk matrices: one A operand of mma, or two B operands.
struct Fragment {
  u32 r[4];
};

template <bool kTransposed = false>
DEVICE Fragment ldmatrix(u32 address) {
  Fragment f;
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3]) : "r"(address) : "memory");
  return f;
}

// Rows [first_row + row, +16) and chunks [chunk, +2) as an A operand. Only first_row varies at run time.
template <class Tile>
DEVICE Fragment load_a(const Tile& tile, int first_row, int row, int chunk) {
  return ldmatrix(tile.at(lane_index() % 16, lane_index() / 16, row, chunk) + first_row * 128);
}

// The reverse of load_a.
template <class Tile>
DEVICE void store_a(const Tile& tile, int first_row, int chunk, const Fragment& f) {
#if __CUDA_ARCH__ >= 900
  const u32 address = tile.at(lane_index() % 16, lane_index() / 16, 0, chunk) + first_row * 128;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(f.r[0]),
               "r"(f.r[1]), "r"(f.r[2]), "r"(f.r[3]) : "memory");
#else
  const u32 lane = read_thread_index() % 32;
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 address = tile.at(lane / 4, 0, i % 2 * 8, chunk + i / 2) + first_row * 128 + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(f.r[i]) : "memory");
  }
#endif
}

// Rows [row, +16) and chunks [chunk, +2) as two B operands of 8 rows each, for a product with the transpose.
template <class Tile>
DEVICE Fragment load_b(const Tile& tile, int row, int chunk) {
  return ldmatrix(tile.at(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2, row, chunk));
}

// One product's depth of rows from `row` (16, or 8 in fp32), and columns [column, +16) as two B operands.
// In fp32 the rows come in the order 0 2 4 6 1 3 5 7, which is how a lane holds the columns of an accumulator.
template <class T, class Tile>
DEVICE Fragment load_b_trans(const Tile& tile, int row, int column) {
  const u32 lane = lane_index();
  if constexpr (sizeof(T) == 2) {
    return ldmatrix<true>(tile.at(lane % 16, lane / 16, row, column / 8));
  } else {
    Fragment f;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 address = tile.at(lane % 4 * 2 + i % 2, lane / 16, row, column / 4 + i / 2 * 2) + lane / 4 % 4 * 4;
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(f.r[i]) : "r"(address) : "memory");
    }
    return f;
  }
}

// 16 rows by kN sums. In each group of 8 columns, lane l holds columns 2 (l % 4) and the next, of row l / 4
// in x[0..1] and of row l / 4 + 8 in x[2..3]. mma and wgmma agree on this.
template <int kN, class Sum = float>
struct Accumulator {
  static constexpr int kGroups = kN / 8;
  Sum x[kGroups][4];

  // Calls f(value, row_half, column), where the column leaves out the lane's own 2 (l % 4), in groups [first, end).
  template <class F>
  DEVICE void each(F f, int first = 0, int end = kGroups) {
    UNROLL for (int g = first; g < end; ++g) {
      UNROLL for (int i = 0; i < 4; ++i) f(x[g][i], i / 2, g * 8 + i % 2);
    }
  }

  // Replaces each pair of neighbouring columns with f(pair, row_half, group), in groups [first, end).
  template <class F>
  DEVICE void map_pairs(F f, int first = 0, int end = kGroups) {
    UNROLL for (int i = 2 * first; i < 2 * end; ++i) {
      float* pair = x[i / 2] + i % 2 * 2;
      const float2 result = f(float2{pair[0], pair[1]}, i % 2, i / 2);
      pair[0] = result.x, pair[1] = result.y;
    }
  }

  // Scales each row half by `correction`, and adds `other` times `weight`.
  DEVICE void scale_and_add(const float (&correction)[2], const Accumulator& other, const float (&weight)[2]) {
    each([&](float& value, int half, int column) {
      value = fmaf(value, correction[half], other.x[column / 8][2 * half + column % 2] * weight[half]);
    });
  }
};

#define TRT_ATTN_MMA(shape_and_types)                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b.r[2 * half]), "r"(b.r[2 * half + 1]))

// With fp32 sums, sm_120's plain e4m3 instruction has half the rate of its block-scaled one. A scale of 0x7f is 1.
DEVICE void mma_with_unit_scales(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
  asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3.f32.ue8m0"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %10, {0, 0};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b.r[2 * half]), "r"(b.r[2 * half + 1]), "r"(0x7f7f7f7f));
}

// Adds integers to the bits of floats; see begin_sums.
DEVICE void mma_into_bits(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
  u32 bits[4];
  UNROLL for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(sum[i]);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b.r[2 * half]), "r"(b.r[2 * half + 1]));
  UNROLL for (int i = 0; i < 4; ++i) sum[i] = __uint_as_float(bits[i]);
}

// Integer sums are added to the bits of kIntegerBias, so that end_sums needs no conversion, which on Ampere is as slow as
// an exponential. They stay below 2^22 up to a depth of 256.
template <class T, int kN>
DEVICE void begin_sums(Accumulator<kN>& acc) {
  acc.each([](float& sum, int, int) { sum = kSame<T, s8> ? kIntegerBias : 0; });
}

// Turns integer sums into floats, times a factor for each of the lane's two rows.
template <int kN>
DEVICE void end_sums(Accumulator<kN>& acc, float2 factors) {
  acc.each([&](float& sum, int half, int) {
    // With 22 significant bits, the factor's product with the bias is exact.
    const float factor = __uint_as_float(__float_as_uint(half ? factors.y : factors.x) & ~3);
    sum = fmaf(sum, factor, -kIntegerBias * factor);
  });
}

// sum += a times one half of b. With T = fp32 the operands are TF32.
template <class T>
DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
  if constexpr (kSame<T, bf16>) TRT_ATTN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else if constexpr (kSame<T, fp16>) TRT_ATTN_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else if constexpr (kSame<T, s8>) mma_into_bits(sum, a, b, half);
  else if constexpr (kSame<T, e4m3> && __CUDA_ARCH__ / 100 == 12) mma_with_unit_scales(sum, a, b, half);
  else if constexpr (kSame<T, e4m3>) TRT_ATTN_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
  else TRT_ATTN_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// An fp32 fragment as the sum of two TF32 ones.
DEVICE void split_tf32(const Fragment& whole, Fragment& high, Fragment& low) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float x = __uint_as_float(whole.r[i]);
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high.r[i]) : "f"(x));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(low.r[i]) : "f"(x - __uint_as_float(high.r[i])));
  }
}

// Columns [column, +16) of `acc` += a b, with no operand rounded.
template <class T, int kN>
DEVICE void mma_n16(Accumulator<kN>& acc, int column, const Fragment& a, const Fragment& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float (&sum)[4] = acc.x[column / 8 + half];
    if constexpr (sizeof(T) < 4) {
      mma<T>(sum, a, b, half);
    } else {
      // Tensor cores truncate their sums, which biases a long chain. So each step starts from zero, small terms first.
      Fragment a_high, a_low, b_high, b_low;
      split_tf32(a, a_high, a_low), split_tf32(b, b_high, b_low);
      float step[4] = {};
      mma<T>(step, a_low, b_high, half), mma<T>(step, a_high, b_low, half), mma<T>(step, a_high, b_high, half);
      UNROLL for (int i = 0; i < 4; ++i) sum[i] += step[i];
    }
  }
}

// One product's depth of columns from `column`, rounded to T, as an A operand. With kKeepRest, what rounding
// dropped stays behind in `source`, so that the next call gives the next term of an exact split.
template <class T, bool kKeepRest = false, int kN>
DEVICE Fragment accumulator_to_a(Accumulator<kN>& source, int column) {
  Fragment f;
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      f.r[i] = __float_as_uint(source.x[column / 8][i % 2 * 2 + i / 2]);
    } else if constexpr (sizeof(T) == 1) {  // each 16 columns come in the order 0 1 8 9 2 3 10 11 ...
      const int group = column / 8 + i / 2 * 2;
      const float *left = source.x[group] + i % 2 * 2, *right = source.x[group + 1] + i % 2 * 2;
      f.r[i] = pack_e4m3(left[0], left[1], right[0], right[1]);
    } else {
      float* pair = source.x[column / 8 + i / 2] + i % 2 * 2;
      f.r[i] = pack<T>(pair[0], pair[1]);
      if constexpr (kKeepRest) pair[0] -= unpack<T>(f.r[i]).x, pair[1] -= unpack<T>(f.r[i]).y;
    }
  }
  return f;
}
