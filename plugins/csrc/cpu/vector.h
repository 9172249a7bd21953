// Vectors of TRT_ATTN_LANES floats, and conversion of rows to and from the 16-bit types.
// Included once for each instruction set, after cpu.h and the standard headers, so everything here is file-local.
#pragma once

namespace trt_attn {
namespace {

constexpr int kLanes = TRT_ATTN_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class V = Vec>
inline V Load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void Store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

inline Vec Splat(float x) { return x - Vec{}; }
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }
inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

inline float Sum(Vec x) {
  float even = 0, odd = 0;
  for (int lane = 0; lane < kLanes; lane += 2) even += x[lane], odd += x[lane + 1];
  return even + odd;
}

inline float Dot(const float* a, const float* b, int64_t size) {
  Vec sums{};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += Load(a + i) * Load(b + i);
  float sum = Sum(sums);
  for (; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

// e^x for x <= 0, within 2e-7. NaN stays NaN. Below e^-80 it gives 0, which keeps slow subnormals out of the sums.
inline Vec Exp(Vec x) {
  constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  const Vec r = x - n * 0.693145751953125f - n * 1.42860682e-6f;  // ln 2, in an exact part and the rest
  Vec series = r * 1.38637915e-3f + 8.36747628e-3f;  // a minimax fit of e^r on |r| <= ln 2 / 2
  series = (series * r + 4.16672375e-2f) * r + 1.66665341e-1f;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  const Vec power = (Vec)(((Bits)rounded << 23) + 0x3f800000u);
  return x < -80.f ? Vec{} : series * power;
}

#if TRT_ATTN_LANES == 8

inline Bits Extend(Halves x) { return (Bits)_mm256_cvtepu16_epi32((__m128i)x); }
inline Halves Truncate(Bits x) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
inline Vec FromFp16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
inline Halves ToFp16(Vec x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
inline Vec SwapPairs(Vec x) { return _mm256_permute_ps(x, 0xb1); }

// Stores past the caches, to an aligned address, which saves reading the old content first.
inline void Stream(void* to, Vec x) { _mm256_stream_ps(static_cast<float*>(to), x); }
inline void Stream(void* to, Halves x) { _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)x); }
inline void FinishStreams() { _mm_sfence(); }

#else

inline Bits Extend(Halves x) { return __builtin_convertvector(x, Bits); }
inline Halves Truncate(Bits x) { return __builtin_convertvector(x, Halves); }
#if TRT_ATTN_LANES == 4
inline Vec SwapPairs(Vec x) { return Vec{x[1], x[0], x[3], x[2]}; }
#endif

template <class V>
inline void Stream(void* to, V x) { Store(to, x); }
inline void FinishStreams() {}

inline Vec FromFp16(Halves x) {
  const Bits bits = Extend(x), size = bits & 0x7fffu;
  const Bits normal = (size << 13) + (112u << 23);  // 112 is the difference of the exponent biases
  const Bits subnormal = (Bits)((Vec)(size + 0x3f000000u) - 0.5f);  // the last bit of 0.5f is worth 2^-24
  const Bits wide = size >= 0x7c00u ? normal | 0x7f800000u : size >= 0x0400u ? normal : subnormal;
  return (Vec)(wide | (bits & 0x8000u) << 16);
}

inline Halves ToFp16(Vec x) {
  const Bits size = (Bits)x & 0x7fffffffu;
  const Bits normal = (size - (112u << 23) + 0x0fffu + (size >> 13 & 1u)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - 0x3f000000u;
  const Bits beyond = size > 0x7f800000u ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
  const Bits narrow = size >= 0x47800000u ? beyond : size >= 0x38800000u ? normal : subnormal;
  return Truncate(narrow | ((Bits)x >> 16 & 0x8000u));
}

#endif

inline Vec FromBf16(Halves x) { return (Vec)(Extend(x) << 16); }

inline Halves ToBf16(Vec x) {
  const Bits bits = (Bits)x, nearest_even = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return Truncate(x == x ? nearest_even : Bits{} + 0x7fc0u);
}

inline int64_t SizeOf(DType dtype) { return dtype == DType::kFp32 ? 4 : dtype == DType::kBool ? 1 : 2; }
inline char* At(const Tensor& tensor, int64_t index) {
  return static_cast<char*>(tensor.data) + index * SizeOf(tensor.dtype);
}

// A head's rows lie pages apart, where the hardware does not prefetch.
inline void PrefetchRow(const Tensor& tensor, int64_t first, int64_t count) {
  const char *row = At(tensor, first), *end = At(tensor, first + count);
  for (; row < end; row += 64) __builtin_prefetch(row, 0, 2);
}

// Applies `Convert` to `count` elements, a vector at a time.
template <class From, class To, To Convert(From)>
inline void ConvertRow(const void* from, void* to, int64_t count) {
  const char* source = static_cast<const char*>(from);
  char* target = static_cast<char*>(to);
  for (; count >= kLanes; count -= kLanes, source += sizeof(From), target += sizeof(To))
    Store(target, Convert(Load<From>(source)));
  if (count == 0) return;
  From last{};
  std::memcpy(&last, source, count * sizeof(From) / kLanes);
  const To converted = Convert(last);
  std::memcpy(target, &converted, count * sizeof(To) / kLanes);
}

inline void ReadRow(const Tensor& tensor, int64_t first, int64_t count, float* row) {
  if (tensor.dtype == DType::kBf16) ConvertRow<Halves, Vec, FromBf16>(At(tensor, first), row, count);
  else if (tensor.dtype == DType::kFp16) ConvertRow<Halves, Vec, FromFp16>(At(tensor, first), row, count);
  else std::memcpy(row, At(tensor, first), count * sizeof(float));
}

inline void WriteRow(const Tensor& tensor, int64_t first, int64_t count, const float* row) {
  if (tensor.dtype == DType::kBf16) ConvertRow<Vec, Halves, ToBf16>(row, At(tensor, first), count);
  else if (tensor.dtype == DType::kFp16) ConvertRow<Vec, Halves, ToFp16>(row, At(tensor, first), count);
  else std::memcpy(At(tensor, first), row, count * sizeof(float));
}

}  // namespace
}  // namespace trt_attn
