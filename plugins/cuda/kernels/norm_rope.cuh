// The arithmetic of FusedQKNormRope, for its own kernel and for those that do it on the way to attention.
//
// kLanes neighbouring lanes share a head, and each holds four of its rotation pairs: 8 consecutive channels (one 16-byte
// access in 16 bits), or with kHalf four channels from each half. Only a head's first kPairs pairs rotate, and each lane
// past those holds 8 consecutive channels.
//
// The variant defines T, the four weight types, kHeads, kKvHeads, kHeadDim, kWidth, kTextWidth, kEps, kHalf, kPairs,
// kTableHeads, and kAlignment (the bytes to which every packed row is aligned). The tables are [tokens, kPairs], or with
// BATCHED_TABLES [samples or 1, tokens, kTableHeads, kPairs].
#pragma once

#include "numbers.cuh"

constexpr int kUsedLanes = kHeadDim / 8;
constexpr int kLanes = kUsedLanes > 16 ? 32 : kUsedLanes > 8 ? 16 : kUsedLanes > 4 ? 8 : 4;
constexpr int kQSize = kHeads * kHeadDim, kKvSize = kKvHeads * kHeadDim;

DEVICE int lane_in_head() { return threadIdx.x % kLanes; }
// A lane past kUsedLanes stores nothing, so either answer suits it.
DEVICE bool lane_rotates() { return kPairs == kHeadDim / 2 || lane_in_head() < kPairs / 4; }

// A lane's 8 channels of one head.
template <class E>
struct HeadSlice {
  Elements<E, kHalf ? 4 : 8> parts[kHalf ? 2 : 1];

  DEVICE static int offset(int part) {
    return kHalf && lane_rotates() ? part * kPairs + lane_in_head() * 4 : lane_in_head() * 8 + part * 4;
  }
  template <int kAligned = 16>
  DEVICE void load(const E* head) {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].template load<kAligned>(head + offset(part));
  }
  DEVICE void store(E* head) const {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].store(head + offset(part));
  }
  DEVICE void get(float (&values)[8]) const {
    UNROLL for (int i = 0; i < 8; ++i) values[i] = kHalf ? parts[i / 4].get(i % 4) : parts[0].get(i);
  }
  DEVICE void set(const float (&values)[8]) {
    UNROLL for (int part = 0; part <= kHalf; ++part) parts[part].set(values + 4 * part);
  }
  DEVICE float sum_of_squares() const {
    float values[8], sum = 0;
    get(values);
    UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }
};

// The angles of a lane's four pairs.
struct Rotation {
  Elements<float, 4> cos, sin;

  // `mean` is that of the squares.
  DEVICE void norm_and_rotate(HeadSlice<T>& slice, float mean, const float (&weight)[8]) const {
    const float factor = rsqrtf(mean + kEps);
    float x[8];
    slice.get(x);
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int i = kHalf ? pair : 2 * pair, j = kHalf ? pair + 4 : i + 1;
      const float a = x[i] * factor * weight[i], b = x[j] * factor * weight[j];
      x[i] = lane_rotates() ? fmaf(a, cos.get(pair), -b * sin.get(pair)) : a;
      x[j] = lane_rotates() ? fmaf(a, sin.get(pair), b * cos.get(pair)) : b;
    }
    slice.set(x);
  }

  DEVICE void rotate_back(float (&x)[8]) const {
    if (!lane_rotates()) return;
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int i = kHalf ? pair : 2 * pair, j = kHalf ? pair + 4 : i + 1;
      const float a = x[i], b = x[j];
      x[i] = fmaf(a, cos.get(pair), b * sin.get(pair));
      x[j] = fmaf(b, cos.get(pair), -a * sin.get(pair));
    }
  }
};

// By all lanes of the head.
DEVICE float mean_square(const HeadSlice<T>& slice) {
  return warp_reduce_sum<kLanes>(slice.sum_of_squares()) * (1.f / kHeadDim);
}

#define IMAGE_INPUTS                                                                                     \
  const T *__restrict__ qkv, const QWeight *__restrict__ q_weight, const KWeight *__restrict__ k_weight, \
      const float *__restrict__ cos_table, const float *__restrict__ sin_table
