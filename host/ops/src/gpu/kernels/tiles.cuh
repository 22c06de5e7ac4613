// Tiles of 64 rows in shared memory, and their products on tensor cores.
//
// A block has four warps, and each computes 16 rows of a result. Of every 8 columns, a lane holds
// two neighbours in each of two rows that lie 8 apart.
#pragma once

constexpr int TILE = 64;
constexpr int TILE_THREADS = 4 * WARP;

// The spare pack spreads a column over the banks of shared memory.
template <int WIDTH>
struct Tile {
  bf16 at[TILE][WIDTH + PACK];
};

template <int COLUMNS>
struct Fragments {
  float at[COLUMNS / 8][4];
};

// Runs over what a lane holds of a result.
#define EACH_HELD(group, i, columns) \
  UNROLL for (int group = 0; group < (columns) / 8; ++group) UNROLL for (int i = 0; i < 4; ++i)

// `half` is i / 2: 0 for the upper of a lane's rows, and 1 for the lower.
DEVICE int held_row(int half) { return warp_number() * 16 + lane_number() / 4 + half * 8; }
DEVICE int held_column(int group, int i) { return group * 8 + lane_number() % 4 * 2 + i % 2; }

// One head of one sequence, in global memory.
template <class T>
struct Head {
  T* first;
  count stride;
  int rows, width;

  DEVICE Head from(int column) const { return {first + column, stride, rows, width - column}; }
};

// Starts to load the tile from row `start` on. What lies outside the head becomes zero.
template <int WIDTH>
DEVICE void fetch(Tile<WIDTH>& tile, const Head<const bf16>& head, int start) {
  constexpr int PACKS = WIDTH / PACK;
  // Unrolled further, the addresses would take registers that the widest heads lack.
  _Pragma("unroll 4") for (int round = 0; round < TILE * PACKS / TILE_THREADS; ++round) {
    const int number = round * TILE_THREADS + threadIdx.x;
    const int row = number / PACKS, column = number % PACKS * PACK;
    const bool is_inside = start + row < head.rows && column < head.width;
    const count offset = is_inside ? (start + row) * head.stride + column : 0;
    copy_async(&tile.at[row][column], head.first + offset, is_inside);
  }
}

// After this, all that was fetched has arrived, and all warps are done with what they read before.
DEVICE void finish_fetches() {
  wait_for_copies();
  __syncthreads();
}

// The product of each row of `a` with each of SPAN rows of `b` from `first` on, added to `dots`.
template <int WIDTH, int SPAN = TILE>
DEVICE Fragments<SPAN> cross_rows(const Tile<WIDTH>& a, const Tile<WIDTH>& b, Fragments<SPAN> dots = {}, int first = 0) {
  const int lane = lane_number();
  UNROLL for (int column = 0; column < WIDTH; column += 16) {
    unsigned left[4], right[4];
    load_matrices(left, &a.at[warp_number() * 16 + lane % 16][column + lane / 16 * 8]);
    UNROLL for (int group = 0; group < SPAN / 8; group += 2) {
      load_matrices(right, &b.at[first + group * 8 + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
      multiply_add(dots.at[group], left, right[0], right[1]);
      multiply_add(dots.at[group + 1], left, right[2], right[3]);
    }
  }
  return dots;
}

// Adds the rows of `tile` from `first` on, mixed by `weights`, which are rounded to bf16.
template <int WIDTH, int SPAN>
DEVICE void add_mixed_rows(Fragments<WIDTH>& sums, const Fragments<SPAN>& weights, const Tile<WIDTH>& tile, int first = 0) {
  const int lane = lane_number();
  UNROLL for (int row = 0; row < SPAN; row += 16) {
    unsigned left[4], right[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto& held = weights.at[row / 8 + i / 2];
      left[i] = round_pair(held[i % 2 * 2], held[i % 2 * 2 + 1]);
    }
    UNROLL for (int group = 0; group < WIDTH / 8; group += 2) {
      load_matrices_transposed(right, &tile.at[first + row + lane % 16][group * 8 + lane / 16 * 8]);
      multiply_add(sums.at[group], left, right[0], right[1]);
      multiply_add(sums.at[group + 1], left, right[2], right[3]);
    }
  }
}

// Writes the result from row `start` on.
template <int WIDTH>
DEVICE void write_tile(const Head<bf16>& head, int start, const Fragments<WIDTH>& result, float factor = 1) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = start + held_row(half);
    UNROLL for (int group = 0; group < WIDTH / 8; ++group) {
      if (row >= head.rows || group * 8 >= head.width) continue;
      const auto& held = result.at[group];
      *reinterpret_cast<unsigned*>(head.first + row * head.stride + held_column(group, 0)) =
          round_pair(held[2 * half] * factor, held[2 * half + 1] * factor);
    }
  }
}
