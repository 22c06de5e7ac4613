// Flash attention in bf16: scores exist only a tile at a time, in registers.
//
// A block takes one tile of one head of one sequence. The backward pass is two kernels, one by
// queries and one by keys, so that no two blocks add to the same number.

#include "tiles.cuh"

// `work` has five numbers for each tile: where its sequence's queries start and how many there
// are, the same for the keys, and its own first row within the sequence. A query sees the last
// `window` keys up to its own, or every key if `window` is 0.
#define ATTENTION_PARAMETERS                                                                 \
  const bf16 *q, const bf16 *k, const bf16 *v, const unsigned *work, int heads, int kv_heads, \
      int head_dim, int window, float scale, DROPOUT_PARAMETERS

struct Attention {
  const bf16 *q, *k, *v;
  int heads, kv_heads, head_dim, window;
  float scale;
  Dropout dropout;
  int first_query, queries, first_key, keys, start;
  // Among the heads that the launch has blocks for.
  int own_head;

  DEVICE Attention(ATTENTION_PARAMETERS, int launched_heads)
      : q(q), k(k), v(v), heads(heads), kv_heads(kv_heads), head_dim(head_dim), window(window),
        scale(scale), dropout{DROPOUT_ARGUMENTS}, own_head(blockIdx.x % launched_heads) {
    const unsigned* own = work + blockIdx.x / launched_heads * 5;
    first_query = own[0], queries = own[1], first_key = own[2], keys = own[3], start = own[4];
  }

  template <class T>
  DEVICE Head<T> query_head(T* rows, int head) const {
    const count stride = heads * head_dim;
    return {rows + first_query * stride + head * head_dim, stride, queries, head_dim};
  }

  template <class T>
  DEVICE Head<T> key_head(T* rows, int kv_head) const {
    const count stride = kv_heads * head_dim;
    return {rows + first_key * stride + kv_head * head_dim, stride, keys, head_dim};
  }

  DEVICE int group_size() const { return heads / kv_heads; }

  // Where a number for each query and head is kept.
  DEVICE count slot(int query, int head) const { return static_cast<count>(first_query + query) * heads + head; }

  DEVICE Key mask(int query, int head) const {
    return dropout.row_keys && query < queries ? dropout.mask(first_query + query, head) : 0;
  }

  // The last query is at the position of the last key.
  DEVICE int end_of_keys(int query) const { return window ? min(keys, keys - queries + query + 1) : keys; }
  DEVICE int start_of_keys(int query) const { return window ? max(0, end_of_keys(query) - window) : 0; }
  DEVICE int start_of_queries(int key) const { return window ? max(0, key - (keys - queries)) : 0; }
  DEVICE int end_of_queries(int key) const { return window ? min(queries, key - (keys - queries) + window) : queries; }

  // Scales a tile's scores for powers of 2, and makes those of hidden keys minus infinity.
  template <bool ROWS_ARE_KEYS>
  DEVICE void finish_scores(Fragments<TILE>& scores, int query_start, int key_start) const {
    EACH_HELD(group, i, TILE) scores.at[group][i] *= scale * LOG2_E;
    if (key_start >= start_of_keys(query_start + TILE - 1) && key_start + TILE <= end_of_keys(query_start)) return;
    EACH_HELD(group, i, TILE) {
      const int row = held_row(i / 2), column = held_column(group, i);
      const int query = query_start + (ROWS_ARE_KEYS ? column : row);
      const int key = key_start + (ROWS_ARE_KEYS ? row : column);
      if (key < start_of_keys(query) || key >= end_of_keys(query)) scores.at[group][i] = -infinity();
    }
  }

  // For a tile whose rows are queries. What is kept is not scaled.
  DEVICE void drop(Fragments<TILE>& weights, const Key (&masks)[2], int key_start) const {
    if (!dropout.row_keys) return;
    EACH_HELD(group, i, TILE) {
      if (dropout.factor(masks[i / 2], key_start + held_column(group, i)) == 0) weights.at[group][i] = 0;
    }
  }
};

