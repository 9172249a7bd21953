// FusedQKNormRope's backward pass for one stream. With n = x / rms(x), and g the incoming gradient rotated back:
//
//   d_weight += g * n    dx = (g * weight - n * mean(g * weight * n)) / rms(x)
//
// A block takes Q, K or V of the kChunkTokens tokens that share a row of d_weights. A thread takes its 8 channels of a
// head through those tokens, kBatch at a time, loads first, so their sums stay in its registers. The across-heads norm
// first works out each token's two means, a warp for each token, and reads the rows again from cache.
//
// The variant defines kAcrossHeads, kIsText, kChunkTokens, kThreads, and what norm_rope.cuh needs.
#include "norm_rope.cuh"

constexpr int kHeadsAtOnce = kThreads / kLanes, kBatch = 4, kGradientWidth = kQSize + 2 * kKvSize;

// A block's tokens. Rows count through the batch.
struct Chunk {
  i64 batch, row, joint_row;  // of the first token, whose rows are in this stream and among both
  int place, tokens;          // that token's in the tables, and how many there are

  // The last token stands in for any past the end.
  DEVICE int clamped(int token) const { return min(token, tokens - 1); }
};

// A lane's share of one head of one token.
struct Token {
  HeadSlice<T> x, dy;
  Rotation angles;

  // Gives x and g, and the lane's sums of x * x and of g * weight * x.
  DEVICE float2 get(const float (&weight)[8], float (&values)[8], float (&g)[8]) const {
    x.get(values), dy.get(g);
    angles.rotate_back(g);
    float2 sums = {};
    UNROLL for (int i = 0; i < 8; ++i)
      sums = {fmaf(values[i], values[i], sums.x), fmaf(g[i] * weight[i], values[i], sums.y)};
    return sums;
  }
};

// Q's heads, or with kKeys K's.
template <bool kKeys>
DEVICE void norm_backward(const Projections& inputs, const Chunk& chunk, const T* incoming, T* d_qkv, float* d_weights) {
  constexpr int kCount = kKeys ? kKvHeads : kHeads, kFirst = kKeys * kQSize;
  constexpr float kShare = 1.f / (kAcrossHeads ? kCount * kHeadDim : kHeadDim);
  const auto is_active = [](int head) { return head < kCount && lane_in_head() < kUsedLanes; };
  const auto load_weight = [&](int head, float (&weight)[8]) {
    if (is_active(head)) inputs.image.load_weight<kKeys>(kAcrossHeads ? head * kHeadDim : 0, weight);
  };
  const auto load = [&](int head, int token) {
    Token loaded = {{}, {}, inputs.rotation(chunk.batch, chunk.place + token, head)};
    if (is_active(head)) {
      loaded.x.load<kAlignment>(inputs.image.qkv + (chunk.row + token) * kWidth + kFirst + head * kHeadDim);
      loaded.dy.load(incoming + ((chunk.joint_row + token) * kCount + head) * kHeadDim);
    }
    return loaded;
  };

  extern __shared__ float2 sums_of_tokens[];
  if constexpr (kAcrossHeads) {
    _Pragma("unroll 1") for (int token = threadIdx.x / 32; token < chunk.tokens; token += kThreads / 32) {
      float2 sums = {};
      _Pragma("unroll 2") for (int first = 0; first < kCount; first += 32 / kLanes) {
        const int head = first + threadIdx.x % 32 / kLanes;
        float weight[8] = {}, x[8], g[8];
        load_weight(head, weight);
        sums = add(sums, load(head, token).get(weight, x, g));
      }
      sums = {warp_reduce_sum<32>(sums.x), warp_reduce_sum<32>(sums.y)};
      if (threadIdx.x % 32 == 0) sums_of_tokens[token] = sums;
    }
    __syncthreads();
  }

  _Pragma("unroll 1") for (int first = 0; first < kCount; first += kHeadsAtOnce) {
    const int head = first + threadIdx.x / kLanes;
    float weight[8] = {}, d_weight[8] = {};
    load_weight(head, weight);
    _Pragma("unroll 1") for (int token = 0; token < chunk.tokens; token += kBatch) {
      Token loaded[kBatch];
      UNROLL for (int t = 0; t < kBatch; ++t) loaded[t] = load(head, chunk.clamped(token + t));
      UNROLL for (int t = 0; t < kBatch; ++t) {
        float x[8], g[8];
        float2 sums = loaded[t].get(weight, x, g);
        sums = kAcrossHeads ? sums_of_tokens[chunk.clamped(token + t)]
                            : float2{warp_reduce_sum<kLanes>(sums.x), warp_reduce_sum<kLanes>(sums.y)};
        if (!is_active(head) || token + t >= chunk.tokens) continue;
        const float factor = rsqrtf(fmaf(sums.x, kShare, kEps)), mean = sums.y * kShare * factor;
        UNROLL for (int i = 0; i < 8; ++i) {
          const float normed = x[i] * factor;
          d_weight[i] = fmaf(g[i], normed, d_weight[i]);
          g[i] = fmaf(-normed, mean, __fmul_rn(g[i], weight[i])) * factor;
        }
        HeadSlice<T> dx;
        dx.set(g);
        dx.store(d_qkv + (chunk.row + token + t) * kGradientWidth + kFirst + head * kHeadDim);
      }
    }
    HeadSlice<float> sums;
    sums.set(d_weight);
    if (is_active(head)) sums.store(d_weights + kFirst + head * kHeadDim);
  }
}

DEVICE void copy_values(const Chunk& chunk, const T* dv, T* d_qkv) {
  constexpr int kPieces = kKvSize / 8;
  _Pragma("unroll 4") for (int piece = threadIdx.x; piece < chunk.tokens * kPieces; piece += kThreads) {
    Elements<T, 8> values;
    values.load(dv + chunk.joint_row * kKvSize + piece * 8);
    values.store(d_qkv + (chunk.row + piece / kPieces) * kGradientWidth + kQSize + kKvSize + piece % kPieces * 8);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(PROJECTION_INPUTS, const T* __restrict__ dq, const T* __restrict__ dk, const T* __restrict__ dv,
       TABLE_SHAPE int image_tokens, int all_tokens, T* __restrict__ d_qkv, float* __restrict__ d_weights) {
  const Projections inputs = PROJECTIONS;  // Its one stream is `image`, whichever this is.
  const u32 part = blockIdx.x % 3, index = blockIdx.x / 3, chunks = ceil_div(image_tokens, kChunkTokens);
  const int first = index % chunks * kChunkTokens, place = first + (kIsText ? 0 : all_tokens - image_tokens);
  const i64 batch = index / chunks;
  const Chunk chunk{batch, batch * image_tokens + first, batch * all_tokens + place, place,
                    min(kChunkTokens, image_tokens - first)};
  d_weights += i64(index) * (kQSize + kKvSize);
  if (part == 0) norm_backward<false>(inputs, chunk, dq, d_qkv, d_weights);
  else if (part == 1) norm_backward<true>(inputs, chunk, dk, d_qkv, d_weights);
  else copy_values(chunk, dv, d_qkv);
}
