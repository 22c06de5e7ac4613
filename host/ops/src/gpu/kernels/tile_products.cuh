// The two products of attention's tiles: in bf16 on tensor cores, and in f32 without them.
#pragma once

#include "tiles.cuh"

#ifdef WITH_TENSOR_CORES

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

#else

// Of the rows, only the first `width` numbers count.
template <int WIDTH>
DEVICE Fragments<TILE> cross_rows(const Tile<WIDTH>& a, const Tile<WIDTH>& b, Fragments<TILE> dots, int width) {
  _Pragma("unroll 1") for (int column = 0; column < min(WIDTH, width); column += COPIED) {
    const auto four = [&](const Tile<WIDTH>& tile, int row) { return *reinterpret_cast<const float4*>(&tile.at[row][column]); };
    EACH_HELD(group, i, TILE) {
      const float4 left = four(a, held_row(i / 2)), right = four(b, held_column(group, i));
      float& dot = dots.at[group][i];
      dot = fmaf(left.w, right.w, fmaf(left.z, right.z, fmaf(left.y, right.y, fmaf(left.x, right.x, dot))));
    }
  }
  return dots;
}

// The four lanes that hold a row of weights pass them round.
template <int WIDTH>
DEVICE void add_mixed_rows(Fragments<WIDTH>& sums, const Fragments<TILE>& weights, const Tile<WIDTH>& tile) {
  _Pragma("unroll 1") for (int apart = 0; apart < 4; ++apart) {
    EACH_HELD(source, j, TILE) {
      const float weight = __shfl_xor_sync(ALL_LANES, weights.at[source][j], apart);
      const float* row = tile.at[held_column(source, j) ^ 2 * apart];
      UNROLL for (int group = 0; group < WIDTH / 8; ++group) {
        const float2 pair = *reinterpret_cast<const float2*>(row + held_column(group, 0));
        float* own = sums.at[group] + j / 2 * 2;
        own[0] = fmaf(weight, pair.x, own[0]), own[1] = fmaf(weight, pair.y, own[1]);
      }
    }
  }
}

#endif
