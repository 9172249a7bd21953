// The tiles that a block of sparse attention visits. For attention.cuh: it takes the place of a plain key mask.
#pragma once

#if IS_SPARSE

struct SparseView : MaskView {
  const Choices* table;
  u32 row;  // in the table. One register, where a pointer would take two.

  DEVICE SparseView(const MaskView& mask, const Choices* table, const Block& block)
      : MaskView(mask), table(table),
        row(((block.batch * kHeads + block.head) * block_count(block.queries) + u32(block.first_row) / kKeyBlock) *
            choices_per_row(block.keys)) {}

  DEVICE SparseView with_mask(const MaskView& mask) const {
    SparseView view = *this;
    static_cast<MaskView&>(view) = mask;
    return view;
  }

  DEVICE const Choices& at_tile(u32 tile) const { return table[row + tile / 32]; }

  // The vote tells the compiler that the warp agrees on a word, so that what follows from it takes no thread's registers.
  DEVICE static u32 uniform(u32 word) { return __ballot_sync(~0u, word >> read_thread_index() % 32 & 1); }

  // The first key from `key` on that is visited, or else block.visible_keys().
  DEVICE int next_tile(int key, const Block& block) const {
    if (kBlockN < kKeyBlock && u32(key) % kKeyBlock) {
      const int mean = key - block.first_mean();
      if (mean < 0 ? key < block.keys : mean < block_count(block.keys)) return key;
    }
    u32 tile = block_count(key), later = uniform(at_tile(tile).visited) >> tile % 32;
    _Pragma("unroll 1") while (!later) tile = (tile | 31) + 1, later = uniform(at_tile(tile).visited);
    return (tile + trailing_zeros(later)) * kKeyBlock;
  }

  DEVICE bool is_plain(u32 key) const { return __any_sync(~0u, at_tile(key / kKeyBlock).plain >> key / kKeyBlock % 32 & 1); }

  DEVICE int unmasked_until(u32 key, const Block&) const {
    const u32 tile = key / kKeyBlock;
    return (tile + trailing_zeros(~(uniform(at_tile(tile).plain) >> tile % 32))) * kKeyBlock;
  }

  // Calls `step(check_bounds)`, which moves `key` on, up to the end.
  template <class Step>
  DEVICE void for_each_tile(const int& key, const Block& block, Step step) const {
    _Pragma("unroll 1") while (true) {
      _Pragma("unroll 1") while (is_plain(key)) step(BoolConstant<false>());
      if (key >= block.visible_keys()) return;
      step(BoolConstant<true>());
    }
  }
};

// Only the means of skipped blocks count, each as kKeyBlock keys. Keys and means share one pass over the scores: with
// a pass for each, ptxas spills on Hopper.
template <bool kCheckBounds>
DEVICE void apply_masks(Accumulator<kBlockN>& scores, const Block& block, const SparseView& view, int first_row,
                        int first_key, RowScale scale = {}) {
  if constexpr (!kCheckBounds) {
    scores.each([&](float& score, int half, int) { score = scaled(score, scale.of[half]); });
  } else {
    constexpr float kLogKeys = 4.852030263919617f;
    static_assert(kKeyBlock == 128);
    const int mean = first_key - block.first_mean(), lane = lane_index();
    u32 shown[ceil_div(kBlockN, 32)];
    float of_keys[ceil_div(kBlockN, 32)];  // what is added to the score of the lane's key, among each 32
    UNROLL for (int i = 0; i < ceil_div(kBlockN, 32); ++i) {
      const int key = first_key + 32 * i + lane;
      if (mean >= 0) of_keys[i] = view.at_tile(mean + 32 * i).skipped >> mean % 32 >> lane & 1 ? kLogKeys : -infinity();
      else of_keys[i] = key < block.keys ? view.apply(0, 1, 0, key) : -infinity();
      shown[i] = __ballot_sync(~0u, of_keys[i] != -infinity()) >> lane % 4 * 2;
    }
    float bias[2];
    UNROLL for (int half = 0; half < 2; ++half)
      bias[half] = mean < 0 ? 0 : kScaleFirst ? kLogKeys : __fdividef(kLogKeys, scale.of[half]);
    scores.each([&](float& score, int half, int column) {
      if constexpr (kAdditive) score = fmaf(score, scale.of[half], __shfl_sync(~0u, of_keys[column / 32], column % 32 + lane % 4 * 2));
      else score = __fadd_rn(scaled(score, scale.of[half]), bias[half]);
      if (!(shown[column / 32] >> column % 32 & 1)) score = -infinity();
    });
  }
}

// Starts copying the means of K, or with kValues of V, that stand at `key` and after.
template <int kThreads, bool kValues, class Tile>
DEVICE void copy_means(const Tile& tile, const KeyBlock* key_blocks, const Block& block, int key, int column, int chunks) {
  const int blocks = block_count(block.keys), first = key - block.first_mean();
  const KeyBlock& source = key_blocks[(i64(block.batch) * kKvHeads + block.kv_head()) * blocks + first];
  tile.template copy_async<kThreads, sizeof(KeyBlock)>((kValues ? source.v_mean : source.k_mean) + column, blocks - first, chunks);
}

using KeyView = SparseView;
#define KEY_VIEW(block) SparseView(MASK_VIEW(block), choices, block)

#else

using KeyView = MaskView;
#define KEY_VIEW(block) MASK_VIEW(block)

#endif
