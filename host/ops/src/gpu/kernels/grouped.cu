// The products of all experts in one launch. A block makes 64 rows and 128 columns of a result, and
// loads the next tiles of the factors while it multiplies.

#include "tile_products.cuh"

#ifdef WITH_TENSOR_CORES

// Each expert's weight is `outputs` by `inputs`, and starts `stride` after the one before.
#define GROUPED_PARAMETERS const unsigned *starts, count stride, int experts, int outputs, int inputs

using Stages = Tile<TILE>[2][3];

// One expert's slots, and a tile's start among them.
struct Run {
  int expert, first, rows, start;

  template <class T>
  DEVICE Head<T> in(T* sorted, int width) const { return {sorted + static_cast<count>(first) * width, width, rows, width}; }
};

// The block's tile, counted over all experts. A spare block gets no rows.
DEVICE Run run_of_block(const unsigned* starts, int experts) {
  int tile = blockIdx.x;
  for (int expert = 0; expert < experts; ++expert) {
    const int rows = starts[expert + 1] - starts[expert], tiles = (rows + TILE - 1) / TILE;
    if (tile < tiles) return {expert, static_cast<int>(starts[expert]), rows, tile * TILE};
    tile -= tiles;
  }
  return {};
}

// `load` starts to fetch three tiles at some depth, and `multiply` takes the first with each of the others.
template <class Load, class Multiply>
DEVICE void sweep_depth(int depth, Load load, Multiply multiply) {
  auto& stages = *static_cast<Stages*>(shared_memory());
  load(stages[0], 0);
  for (int round = 0; round * TILE < depth; ++round) {
    finish_fetches();
    if ((round + 1) * TILE < depth) load(stages[(round + 1) % 2], (round + 1) * TILE);
    UNROLL for (int half = 0; half < 2; ++half) multiply(half, stages[round % 2][0], stages[round % 2][1 + half]);
  }
}

// Adds a b, or with TURNED aᵀ b.
template <bool TURNED>
DEVICE void add_product(Fragments<TILE>& sums, const Tile<TILE>& a, const Tile<TILE>& b) {
  const int lane = lane_number(), own = warp_number() * 16;
  UNROLL for (int depth = 0; depth < TILE; depth += 16) {
    unsigned left[4], right[4];
    if constexpr (TURNED) {
      load_matrices_transposed(left, &a.at[depth + lane / 16 * 8 + lane % 8][own + lane / 8 % 2 * 8]);
    } else {
      load_matrices(left, &a.at[own + lane % 16][depth + lane / 16 * 8]);
    }
    UNROLL for (int group = 0; group < TILE / 8; group += 2) {
      load_matrices_transposed(right, &b.at[depth + lane % 16][group * 8 + lane / 16 * 8]);
      multiply_add(sums.at[group], left, right[0], right[1]);
      multiply_add(sums.at[group + 1], left, right[2], right[3]);
    }
  }
}

// Columns beyond a matrix must not even be pointed at.
DEVICE void fetch_columns(Tile<TILE>& tile, const Head<const bf16>& whole, int row, int column) {
  fetch(tile, column < whole.width ? whole.from(column) : Head<const bf16>{whole.first, 0, 0, 0}, row);
}

