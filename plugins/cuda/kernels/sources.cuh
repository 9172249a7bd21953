// Where the persistent kernels find Q, K and V: the kernel's parameters, and the loads. For persistent.cuh.
//
// With IS_PAIR, Q and V are still in the packed projections that FusedQKNormRope takes. An earlier kernel has written K to
// the workspace, or in 8 bits both K and V.
#pragma once

// Where a tile of K or V lies in its tensor map. In 8 bits that is a QuantizedKv of its own.
DEVICE Corner kv_corner(const Block& block, int key) {
  if constexpr (IS_8BIT)
    return {0, 0, (block.batch * kKvHeads + block.kv_head()) * tile_count(block.keys) + key / kBlockN};
  else
    return {block.kv_head() * kHeadDim, key, block.batch};
}

DEVICE void read_queries(const RowTile& tile, Queries& queries) {
  UNROLL for (int i = 0; i < kHeadDim / 16; ++i) queries[i] = load_a(tile, consumer_row(), 0, 2 * i);
}

#if !IS_PAIR

#define SOURCE_INPUTS ATTENTION_INPUTS
#define SOURCE_LENGTHS int query_count, int key_count
#if IS_SPARSE && !IS_8BIT
#define SOURCE_MAPS TENSOR_MAP k_map, TENSOR_MAP v_map, TENSOR_MAP k_means, TENSOR_MAP v_means, TENSOR_MAP q_map
#define SOURCES Sources{query_count, key_count, k_map, v_map, q_map, &k_means, &v_means}
#else
#define SOURCE_MAPS TENSOR_MAP k_map, TENSOR_MAP v_map, TENSOR_MAP q_map
#define SOURCES Sources{query_count, key_count, k_map, v_map, q_map}
#endif

struct Sources {
  int queries, keys;
  const TensorMap &k_map, &v_map, &q_map;
  const TensorMap *k_means, *v_means;  // in the KeyBlocks

  template <class Pipeline>
  DEVICE void produce(const Pipeline& pipeline, u32 n, const TensorMap& map, const TensorMap* means, const Block& block,
                      int key) const {
    const bool is_means = IS_SPARSE && !IS_8BIT && key >= block.first_mean();
    const Corner in_means = {0, key - block.first_mean(), block.batch * kKvHeads + block.kv_head()};
    if (is_means) pipeline.template produce<Operand>(n, *means, in_means);
    else pipeline.template produce<Operand>(n, map, kv_corner(block, key));
  }

  DEVICE void produce_keys(const Shared& shared, u32 n, const Block& block, int key) const {
    produce(shared.k, n, k_map, k_means, block, key);
  }

  DEVICE void produce_values(const Shared& shared, u32 n, const Block& block, int key) const {
    produce(shared.v, n, v_map, v_means, block, key);
  }

  DEVICE void produce_queries(const Shared& shared, u32 round, const Block& block) const {
    shared.q.produce<T>(round, q_map, {block.head * kHeadDim, block.first_row, block.batch});
  }

  DEVICE void skip_queries(const Shared& shared, u32 round) const { shared.q.consumer_skip(round); }

  DEVICE void load_queries(const Shared& shared, u32 round, const Block&, Queries& rows) const {
    read_queries(shared.q.consumer_wait(round), rows);
    fence_proxy_async();  // the reads are over before the next load may start
    __syncwarp();
    shared.q.consumer_release(round);
  }
};

#else

#include "norm_rope.cuh"

#define SOURCE_INPUTS PROJECTION_INPUTS, MASK_INPUT
// As a parameter, the sum takes no register. With a mask for each query the main loop has none to spare.
#define SOURCE_LENGTHS TABLE_SHAPE int image_tokens, int text_tokens, int token_count
#define SOURCE_MAPS TENSOR_MAP k_map, TENSOR_MAP v_map, TENSOR_MAP text_map
#define SOURCES Sources{token_count, token_count, k_map, v_map, text_map, PROJECTIONS}

struct Sources {
  int queries, keys;
  const TensorMap &k_map, &v_map, &text_map;  // in 16 bits, of the workspace, of `qkv` and of `txt_qkv`
  Projections projections;

  DEVICE void produce_keys(const Shared& shared, u32 n, const Block& block, int key) const {
    shared.k.produce<Operand>(n, k_map, kv_corner(block, key));
  }

  // A box comes from one tensor. So V's box that holds both text and image lies in the workspace, to the right of K.
  // That map also serves a box past the end, since a stream with no tokens has none.
  DEVICE void produce_values(const Shared& shared, u32 n, const Block& block, int key) const {
    Corner at = kv_corner(block, key);
    const TensorMap* map = &v_map;
    if constexpr (!IS_8BIT) {
      const int text = projections.text.tokens, first = key + shared.v.own_row();
      if (HAS_TEXT && first + shared.v.kBoxRows <= text) map = &text_map, at.column += kQSize + kKvSize;
      else if (!HAS_TEXT || (first >= text && first < keys)) at.row -= text, at.column += kQSize + kKvSize;
      else map = &k_map, at.column += kKvSize;
    }
    shared.v.produce<Operand>(n, *map, at);
  }

  DEVICE void produce_queries(const Shared&, u32, const Block&) const {}
  DEVICE void skip_queries(const Shared&, u32) const {}

  // Each warp norms and rotates its own rows, and passes them through shared memory into the layout of a product.
  DEVICE void load_queries(const Shared& shared, u32, const Block& block, Queries& rows) const {
    constexpr int kPasses = 16 * kLanes / 32;
    const RowTile tile = shared.q.tile(0);
    const int first = consumer_row() + lane_index() / kLanes * kPasses;
    HeadSlice<T> slices[kPasses];
    projections.load_normed<false>(slices, block.batch, block.head, block.first_row + first, 1);
    __syncwarp();  // the last item's rows have been read
    UNROLL for (int i = 0; i < kPasses; ++i) {
      UNROLL for (int part = 0; part <= kHalf; ++part) {
        const u32 byte = 2 * HeadSlice<T>::offset(part), *words = slices[i].parts[part].words;
        const u32 address = tile.at(first + i, byte / 16 % 8) + byte / 128 * RowTile::kPanelBytes + byte % 16;
        if constexpr (kHalf)
          asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words[0]), "r"(words[1]) : "memory");
        else
          asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]),
                       "r"(words[2]), "r"(words[3]) : "memory");
      }
    }
    __syncwarp();
    read_queries(tile, rows);
  }
};

#endif
