// Flash attention in f32, for heads of any width, for narrower values, and for a soft-cap or a bias. Heads pass
// through shared memory in parts, and a block makes only COLUMNS of a result: `blockIdx.y` says which.

#include "attention.cuh"

constexpr int PART = 64;

template <int COLUMNS>
struct WideMemory {
  Tile<PART> a, b;
  Tile<COLUMNS> mixed;
  QueryFacts facts[TILE];

  // What was fetched before has arrived afterwards.
  DEVICE Fragments<TILE> cross(const Head<const real>& left, int left_start, const Head<const real>& right, int right_start) {
    Fragments<TILE> dots{};
    for (int column = 0; column < left.width; column += PART) {
      fetch(a, left.from(column), left_start);
      fetch(b, right.from(column), right_start);
      finish_fetches();
#ifdef WITH_TENSOR_CORES
      dots = cross_rows(a, b, dots);
#else
      dots = cross_rows(a, b, dots, left.width - column);
#endif
      __syncthreads();
    }
    return dots;
  }
};

// The two things that can change scores before they are scaled.
struct SoftCap {
  static constexpr int COLUMNS = IS_ROUNDED ? 128 : 64;

  template <bool ROWS_ARE_KEYS>
  DEVICE void apply(Fragments<TILE>& scores, int, int, int, const Attention& own) const {
    if (own.softcap == 0) return;
    EACH_HELD(group, i, TILE) scores.at[group][i] = softcapped(scores.at[group][i], own.softcap / own.scale).value;
  }

  // From a finished score. A hidden key's has a slope of 0.
  DEVICE float slope(float score, const Attention& own) const {
    if (own.softcap == 0) return 1;
    const float share = fmaxf(score / (own.softcap * LOG2_E), -1);
    return 1 - share * share;
  }

  DEVICE void gather(const Fragments<TILE>&, int, void*, const Attention&) const {}
};

// `bias` has a row for each of the `distances`, and a column for each head. `partial_sums` starts as
// zeros, and has one such matrix for each tile of queries.
#define BIAS_PARAMETERS const real *bias, float *partial_sums, int distances

struct Bias {
  static constexpr int COLUMNS = 64;
  const real* bias;
  float* partial_sums;
  int distances;

  DEVICE int distance(int query, int key, const Attention& own) const { return distances / 2 - (own.keys - own.queries + query) + key; }

  template <bool ROWS_ARE_KEYS>
  DEVICE void apply(Fragments<TILE>& scores, int query_start, int key_start, int head, const Attention& own) const {
    const float unscale = 1 / own.scale;
    EACH_HELD(group, i, TILE) {
      const int row = held_row(i / 2), column = held_column(group, i);
      const int query = query_start + (ROWS_ARE_KEYS ? column : row), key = key_start + (ROWS_ARE_KEYS ? row : column);
      if (query < own.queries && key < own.keys) scores.at[group][i] += unscale * widen(bias[distance(query, key, own) * own.heads + head]);
    }
  }

  DEVICE float slope(float, const Attention&) const { return 1; }

  // Sums the scores' gradients along each diagonal, by way of `room` in shared memory.
  DEVICE void gather(const Fragments<TILE>& grads, int key_start, void* room, const Attention& own) const {
    if (blockIdx.y != 0) return;
    auto* tile = static_cast<float(*)[TILE + 2]>(room);
    EACH_HELD(group, i, TILE) tile[held_row(i / 2)][held_column(group, i)] = grads.at[group][i];
    __syncthreads();
    const int ahead = static_cast<int>(threadIdx.x) - (TILE - 1), place = distance(own.start, key_start + ahead, own);
    if (ahead >= TILE || place < 0 || place >= distances) return;
    float sum = 0;
    for (int row = max(0, -ahead); row < min(TILE, TILE - ahead); ++row) sum += tile[row][row + ahead];
    partial_sums[(static_cast<count>(blockIdx.x / own.heads) * distances + place) * own.heads + own.own_head] += sum;
  }
};

template <class Change>
DEVICE void attend_in_parts(real* out, real* remainder, float* log_sums, const Change& change, const Attention& own) {
  auto& shared = *static_cast<WideMemory<Change::COLUMNS>*>(shared_memory());
  const int head = own.own_head, kv_head = head / own.group_size(), column = blockIdx.y * Change::COLUMNS;
  RunningSoftmax<Change::COLUMNS> softmax(own);
  for (int key = own.start_of_keys(own.start); key < own.end_of_keys(own.start + TILE - 1); key += TILE) {
    fetch(shared.mixed, own.value_head(own.v, kv_head).from(column), key);
    Fragments<TILE> scores = shared.cross(own.query_head(own.q, head), own.start, own.key_head(own.k, kv_head), key);
    change.template apply<false>(scores, own.start, key, head, own);
    softmax.add(scores, shared.mixed, key, own);
    __syncthreads();
  }
  softmax.finish(out, remainder, log_sums, column, own);
}