// Leaves the base-2 logarithm of each softmax's denominator in `log_sums`. It takes 3 tiles.
//
// `remainder` is what rounding took from `out`. Where one key has nearly all the weight, the
// backward pass subtracts two nearly equal numbers, and without it only noise would be left.
template <int WIDTH>
DEVICE void attend(bf16* out, bf16* remainder, float* log_sums, const Attention& own) {
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &q = tiles[0], &k = tiles[1], &v = tiles[2];
  const int head = own.own_head, kv_head = head / own.group_size();
  const int first = own.start_of_keys(own.start), end = own.end_of_keys(own.start + TILE - 1);
  fetch(q, own.query_head(own.q, head), own.start);
  fetch(k, own.key_head(own.k, kv_head), first);

  const Key masks[2] = {own.mask(own.start + held_row(0), head), own.mask(own.start + held_row(1), head)};
  // Finite, so that a row which has seen no key yet gives no NaN.
  float most[2] = {-1e30f, -1e30f}, sums[2] = {};
  Fragments<WIDTH> mixed{};
  for (int key = first; key < end; key += TILE) {
    finish_fetches();
    fetch(v, own.key_head(own.v, kv_head), key);
    Fragments<TILE> weights = cross_rows(q, k);
    finish_fetches();
    if (key + TILE < end) fetch(k, own.key_head(own.k, kv_head), key + TILE);

    own.finish_scores<false>(weights, own.start, key);
    float shrink[2] = {most[0], most[1]};
    EACH_HELD(group, i, TILE) most[i / 2] = fmaxf(most[i / 2], weights.at[group][i]);
    UNROLL for (int half = 0; half < 2; ++half) {
      most[half] = lanes_max<4>(most[half]);
      shrink[half] = fast_exp2(shrink[half] - most[half]);
      sums[half] *= shrink[half];
    }
    EACH_HELD(group, i, TILE) sums[i / 2] += weights.at[group][i] = fast_exp2(weights.at[group][i] - most[i / 2]);
    EACH_HELD(group, i, WIDTH) mixed.at[group][i] *= shrink[i / 2];
    own.drop(weights, masks, key);
    add_mixed_rows(mixed, weights, v);
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    sums[half] = lanes_sum<4>(sums[half]);
    const int query = own.start + held_row(half);
    if (query < own.queries && lane_number() % 4 == 0) log_sums[own.slot(query, head)] = most[half] + log2f(sums[half]);
  }
  const float factors[2] = {own.dropout.kept_scale / sums[0], own.dropout.kept_scale / sums[1]};
  EACH_HELD(group, i, WIDTH) mixed.at[group][i] *= factors[i / 2];
  write_tile(own.query_head(out, head), own.start, mixed);
  EACH_HELD(group, i, WIDTH) mixed.at[group][i] -= __uint_as_float(round_pair(0, mixed.at[group][i]));
  write_tile(own.query_head(remainder, head), own.start, mixed);
}

// Leaves in `means` what the softmax's backward pass subtracts: dy · out. It takes 4 tiles.
template <int WIDTH>
DEVICE void differentiate_queries(bf16* dq, float* means, const bf16* dy_rows, const bf16* out,
                                  const bf16* remainder, const float* log_sums, const Attention& own) {
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &q = tiles[0], &dy = tiles[1], &k = tiles[2], &v = tiles[3];
  const int head = own.own_head, kv_head = head / own.group_size();
  const int first = own.start_of_keys(own.start), end = own.end_of_keys(own.start + TILE - 1);
  fetch(q, own.query_head(own.q, head), own.start);
  fetch(dy, own.query_head(dy_rows, head), own.start);
  fetch(v, own.key_head(own.v, kv_head), first);

  Key masks[2];
  float log_sum[2], mean[2] = {};
  UNROLL for (int half = 0; half < 2; ++half) {
    const int query = own.start + held_row(half);
    const bool exists = query < own.queries;
    for (int column = lane_number() % 4 * PACK; exists && column < own.head_dim; column += 4 * PACK) {
      const count offset = own.slot(query, head) * own.head_dim + column;
      const Pack grad = load(dy_rows + offset, PACK);
      const Pack coarse = load(out + offset, PACK), fine = load(remainder + offset, PACK);
      EACH(i) mean[half] += grad.at[i] * (coarse.at[i] + fine.at[i]);
    }
    mean[half] = lanes_sum<4>(mean[half]);
    if (exists && lane_number() % 4 == 0) means[own.slot(query, head)] = mean[half];
    log_sum[half] = exists ? log_sums[own.slot(query, head)] : infinity();
    masks[half] = own.mask(query, head);
  }

  Fragments<WIDTH> sums{};
  for (int key = first; key < end; key += TILE) {
    finish_fetches();
    fetch(k, own.key_head(own.k, kv_head), key);
    Fragments<TILE> grads = cross_rows(dy, v);
    finish_fetches();
    if (key + TILE < end) fetch(v, own.key_head(own.v, kv_head), key + TILE);

    Fragments<TILE> scores = cross_rows(q, k);
    own.finish_scores<false>(scores, own.start, key);
    own.drop(grads, masks, key);
    EACH_HELD(group, i, TILE) {
      const float probability = fast_exp2(scores.at[group][i] - log_sum[i / 2]);
      grads.at[group][i] = probability * (grads.at[group][i] * own.dropout.kept_scale - mean[i / 2]);
    }
    add_mixed_rows(sums, grads, k);
  }
  write_tile(own.query_head(dq, head), own.start, sums, own.scale);
}

