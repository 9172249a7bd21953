// Element types and their conversions. They are written in PTX, so compiling needs no CUDA headers.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using s8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct fp16 { u16 bits; };
struct e4m3 { u8 bits; };
using fp32 = float;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

DEVICE float to_float(fp32 x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two 16-bit numbers in a word, the first in the low half. Rounds to nearest even.
template <class T>
DEVICE u32 pack(float first, float second) {
  u32 word;
  if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

template <class T>
DEVICE float2 unpack(u32 word) {
  if constexpr (kSame<T, bf16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  else return {to_float(T{u16(word)}), to_float(T{u16(word >> 16)})};
}

// Four e4m3 numbers in a word, the first in the low byte.
DEVICE u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

// Adding this to a float below 2^22 rounds it to an integer, which then lies in the sum's low bits.
constexpr float kIntegerBias = 0x1.8p23f;

// Four numbers from -127 to 127 in a word, the first in the low byte. Rounds to nearest even.
DEVICE u32 pack_s8(float first, float second, float third, float fourth) {
  const auto bits = [](float x) { return __float_as_uint(__fadd_rn(x, kIntegerBias)); };
  return __byte_perm(__byte_perm(bits(first), bits(second), 0x40), __byte_perm(bits(third), bits(fourth), 0x40), 0x5410);
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Arithmetic on two floats, which is one instruction on sm_100.
#if __CUDA_ARCH__ / 100 == 10
DEVICE u64 joined(float2 x) {
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "f"(x.x), "f"(x.y));
  return both;
}
#define ON_PAIRS(instruction, ...)                                                                              \
  float2 result;                                                                                                \
  asm("{ .reg .b64 d; " instruction "; mov.b64 {%0, %1}, d; }" : "=f"(result.x), "=f"(result.y) : __VA_ARGS__); \
  return result
DEVICE float2 add(float2 a, float2 b) { ON_PAIRS("add.rn.f32x2 d, %2, %3", "l"(joined(a)), "l"(joined(b))); }
DEVICE float2 multiply_add(float2 a, float b, float c) {
  ON_PAIRS("fma.rn.f32x2 d, %2, %3, %4", "l"(joined(a)), "l"(joined({b, b})), "l"(joined({c, c})));
}
DEVICE float2 times(float2 a, float b) { ON_PAIRS("mul.rn.f32x2 d, %2, %3", "l"(joined(a)), "l"(joined({b, b}))); }
#else
DEVICE float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float2 multiply_add(float2 a, float b, float c) { return {fmaf(a.x, b, c), fmaf(a.y, b, c)}; }
DEVICE float2 times(float2 a, float b) { return {a.x * b, a.y * b}; }
#endif

// Combine over each aligned group of kLanes lanes. Every lane of a group gets the same bits.
template <int kLanes>
DEVICE float warp_reduce_sum(float x) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

template <int kLanes>
DEVICE float warp_reduce_max(float x) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// Combines a value over a block of kThreads, through 4 bytes of shared memory for each warp.
template <int kThreads, class Combine>
DEVICE float block_reduce(float x, Combine combine) {
  extern __shared__ float of_warps[];
  UNROLL for (int step = 1; step < 32; step *= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
  __syncthreads();  // the previous result has been read
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[0];
  UNROLL for (int warp = 1; warp < kThreads / 32; ++warp) x = combine(x, of_warps[warp]);
  return x;
}

// kCount elements in registers, moved to and from global memory in the widest pieces that alignment allows.
template <class T, int kCount>
struct Elements {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  u32 words[kWords];

  template <int kAlignment = 16>
  DEVICE void load(const T* from) {
    constexpr int kPiece = kAlignment < 4 * kWords ? kAlignment : 4 * kWords;
    UNROLL for (int i = 0; i < kWords; i += ceil_div(kPiece, 4)) {
      const u32* source = reinterpret_cast<const u32*>(from) + i;
      if constexpr (kPiece == 16) {
        const uint4 x = *reinterpret_cast<const uint4*>(source);
        words[i] = x.x, words[i + 1] = x.y, words[i + 2] = x.z, words[i + 3] = x.w;
      } else if constexpr (kPiece == 8) {
        const uint2 x = *reinterpret_cast<const uint2*>(source);
        words[i] = x.x, words[i + 1] = x.y;
      } else if constexpr (kPiece == 4) {
        words[i] = *source;
      } else {
        words[i] = from[2 * i].bits | u32(from[2 * i + 1].bits) << 16;
      }
    }
  }

  DEVICE void store(T* to) const {
    if constexpr (kWords == 2) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
    } else {
      UNROLL for (int i = 0; i < kWords; i += 4)
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<u32*>(to) + i), "r"(words[i]),
                     "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]));
    }
  }

  DEVICE float get(int i) const {
    if constexpr (kSame<T, fp32>) return __uint_as_float(words[i]);
    else return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
  }

  DEVICE void set(const float* values) {
    UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kSame<T, fp32>) words[i] = __float_as_uint(values[i]);
      else words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    }
  }
};
