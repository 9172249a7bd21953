// Writes the KeyBlocks of key_blocks.cuh: which keys are visible, their sum, and the means. A thread block makes one.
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

  DEVICE bool is_left_alone() const { return added(0, 0) == 0; }  // by a mask with one row
#define MASK_COLUMN(...) MaskColumn(mask, mask_batch, mask_heads, mask_rows, mask_keys, __VA_ARGS__)
#else
  DEVICE bool is_seen(int) const { return true; }
  DEVICE bool is_left_alone() const { return true; }
#define MASK_COLUMN(...) MaskColumn()
#endif
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
KERNEL(KEY_INPUTS KEY_LENGTHS KeyBlock* __restrict__ key_blocks) {
  const KeySource source = KEY_SOURCE;
  const u32 blocks = block_count(source.keys());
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

#if IS_SPARSE
  const uint4 left_alone = ballot_of_tokens([&](int token) {
    return first_key + token < end && MASK_COLUMN(batch, head, first_key + token).is_left_alone();
  });
  const bool is_plain = TokenBits(left_alone).count() == kKeyBlock;
  const auto store_mean = [&](T* row) {
    UNROLL for (float& sum : sums) sum = is_plain ? sum * (1.f / kKeyBlock) : 0;
    Elements<T, 8> mean;
    mean.set(sums);
    if (first_token() == 0) mean.store(row + KeySource::channel(0));
  };
  store_mean(block.k_mean);
  load_rows<KeySource::kPitch>(rows, source.value(batch, head, first_key), TokenBits(is_plain ? kKeyBlock : 0));
  add_rows(rows, sums);
  store_mean(block.v_mean);
  if (threadIdx.x == 0) block.is_plain = is_plain;
#endif
}
