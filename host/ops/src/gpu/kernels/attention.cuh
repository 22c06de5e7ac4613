// What the kernels of flash attention share: their geometry, and the softmax of a tile.
//
// A block takes one tile of one head of one sequence. The backward pass is two kernels, one by
// queries and one by keys, so that no two blocks add to the same number.
#pragma once

#include "tile_products.cuh"

constexpr bool IS_ROUNDED = sizeof(real) < sizeof(float);

// `work` has five numbers for each tile: where its sequence's queries start and how many there
// are, the same for the keys, and its own first row within the sequence. A query sees the last
// `window` keys up to its own, or every key if `window` is 0. `reach` has two numbers for each query:
// how many rows before it and after it are in its block, all of which see each other's later keys.
// It and `sinks` may be null, and `softcap` 0.
#define ATTENTION_PARAMETERS                                                                       \
  const real *q, const real *k, const real *v, const real *sinks, const unsigned *work,            \
      const unsigned *reach, int heads, int kv_heads, int head_dim, int value_dim, int window,     \
      float scale, float softcap, DROPOUT_PARAMETERS
#define ATTENTION_FOR(launched_heads)                                                              \
  Attention(q, k, v, sinks, work, reach, heads, kv_heads, head_dim, value_dim, window, scale,      \
            softcap, DROPOUT_ARGUMENTS, launched_heads)

struct Attention {
  const real *q, *k, *v, *sinks;
  const unsigned* reach;
  int heads, kv_heads, head_dim, value_dim, window;
  float scale, softcap;
  Dropout dropout;
  int first_query, queries, first_key, keys, start;
  // Among the heads that the launch has blocks for.
  int own_head;

  DEVICE Attention(ATTENTION_PARAMETERS, int launched_heads)
      : q(q), k(k), v(v), sinks(sinks), reach(reach), heads(heads), kv_heads(kv_heads),
        head_dim(head_dim), value_dim(value_dim), window(window), scale(scale), softcap(softcap),
        dropout{DROPOUT_ARGUMENTS}, own_head(blockIdx.x % launched_heads) {
    const unsigned* own = work + blockIdx.x / launched_heads * 5;
    first_query = own[0], queries = own[1], first_key = own[2], keys = own[3], start = own[4];
  }

  template <class T>
  DEVICE static Head<T> head_in(T* numbers, int first_row, int rows, int head, int heads, int width) {
    const count stride = heads * width;
    return {numbers + first_row * stride + head * width, stride, rows, width};
  }

  template <class T>
  DEVICE Head<T> query_head(T* rows, int head) const { return head_in(rows, first_query, queries, head, heads, head_dim); }
  template <class T>
  DEVICE Head<T> output_head(T* rows, int head) const { return head_in(rows, first_query, queries, head, heads, value_dim); }
  template <class T>
  DEVICE Head<T> key_head(T* rows, int head) const { return head_in(rows, first_key, keys, head, kv_heads, head_dim); }
  template <class T>
  DEVICE Head<T> value_head(T* rows, int head) const { return head_in(rows, first_key, keys, head, kv_heads, value_dim); }

  // In a gradient that has `parts` heads for all query heads.
  DEVICE Head<real> own_part(real* rows, int parts, int width) const { return head_in(rows, first_key, keys, own_head, parts, width); }
  DEVICE int group_size() const { return heads / kv_heads; }

  // Where a number for each query and head is kept.
  DEVICE count slot(int query, int head) const { return static_cast<count>(first_query + query) * heads + head; }

  DEVICE Key mask(int query, int head) const {
    return dropout.row_keys && query < queries ? dropout.mask(first_query + query, head) : 0;
  }

  DEVICE int in_block(int query, bool after) const {
    return reach && query < queries ? reach[2 * (first_query + query) + after] : 0;
  }

  // The last query is at the position of the last key.
  DEVICE int after_own_key(int query) const { return min(keys, keys - queries + query + 1); }
  DEVICE int end_of_keys(int query) const { return window ? after_own_key(query) + in_block(query, true) : keys; }
  DEVICE int start_of_keys(int query) const { return window ? max(0, after_own_key(query) - window) : 0; }
  DEVICE int start_of_queries(int key) const {
    const int own = max(0, key - (keys - queries));
    return window ? own - in_block(own, false) : 0;
  }
  DEVICE int end_of_queries(int key) const { return window ? min(queries, key - (keys - queries) + window) : queries; }

