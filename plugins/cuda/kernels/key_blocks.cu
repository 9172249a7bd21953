// Writes the KeyBlocks of key_blocks.cuh: which keys are visible, and their sum. A thread block makes one.
#include "key_rows.cuh"

// A mask's values for one key, and the query heads that share it.
struct MaskColumn {
#if HAS_MASK
  const Mask* origin;
  int heads, rows, keys;

  DEVICE MaskColumn(const Mask* mask, int samples, int heads, int rows, int keys, int batch, int kv_head, int key)
      : origin(mask + (i64(min(batch, samples - 1)) * heads + kv_head * (heads / kKvHeads) * (heads > 1)) * rows * keys +
               min(key, keys - 1)),
        heads(heads > 1 ? kHeads / kKvHeads : 1), rows(rows), keys(keys) {}

  DEVICE float added(int head, int row) const {
    const Mask value = origin[(i64(head) * rows + row) * keys];
#if MASK_IS_BOOL
    return value ? 0 : -infinity();
#else
    return to_float(value);
#endif
  }

  // Whether a query from `first_query` on sees the key. The last rows come first, since they see most under usual masks.
  DEVICE bool is_seen(int first_query) const {
    constexpr int kAtOnce = 16;
    const int first_row = rows > 1 ? first_query : 0;
    bool seen = false;
    _Pragma("unroll 1") for (int head = 0; head < heads && !seen && rows; ++head) {
      seen = added(head, rows - 1) != -infinity();
      _Pragma("unroll 1") for (int row = rows - 2; row >= first_row && !seen; row -= kAtOnce) {
        UNROLL for (int i = 0; i < kAtOnce; ++i) seen |= added(head, max(row - i, first_row)) != -infinity();
      }
    }
    return seen;
  }
#define MASK_COLUMN(...) MaskColumn(mask, mask_batch, mask_heads, mask_rows, mask_keys, __VA_ARGS__)
#else
  DEVICE bool is_seen(int) const { return true; }
#define MASK_COLUMN(...) MaskColumn()
#endif
};

// The bits of `test(token)`, in every thread.
template <class Test>
DEVICE uint4 ballot_of_tokens(Test test) {
  extern __shared__ uint4 votes[];
  __syncthreads();  // shared memory is free
  _Pragma("unroll 1") for (int token = threadIdx.x; token < kKeyBlock; token += kThreads) {
    const u32 word = __ballot_sync(~0u, test(token));
    if (token % 32 == 0) reinterpret_cast<u32*>(votes)[token / 32] = word;
  }
  __syncthreads();
  return votes[0];
}

extern "C" __global__ void __launch_bounds__(kThreads)
KERNEL(KEY_INPUTS KEY_LENGTHS KeyBlock* __restrict__ key_blocks) {
  const KeySource source = KEY_SOURCE;
  const u32 blocks = ceil_div(source.keys(), kKeyBlock);
  const int batch = blockIdx.x / blocks / kKvHeads, head = blockIdx.x / blocks % kKvHeads;
  const int first_key = blockIdx.x % blocks * kKeyBlock;
  const int end = kCausal ? min(source.keys(), source.queries()) : source.keys();
  KeyBlock& block = key_blocks[blockIdx.x];

  const uint4 visible = ballot_of_tokens([&](int token) {
    const int key = first_key + token;
    return key < end && MASK_COLUMN(batch, head, key).is_seen(kCausal ? key : 0);
  });
  Rows rows;
  float sums[8];
  source.load_keys(rows, batch, head, first_key, visible);
  add_rows(rows, sums);
  if (first_token() == 0) store_channels(sums, block.k_sum);
  if (threadIdx.x == 0) block.visible = visible;
}