struct alignas(16) QueryFacts {
  Key mask;
  float log_sum, mean;
};

// Goes through the queries of every head in the group. It takes 5 tiles and a tile's `QueryFacts`.
template <int WIDTH>
DEVICE void differentiate_keys(bf16* dk, bf16* dv, const bf16* dy_rows, const float* log_sums,
                               const float* means, const Attention& own) {
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &k = tiles[0], &v = tiles[1], &dy = tiles[2];
  auto* alternating_q = tiles + 3;
  auto* facts = reinterpret_cast<QueryFacts*>(tiles + 5);
  const int first = own.start_of_queries(own.start), end = own.end_of_queries(own.start + TILE - 1);
  const int per_head = end > first ? (end - first + TILE - 1) / TILE : 0;
  const int rounds = per_head * own.group_size(), first_head = own.own_head * own.group_size();
  if (rounds > 0) {
    fetch(k, own.key_head(own.k, own.own_head), own.start);
    fetch(v, own.key_head(own.v, own.own_head), own.start);
    fetch(alternating_q[0], own.query_head(own.q, first_head), first);
  }

  Fragments<WIDTH> key_sums{}, value_sums{};
  for (int round = 0; round < rounds; ++round) {
    const int head = first_head + round / per_head, query_start = first + round % per_head * TILE;
    const auto& q = alternating_q[round % 2];
    finish_fetches();
    fetch(dy, own.query_head(dy_rows, head), query_start);
    if (threadIdx.x < TILE) {
      const int query = query_start + threadIdx.x;
      const count slot = own.slot(query, head);
      facts[threadIdx.x] = query < own.queries ? QueryFacts{own.mask(query, head), log_sums[slot], means[slot]}
                                               : QueryFacts{0, infinity(), 0};
    }
    Fragments<TILE> weights = cross_rows(k, q);
    finish_fetches();
    if (const int next = round + 1; next < rounds) {
      fetch(alternating_q[next % 2], own.query_head(own.q, first_head + next / per_head), first + next % per_head * TILE);
    }

    own.finish_scores<true>(weights, query_start, own.start);
    Fragments<TILE> grads = cross_rows(v, dy);
    EACH_HELD(group, i, TILE) {
      const QueryFacts query = facts[held_column(group, i)];
      const float kept = own.dropout.row_keys ? own.dropout.factor(query.mask, own.start + held_row(i / 2)) : 1;
      const float probability = fast_exp2(weights.at[group][i] - query.log_sum);
      weights.at[group][i] = probability * kept;
      grads.at[group][i] = probability * (grads.at[group][i] * kept - query.mean);
    }
    add_mixed_rows(value_sums, weights, dy);
    add_mixed_rows(key_sums, grads, q);
  }
  write_tile(own.key_head(dk, own.own_head), own.start, key_sums, own.scale);
  write_tile(own.key_head(dv, own.own_head), own.start, value_sums);
}

#define ATTENTION_FOR(launched_heads) \
  Attention(q, k, v, work, heads, kv_heads, head_dim, window, scale, DROPOUT_ARGUMENTS, launched_heads)

// Narrower heads are padded with zeros to the next width.
#define ATTENTION_KERNELS(WIDTH)                                                               \
  KERNEL(attend_##WIDTH, TILE_THREADS, bf16* out, bf16* remainder, float* log_sums,            \
         ATTENTION_PARAMETERS) {                                                               \
    attend<WIDTH>(out, remainder, log_sums, ATTENTION_FOR(heads));                             \
  }                                                                                            \
  KERNEL(differentiate_queries_##WIDTH, TILE_THREADS, bf16* dq, float* means, const bf16* dy,  \
         const bf16* out, const bf16* remainder, const float* log_sums, ATTENTION_PARAMETERS) { \
    differentiate_queries<WIDTH>(dq, means, dy, out, remainder, log_sums, ATTENTION_FOR(heads)); \
  }                                                                                            \
  KERNEL(differentiate_keys_##WIDTH, TILE_THREADS, bf16* dk, bf16* dv, const bf16* dy,         \
         const float* log_sums, const float* means, ATTENTION_PARAMETERS) {                    \
    differentiate_keys<WIDTH>(dk, dv, dy, log_sums, means, ATTENTION_FOR(kv_heads));           \
  }

#ifdef WITH_ATTENTION
ATTENTION_KERNELS(32)
ATTENTION_KERNELS(64)
ATTENTION_KERNELS(96)
ATTENTION_KERNELS(128)
#endif