KERNEL(grouped_linear, TILE_THREADS, bf16* out, const bf16* onto, const bf16* x, const bf16* weights, const bf16* biases,
       count bias_stride, GROUPED_PARAMETERS) {
  const Run run = run_of_block(starts, experts);
  if (run.rows == 0) return;
  const Head<const bf16> weight{weights + run.expert * stride, inputs, outputs, inputs};
  const int column = blockIdx.y * 2 * TILE;
  Fragments<TILE> sums[2] = {};
  const auto load = [&](Tile<TILE>(&tiles)[3], int depth) {
    fetch_columns(tiles[0], run.in(x, inputs), run.start, depth);
    UNROLL for (int half = 0; half < 2; ++half) fetch_columns(tiles[1 + half], weight, column + half * TILE, depth);
  };
  sweep_depth(inputs, load, [&](int half, const Tile<TILE>& a, const Tile<TILE>& b) { sums[half] = cross_rows(a, b, sums[half]); });
  UNROLL for (int half = 0; half < 2; ++half) {
    EACH_HELD(group, i, TILE) {
      const int row = run.start + held_row(i / 2), output = column + half * TILE + held_column(group, i);
      if (onto && row < run.rows && output < outputs) sums[half].at[group][i] += widen(run.in(onto, outputs).first[static_cast<count>(row) * outputs + output]);
      if (biases && output < outputs) sums[half].at[group][i] += widen(biases[run.expert * bias_stride + output]);
    }
    write_tile(run.in(out, outputs).from(column + half * TILE), run.start, sums[half]);
  }
}

KERNEL(grouped_input_grad, TILE_THREADS, bf16* dx, const bf16* dy, const bf16* weights, GROUPED_PARAMETERS) {
  const Run run = run_of_block(starts, experts);
  if (run.rows == 0) return;
  const Head<const bf16> weight{weights + run.expert * stride, inputs, outputs, inputs};
  const int column = blockIdx.y * 2 * TILE;
  Fragments<TILE> sums[2] = {};
  const auto load = [&](Tile<TILE>(&tiles)[3], int depth) {
    fetch_columns(tiles[0], run.in(dy, outputs), run.start, depth);
    UNROLL for (int half = 0; half < 2; ++half) fetch_columns(tiles[1 + half], weight, depth, column + half * TILE);
  };
  sweep_depth(outputs, load, [&](int half, const Tile<TILE>& a, const Tile<TILE>& b) { add_product<false>(sums[half], a, b); });
  UNROLL for (int half = 0; half < 2; ++half) write_tile(run.in(dx, inputs).from(column + half * TILE), run.start, sums[half]);
}

// `blockIdx.y` is the expert.
KERNEL(grouped_weight_grad, TILE_THREADS, float* grads, const bf16* dy, const bf16* x, GROUPED_PARAMETERS) {
  const int expert = blockIdx.y, across = (inputs + 2 * TILE - 1) / (2 * TILE);
  const Run run{expert, static_cast<int>(starts[expert]), static_cast<int>(starts[expert + 1] - starts[expert]), 0};
  if (run.rows == 0) return;
  const int row = blockIdx.x / across * TILE, column = blockIdx.x % across * 2 * TILE;
  Fragments<TILE> sums[2] = {};
  const auto load = [&](Tile<TILE>(&tiles)[3], int depth) {
    fetch_columns(tiles[0], run.in(dy, outputs), depth, row);
    UNROLL for (int half = 0; half < 2; ++half) fetch_columns(tiles[1 + half], run.in(x, inputs), depth, column + half * TILE);
  };
  sweep_depth(run.rows, load, [&](int half, const Tile<TILE>& a, const Tile<TILE>& b) { add_product<true>(sums[half], a, b); });
  UNROLL for (int half = 0; half < 2; ++half) {
    EACH_HELD(group, i, TILE) {
      const int output = row + held_row(i / 2), input = column + half * TILE + held_column(group, i);
      if (output < outputs && input < inputs) grads[expert * stride + static_cast<count>(output) * inputs + input] += sums[half].at[group][i];
    }
  }
}

// A thread takes one pack of one expert's.
KERNEL(grouped_bias_grad, 256, float* grads, const bf16* dy, const unsigned* starts, count stride, int experts, int width) {
  const auto [expert, column] = place_in_rows(width);
  if (expert >= experts) return;
  Pack sum = load(grads + expert * stride + column, width - column);
  for (count slot = starts[expert]; slot < starts[expert + 1]; ++slot) {
    const Pack part = load(dy + slot * width + column, width - column);
    EACH(i) sum.at[i] += part.at[i];
  }
  store(grads + expert * stride + column, width - column, sum);
}

#endif
