// Flash attention for heads of any width, for narrower values and for soft-caps. Heads pass through
// shared memory in parts, and a block makes only some columns of a result: `blockIdx.y` says which.

#include "attention.cuh"

constexpr int PART = 64;
constexpr int RESULT_COLUMNS = 128;

struct WideMemory {
  Tile<PART> a, b;
  Tile<RESULT_COLUMNS> mixed;
  QueryFacts facts[TILE];

  // What was fetched before has arrived afterwards.
  DEVICE Fragments<TILE> cross(const Head<const bf16>& left, int left_start, const Head<const bf16>& right, int right_start) {
    Fragments<TILE> dots{};
    for (int column = 0; column < left.width; column += PART) {
      fetch(a, left.from(column), left_start);
      fetch(b, right.from(column), right_start);
      finish_fetches();
      dots = cross_rows(a, b, dots);
      __syncthreads();
    }
    return dots;
  }
};

// For scores that are still to be scaled.
DEVICE void cap_scores(Fragments<TILE>& scores, const Attention& own) {
  if (own.softcap == 0) return;
  EACH_HELD(group, i, TILE) scores.at[group][i] = softcapped(scores.at[group][i], own.softcap / own.scale).value;
}

// From a finished score. A hidden key's has a slope of 0.
DEVICE float cap_slope(float score, const Attention& own) {
  if (own.softcap == 0) return 1;
  const float share = fmaxf(score / (own.softcap * LOG2_E), -1);
  return 1 - share * share;
}

#ifdef WITH_ATTENTION

KERNEL(attend_wide, TILE_THREADS, bf16* out, bf16* remainder, float* log_sums, ATTENTION_PARAMETERS) {
  const Attention own = ATTENTION_FOR(heads);
  auto& shared = *static_cast<WideMemory*>(shared_memory());
  const int head = own.own_head, kv_head = head / own.group_size(), column = blockIdx.y * RESULT_COLUMNS;
  RunningSoftmax<RESULT_COLUMNS> softmax(own);
  for (int key = own.start_of_keys(own.start); key < own.end_of_keys(own.start + TILE - 1); key += TILE) {
    fetch(shared.mixed, own.value_head(v, kv_head).from(column), key);
    Fragments<TILE> scores = shared.cross(own.query_head(q, head), own.start, own.key_head(k, kv_head), key);
    cap_scores(scores, own);
    softmax.add(scores, shared.mixed, key, own);
    __syncthreads();
  }
  softmax.finish(out, remainder, log_sums, column, own);
}

KERNEL(differentiate_queries_wide, TILE_THREADS, bf16* dq, BY_QUERIES_PARAMETERS, ATTENTION_PARAMETERS) {
  const Attention own = ATTENTION_FOR(heads);
  auto& shared = *static_cast<WideMemory*>(shared_memory());
  const int head = own.own_head, kv_head = head / own.group_size(), column = blockIdx.y * RESULT_COLUMNS;
  const ByQueries softmax(BY_QUERIES_ARGUMENTS, own);
  Fragments<RESULT_COLUMNS> sums{};
  for (int key = own.start_of_keys(own.start); key < own.end_of_keys(own.start + TILE - 1); key += TILE) {
    fetch(shared.mixed, own.key_head(k, kv_head).from(column), key);
    Fragments<TILE> scores = shared.cross(own.query_head(q, head), own.start, own.key_head(k, kv_head), key);
    Fragments<TILE> grads = shared.cross(own.output_head(dy_rows, head), own.start, own.value_head(v, kv_head), key);
    cap_scores(scores, own);
    softmax.differentiate(grads, scores, key, own);
    EACH_HELD(group, i, TILE) grads.at[group][i] *= cap_slope(scores.at[group][i], own);
    add_mixed_rows(sums, grads, shared.mixed);
    __syncthreads();
  }
  write_tile(own.query_head(dq, head).from(column), own.start, sums, scale);
}

// The first blocks make the columns of `dk`, and the others those of `dv`.
KERNEL(differentiate_keys_wide, TILE_THREADS, bf16* dk, bf16* dv, const bf16* dy, const float* log_sums,
       const float* means, ATTENTION_PARAMETERS) {
  const Attention own = ATTENTION_FOR(kv_heads);
  auto& shared = *static_cast<WideMemory*>(shared_memory());
  const int kv_head = own.own_head, key_blocks = (head_dim + RESULT_COLUMNS - 1) / RESULT_COLUMNS;
  const bool is_for_keys = static_cast<int>(blockIdx.y) < key_blocks;
  const int column = (is_for_keys ? blockIdx.y : blockIdx.y - key_blocks) * RESULT_COLUMNS;
  Fragments<RESULT_COLUMNS> sums{};
  for (int head = kv_head * own.group_size(); head < (kv_head + 1) * own.group_size(); ++head) {
    for (int query = own.start_of_queries(own.start); query < own.end_of_queries(own.start + TILE - 1); query += TILE) {
      fetch(shared.mixed, (is_for_keys ? own.query_head(q, head) : own.output_head(dy, head)).from(column), query);
      QueryFacts::fetch(shared.facts, log_sums, means, query, head, own);
      Fragments<TILE> scores = shared.cross(own.key_head(k, kv_head), own.start, own.query_head(q, head), query);
      Fragments<TILE> grads{};
      if (is_for_keys) grads = shared.cross(own.value_head(v, kv_head), own.start, own.output_head(dy, head), query);
      cap_scores(scores, own);
      own.finish_scores<true>(scores, query, own.start);
      EACH_HELD(group, i, TILE) {
        float &weight = scores.at[group][i], &grad = grads.at[group][i];
        const float slope = cap_slope(weight, own);
        shared.facts[held_column(group, i)].differentiate(weight, grad, own.start + held_row(i / 2), own);
        if (is_for_keys) weight = grad * slope;
      }
      add_mixed_rows(sums, scores, shared.mixed);
      __syncthreads();
    }
  }
  const auto result = is_for_keys ? own.key_head(dk, kv_head) : own.value_head(dv, kv_head);
  write_tile(result.from(column), own.start, sums, is_for_keys ? scale : 1);
}

#endif
