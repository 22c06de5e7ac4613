// Flash attention in bf16: scores exist only a tile at a time, in registers. These kernels hold whole
// heads in shared memory, and load the next while they compute.

#include "attention.cuh"

KERNEL(sum_parts, 256, real* out, const real* x, count groups, int width, int size) { sum_runs(out, x, groups, width, size); }

#ifdef WITH_TENSOR_CORES

// It takes 3 tiles.
template <int WIDTH>
DEVICE void attend(bf16* out, bf16* remainder, float* log_sums, const Attention& own) {
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &q = tiles[0], &k = tiles[1], &v = tiles[2];
  const int head = own.own_head, kv_head = head / own.group_size();
  const int first = own.start_of_keys(own.start), end = own.end_of_keys(own.start + TILE - 1);
  fetch(q, own.query_head(own.q, head), own.start);
  fetch(k, own.key_head(own.k, kv_head), first);

  RunningSoftmax<WIDTH> softmax(own);
  for (int key = first; key < end; key += TILE) {
    finish_fetches();
    fetch(v, own.key_head(own.v, kv_head), key);
    Fragments<TILE> weights = cross_rows(q, k);
    finish_fetches();
    if (key + TILE < end) fetch(k, own.key_head(own.k, kv_head), key + TILE);
    softmax.add(weights, v, key, own);
  }
  softmax.finish(out, remainder, log_sums, 0, own);
}

// It takes 4 tiles.
template <int WIDTH>
DEVICE void differentiate_queries(bf16* dq, BY_QUERIES_PARAMETERS, const Attention& own) {
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &q = tiles[0], &dy = tiles[1], &k = tiles[2], &v = tiles[3];
  const int head = own.own_head, kv_head = head / own.group_size();
  const int first = own.start_of_keys(own.start), end = own.end_of_keys(own.start + TILE - 1);
  fetch(q, own.query_head(own.q, head), own.start);
  fetch(dy, own.query_head(dy_rows, head), own.start);
  fetch(v, own.key_head(own.v, kv_head), first);

  const ByQueries softmax(BY_QUERIES_ARGUMENTS, own);
  Fragments<WIDTH> sums{};
  for (int key = first; key < end; key += TILE) {
    finish_fetches();
    fetch(k, own.key_head(own.k, kv_head), key);
    Fragments<TILE> grads = cross_rows(dy, v);
    finish_fetches();
    if (key + TILE < end) fetch(v, own.key_head(own.v, kv_head), key + TILE);

    Fragments<TILE> scores = cross_rows(q, k);
    softmax.differentiate(grads, scores, key, own);
    add_mixed_rows(sums, grads, k);
  }
  write_tile(own.query_head(dq, head), own.start, sums, own.scale);
}

// The query heads are cut into `parts`, each within a group, and a block goes through one. It takes
// 5 tiles and a tile's `QueryFacts`.
template <int WIDTH>
DEVICE void differentiate_keys(bf16* dk, bf16* dv, const bf16* dy_rows, const float* log_sums,
                               const float* means, int parts, const Attention& own) {
  // The sums of wide heads leave registers for only half a tile of scores.
  constexpr int SPAN = WIDTH > 64 ? TILE / 2 : TILE;
  auto* tiles = static_cast<Tile<WIDTH>*>(shared_memory());
  auto &k = tiles[0], &v = tiles[1], &dy = tiles[2];
  auto* alternating_q = tiles + 3;
  auto* facts = reinterpret_cast<QueryFacts*>(tiles + 5);
  const int first = own.start_of_queries(own.start), end = own.end_of_queries(own.start + TILE - 1);
  const int per_head = end > first ? (end - first + TILE - 1) / TILE : 0;
  const int rounds = per_head * (own.heads / parts), first_head = own.own_head * (own.heads / parts);
  if (rounds > 0) {
    fetch(k, own.key_head(own.k, first_head / own.group_size()), own.start);
    fetch(v, own.key_head(own.v, first_head / own.group_size()), own.start);
    fetch(alternating_q[0], own.query_head(own.q, first_head), first);
  }

  Fragments<WIDTH> key_sums{}, value_sums{};
  for (int round = 0; round < rounds; ++round) {
    const int head = first_head + round / per_head, query_start = first + round % per_head * TILE;
    const auto& q = alternating_q[round % 2];
    finish_fetches();
    fetch(dy, own.query_head(dy_rows, head), query_start);
    QueryFacts::fetch(facts, log_sums, means, query_start, head, own);
    Fragments<SPAN> weights = cross_rows<WIDTH, SPAN>(k, q);
    finish_fetches();
    if (const int next = round + 1; next < rounds) {
      fetch(alternating_q[next % 2], own.query_head(own.q, first_head + next / per_head), first + next % per_head * TILE);
    }

    _Pragma("unroll 1") for (int start = 0; start < TILE; start += SPAN) {
      if (start > 0) weights = cross_rows<WIDTH, SPAN>(k, q, {}, start);
      own.finish_scores<true>(weights, query_start + start, own.start);
      Fragments<SPAN> grads = cross_rows<WIDTH, SPAN>(v, dy, {}, start);
      EACH_HELD(group, i, SPAN) {
        facts[start + held_column(group, i)].differentiate(weights.at[group][i], grads.at[group][i], own.start + held_row(i / 2), own);
      }
      add_mixed_rows(value_sums, weights, dy, start);
      add_mixed_rows(key_sums, grads, q, start);
    }
  }
  write_tile(own.own_part(dk, parts, own.head_dim), own.start, key_sums, own.scale);
  write_tile(own.own_part(dv, parts, own.head_dim), own.start, value_sums);
}

// Narrower heads are padded with zeros to the next width.
#define ATTENTION_KERNELS(WIDTH)                                                               \
  KERNEL(attend_##WIDTH, TILE_THREADS, bf16* out, bf16* remainder, float* log_sums,            \
         ATTENTION_PARAMETERS) {                                                               \
    attend<WIDTH>(out, remainder, log_sums, ATTENTION_FOR(heads));                             \
  }                                                                                            \
  KERNEL(differentiate_queries_##WIDTH, TILE_THREADS, bf16* dq, BY_QUERIES_PARAMETERS,         \
         ATTENTION_PARAMETERS) {                                                               \
    differentiate_queries<WIDTH>(dq, BY_QUERIES_ARGUMENTS, ATTENTION_FOR(heads));              \
  }                                                                                            \
  KERNEL(differentiate_keys_##WIDTH, TILE_THREADS, bf16* dk, bf16* dv, const bf16* dy,         \
         const float* log_sums, const float* means, int parts, ATTENTION_PARAMETERS) {         \
    differentiate_keys<WIDTH>(dk, dv, dy, log_sums, means, parts, ATTENTION_FOR(parts));       \
  }

ATTENTION_KERNELS(32)
ATTENTION_KERNELS(64)
ATTENTION_KERNELS(96)
ATTENTION_KERNELS(128)

#endif
