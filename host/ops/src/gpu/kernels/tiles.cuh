// Tiles of 64 rows in shared memory, and the results of their products in registers.
//
// A block has four warps, and each computes 16 rows of a result. Of every 8 columns, a lane holds
// two neighbours in each of two rows that lie 8 apart.
#pragma once

constexpr int TILE = 64;
constexpr int TILE_THREADS = 4 * WARP;
// The numbers of one asynchronous copy.
constexpr int COPIED = 16 / sizeof(real);

// The spare room spreads a column over the banks of shared memory.
template <int WIDTH>
struct Tile {
  real at[TILE][WIDTH + COPIED];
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
DEVICE void fetch(Tile<WIDTH>& tile, const Head<const real>& head, int start) {
  constexpr int COPIES = WIDTH / COPIED;
  // Unrolled further, the addresses would take registers that the widest heads lack.
  _Pragma("unroll 4") for (int round = 0; round < TILE * COPIES / TILE_THREADS; ++round) {
    const int number = round * TILE_THREADS + threadIdx.x;
    const int row = number / COPIES, column = number % COPIES * COPIED;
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

DEVICE void store_pair(bf16* to, float low, float high) { *reinterpret_cast<unsigned*>(to) = round_pair(low, high); }
DEVICE void store_pair(float* to, float low, float high) { *reinterpret_cast<float2*>(to) = {low, high}; }

// Writes the result from row `start` on.
template <int WIDTH>
DEVICE void write_tile(const Head<real>& head, int start, const Fragments<WIDTH>& result, float factor = 1) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = start + held_row(half);
    UNROLL for (int group = 0; group < WIDTH / 8; ++group) {
      if (row >= head.rows || group * 8 >= head.width) continue;
      const auto& held = result.at[group];
      store_pair(head.first + row * head.stride + held_column(group, 0), held[2 * half] * factor, held[2 * half + 1] * factor);
    }
  }
}