template <class Change>
DEVICE void differentiate_queries_in_parts(real* dq, BY_QUERIES_PARAMETERS, const Change& change, const Attention& own) {
  auto& shared = *static_cast<WideMemory<Change::COLUMNS>*>(shared_memory());
  const int head = own.own_head, kv_head = head / own.group_size(), column = blockIdx.y * Change::COLUMNS;
  const ByQueries softmax(BY_QUERIES_ARGUMENTS, own);
  Fragments<Change::COLUMNS> sums{};
  for (int key = own.start_of_keys(own.start); key < own.end_of_keys(own.start + TILE - 1); key += TILE) {
    fetch(shared.mixed, own.key_head(own.k, kv_head).from(column), key);
    Fragments<TILE> scores = shared.cross(own.query_head(own.q, head), own.start, own.key_head(own.k, kv_head), key);
    Fragments<TILE> grads = shared.cross(own.output_head(dy_rows, head), own.start, own.value_head(own.v, kv_head), key);
    change.template apply<false>(scores, own.start, key, head, own);
    softmax.differentiate(grads, scores, key, own);
    change.gather(grads, key, &shared.a, own);
    EACH_HELD(group, i, TILE) grads.at[group][i] *= change.slope(scores.at[group][i], own);
    add_mixed_rows(sums, grads, shared.mixed);
    __syncthreads();
  }
  write_tile(own.query_head(dq, head).from(column), own.start, sums, own.scale);
}

// The first blocks make the columns of `dk`, and the others those of `dv`.
template <class Change>
DEVICE void differentiate_keys_in_parts(real* dk, real* dv, const real* dy, const float* log_sums, const float* means,
                                        int parts, const Change& change, const Attention& own) {
  auto& shared = *static_cast<WideMemory<Change::COLUMNS>*>(shared_memory());
  const int size = own.heads / parts, kv_head = own.own_head * size / own.group_size();
  const int key_blocks = (own.head_dim + Change::COLUMNS - 1) / Change::COLUMNS;
  const bool is_for_keys = static_cast<int>(blockIdx.y) < key_blocks;
  const int column = (is_for_keys ? blockIdx.y : blockIdx.y - key_blocks) * Change::COLUMNS;
  Fragments<Change::COLUMNS> sums{};
  for (int head = own.own_head * size; head < (own.own_head + 1) * size; ++head) {
    for (int query = own.start_of_queries(own.start); query < own.end_of_queries(own.start + TILE - 1); query += TILE) {
      fetch(shared.mixed, (is_for_keys ? own.query_head(own.q, head) : own.output_head(dy, head)).from(column), query);
      QueryFacts::fetch(shared.facts, log_sums, means, query, head, own);
      Fragments<TILE> scores = shared.cross(own.key_head(own.k, kv_head), own.start, own.query_head(own.q, head), query);
      Fragments<TILE> grads{};
      if (is_for_keys) grads = shared.cross(own.value_head(own.v, kv_head), own.start, own.output_head(dy, head), query);
      change.template apply<true>(scores, query, own.start, head, own);
      own.finish_scores<true>(scores, query, own.start);
      EACH_HELD(group, i, TILE) {
        float &weight = scores.at[group][i], &grad = grads.at[group][i];
        const float slope = change.slope(weight, own);
        shared.facts[held_column(group, i)].differentiate(weight, grad, own.start + held_row(i / 2), own);
        if (is_for_keys) weight = grad * slope;
      }
      add_mixed_rows(sums, scores, shared.mixed);
      __syncthreads();
    }
  }
  const auto result = own.own_part(is_for_keys ? dk : dv, parts, is_for_keys ? own.head_dim : own.value_dim);
  write_tile(result.from(column), own.start, sums, is_for_keys ? own.scale : 1);
}

#ifdef WITH_TENSOR_CORES
#define WIDE_THREADS TILE_THREADS
#else
#define WIDE_THREADS UNCROWDED(TILE_THREADS)
#endif

#define WIDE_KERNELS(FORM, CHANGE, ...)                                                                            \
  KERNEL(attend_##FORM, WIDE_THREADS, real* out, real* remainder, float* log_sums, __VA_ARGS__) {                  \
    attend_in_parts(out, remainder, log_sums, CHANGE, ATTENTION_FOR(heads));                                       \
  }                                                                                                                \
  KERNEL(differentiate_queries_##FORM, WIDE_THREADS, real* dq, BY_QUERIES_PARAMETERS, __VA_ARGS__) {               \
    differentiate_queries_in_parts(dq, BY_QUERIES_ARGUMENTS, CHANGE, ATTENTION_FOR(heads));                        \
  }                                                                                                                \
  KERNEL(differentiate_keys_##FORM, WIDE_THREADS, real* dk, real* dv, const real* dy, const float* log_sums,       \
         const float* means, int parts, __VA_ARGS__) {                                                             \
    differentiate_keys_in_parts(dk, dv, dy, log_sums, means, parts, CHANGE, ATTENTION_FOR(parts));                 \
  }

WIDE_KERNELS(wide, SoftCap{}, ATTENTION_PARAMETERS)
WIDE_KERNELS(biased, (Bias{bias, partial_sums, distances}), BIAS_PARAMETERS, ATTENTION_PARAMETERS)