#if HAS_TEXT
#define PROJECTION_INPUTS                                                                   \
  IMAGE_INPUTS, const T *__restrict__ txt_qkv, const TxtQWeight *__restrict__ txt_q_weight, \
      const TxtKWeight *__restrict__ txt_k_weight
#define TEXT_STREAM txt_qkv, txt_q_weight, txt_k_weight, text_tokens
#else
using TxtQWeight = QWeight;
using TxtKWeight = KWeight;
#define PROJECTION_INPUTS IMAGE_INPUTS
#define TEXT_STREAM nullptr, nullptr, nullptr, 0
#endif
#if BATCHED_TABLES
#define TABLE_SHAPE int table_samples, int table_tokens,
#define TABLE_SAMPLE_STRIDE (table_samples > 1 ? table_tokens : 0)
#else
#define TABLE_SHAPE
#define TABLE_SAMPLE_STRIDE 0
#endif
#define PROJECTIONS \
  Projections{qkv, q_weight, k_weight, image_tokens, TEXT_STREAM, cos_table, sin_table, TABLE_SAMPLE_STRIDE}

template <class QW, class KW>
struct Stream {
  const T* qkv;
  const QW* q_weight;
  const KW* k_weight;
  int tokens;

  // The lane's 8 norm weights, of the head that starts at `offset`.
  template <bool kKeys>
  DEVICE void load_weight(int offset, float (&weight)[8]) const {
    const auto load = [&](auto* head, auto slice) { slice.load(head + offset), slice.get(weight); };
    if constexpr (kKeys) load(k_weight, HeadSlice<KW>{});
    else load(q_weight, HeadSlice<QW>{});
  }
};

// The op's inputs. Tokens count through the text, and then the image.
struct Projections {
  Stream<QWeight, KWeight> image;
  Stream<TxtQWeight, TxtKWeight> text;
  const float *cos, *sin;
  int table_sample_stride;  // in tokens

  DEVICE int tokens() const { return image.tokens + text.tokens; }
  DEVICE bool is_text(int token) const { return HAS_TEXT && token < text.tokens; }

  DEVICE const T* row(i64 batch, int token) const {
    return is_text(token) ? text.qkv + (batch * text.tokens + token) * kTextWidth
                          : image.qkv + (batch * image.tokens + token - text.tokens) * kWidth;
  }

  // The tables' last head stands in for any past it.
  DEVICE Rotation rotation(i64 batch, int token, int head) const {
    i64 row = batch * table_sample_stride + token;
    if constexpr (kTableHeads > 1) row = row * kTableHeads + min(head, kTableHeads - 1);
    Rotation angles = {};
    if (lane_in_head() < kPairs / 4) {
      angles.cos.load(cos + row * kPairs + lane_in_head() * 4);
      angles.sin.load(sin + row * kPairs + lane_in_head() * 4);
    }
    return angles;
  }

  // One head of Q, or with kKeys of K, for tokens `step` apart: normed by itself and rotated. The last token stands in
  // for any past the end. All loads come first, so that they wait for memory together.
  template <bool kKeys, int kCount>
  DEVICE void load_normed(HeadSlice<T> (&slices)[kCount], int batch, int head, int first_token, int step) const {
    const auto token = [&](int i) { return min(first_token + i * step, tokens() - 1); };
    Rotation angles[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      slices[i].template load<kAlignment>(row(batch, token(i)) + kKeys * kQSize + head * kHeadDim);
      angles[i] = rotation(batch, token(i), head);
    }
    float of_image[8], of_text[8] = {}, weight[8];
    image.load_weight<kKeys>(0, of_image);
    if constexpr (HAS_TEXT) text.load_weight<kKeys>(0, of_text);
    UNROLL for (int i = 0; i < kCount; ++i) {
      UNROLL for (int c = 0; c < 8; ++c) weight[c] = is_text(token(i)) ? of_text[c] : of_image[c];
      angles[i].norm_and_rotate(slices[i], mean_square(slices[i]), weight);
    }
  }
};
