// Rounds fp32 numbers to 8 bits, as trt_attn/ops/eight_bit.py does. The results stay in fp32.
#pragma once

#include "cpu/vector.h"

namespace trt_attn {
namespace {

struct Format {
  float largest;
  float least_power;  // Below this power of two, the spacing of the numbers stays the same.
  float spacing;      // over the power of two
};
constexpr Format kE4m3{448, 0x1p-6f, 0x1p-3f}, kInt8{127, 0x1p6f, 0x1p-6f};

// To the nearest, with ties to even. Adding a number whose last bit is worth the spacing does the rounding.
inline Vec RoundTo(Format format, Vec x) {
  const Vec power = Max((Vec)((Bits)x & 0x7f800000u), Splat(format.least_power));
  const Vec large = power * (format.spacing * 0x1.8p23f);
  return x + large - large;
}

// Calls `visit` with each vector of the floats, and stores what it leaves there. The last is padded with zeros.
template <class Visit>
inline void EachVector(float* values, int64_t count, Visit visit) {
  for (; count >= kLanes; count -= kLanes, values += kLanes) {
    Vec x = Load(values);
    visit(x);
    Store(values, x);
  }
  if (count == 0) return;
  Vec last{};
  std::memcpy(&last, values, count * sizeof(float));
  visit(last);
  std::memcpy(values, &last, count * sizeof(float));
}

// Rounds `runs` runs of `count` floats, which start `step` apart, with one scale for all.
inline void RoundScaled(Format format, float* values, int64_t count, int64_t runs = 1, int64_t step = 0) {
  Vec largest{};
  for (int64_t run = 0; run < runs; ++run)
    EachVector(values + run * step, count, [&](Vec& x) { largest = Max((Vec)((Bits)x & 0x7fffffffu), largest); });
  float amax = 0x1p-42f;
  for (int lane = 0; lane < kLanes; ++lane) amax = largest[lane] > amax ? largest[lane] : amax;
  const float factor = format.largest / amax, scale = amax / format.largest;
  for (int64_t run = 0; run < runs; ++run)
    EachVector(values + run * step, count, [&](Vec& x) { x = RoundTo(format, x * factor) * scale; });
}

}  // namespace
}  // namespace trt_attn