  // Scales a tile's scores for powers of 2, and makes those of hidden keys minus infinity.
  template <bool ROWS_ARE_KEYS, int SPAN>
  DEVICE void finish_scores(Fragments<SPAN>& scores, int query_start, int key_start) const {
    EACH_HELD(group, i, SPAN) scores.at[group][i] *= scale * LOG2_E;
    if (key_start >= start_of_keys(query_start + TILE - 1) && key_start + TILE <= end_of_keys(query_start)) return;
    EACH_HELD(group, i, SPAN) {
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

// The forward pass of a tile's queries, as keys go by.
template <int WIDTH>
struct RunningSoftmax {
  Key masks[2];
  float most[2], sums[2];
  Fragments<WIDTH> mixed{};

  DEVICE RunningSoftmax(const Attention& own) {
    UNROLL for (int half = 0; half < 2; ++half) {
      masks[half] = own.mask(own.start + held_row(half), own.own_head);
      // Finite, so that a row which has seen no key yet gives no NaN.
      most[half] = own.sinks ? widen(own.sinks[own.own_head]) * LOG2_E : -1e30f;
      sums[half] = own.sinks && lane_number() % 4 == 0;
    }
  }

  // `weights` come as scores.
  DEVICE void add(Fragments<TILE>& weights, const Tile<WIDTH>& v, int key, const Attention& own) {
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

  // Writes the results from `column` on, and the base-2 logarithm of each softmax's denominator.
  //
  // `remainder` is what rounding took from `out`. Where one key has nearly all the weight, the
  // backward pass subtracts two nearly equal numbers, and without it only noise would be left.
  DEVICE void finish(real* out, real* remainder, float* log_sums, int column, const Attention& own) {
    const int head = own.own_head;
    UNROLL for (int half = 0; half < 2; ++half) {
      sums[half] = lanes_sum<4>(sums[half]);
      const int query = own.start + held_row(half);
      if (column == 0 && query < own.queries && lane_number() % 4 == 0) {
        log_sums[own.slot(query, head)] = most[half] + log2f(sums[half]);
      }
    }
    const float factors[2] = {own.dropout.kept_scale / sums[0], own.dropout.kept_scale / sums[1]};
    EACH_HELD(group, i, WIDTH) mixed.at[group][i] *= factors[i / 2];
    write_tile(own.output_head(out, head).from(column), own.start, mixed);
    EACH_HELD(group, i, WIDTH) {
      mixed.at[group][i] -= IS_ROUNDED ? __uint_as_float(round_pair(0, mixed.at[group][i])) : mixed.at[group][i];
    }
    write_tile(own.output_head(remainder, head).from(column), own.start, mixed);
  }
};

// `means` gets what the softmax's backward pass subtracts: dy · out.
#define BY_QUERIES_PARAMETERS \
  float *means, real *dsinks, const real *dy_rows, const real *out, const real *remainder, const float *log_sums
#define BY_QUERIES_ARGUMENTS means, dsinks, dy_rows, out, remainder, log_sums

// The softmax's backward pass, in a tile whose rows are queries.
struct ByQueries {
  Key masks[2];
  float log_sum[2], mean[2] = {};

  DEVICE ByQueries(BY_QUERIES_PARAMETERS, const Attention& own) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int query = own.start + held_row(half);
      const count slot = own.slot(query, own.own_head);
      const bool exists = query < own.queries;
      for (int column = lane_number() % 4 * PACK; exists && column < own.value_dim; column += 4 * PACK) {
        const count offset = slot * own.value_dim + column;
        const Pack grad = load(dy_rows + offset, PACK);
        const Pack coarse = load(out + offset, PACK), fine = load(remainder + offset, PACK);
        EACH(i) mean[half] += grad.at[i] * (coarse.at[i] + fine.at[i]);
      }
      mean[half] = lanes_sum<4>(mean[half]);
      log_sum[half] = exists ? log_sums[slot] : infinity();
      masks[half] = own.mask(query, own.own_head);
      if (!exists || lane_number() % 4 != 0 || blockIdx.y != 0) continue;
      means[slot] = mean[half];
      if (dsinks) assign(dsinks[slot], -fast_exp2(widen(own.sinks[own.own_head]) * LOG2_E - log_sum[half]) * mean[half]);
    }
  }

  // Turns the gradients of the weights into those of the scores.
  DEVICE void differentiate(Fragments<TILE>& grads, Fragments<TILE>& scores, int key, const Attention& own) const {
    own.finish_scores<false>(scores, own.start, key);
    own.drop(grads, masks, key);
    EACH_HELD(group, i, TILE) {
      const float probability = fast_exp2(scores.at[group][i] - log_sum[i / 2]);
      grads.at[group][i] = probability * (grads.at[group][i] * own.dropout.kept_scale - mean[i / 2]);
    }
  }
};

// The same for a tile whose rows are keys, with one of these in shared memory for each query.
struct alignas(16) QueryFacts {
  Key mask;
  float log_sum, mean;

  DEVICE static void fetch(QueryFacts* facts, const float* log_sums, const float* means, int query_start, int head,
                           const Attention& own) {
    if (threadIdx.x >= TILE) return;
    const int query = query_start + threadIdx.x;
    const count slot = own.slot(query, head);
    facts[threadIdx.x] = query < own.queries ? QueryFacts{own.mask(query, head), log_sums[slot], means[slot]}
                                             : QueryFacts{0, infinity(), 0};
  }

  // Turns a finished score into its weight, and that weight's gradient into the score's.
  DEVICE void differentiate(float& score, float& grad, int key, const Attention& own) const {
    const float kept = own.dropout.row_keys ? own.dropout.factor(mask, key) : 1;
    const float probability = fast_exp2(score - log_sum);
    score = probability * kept;
    grad = probability * (grad * kept - mean);
  }
};
