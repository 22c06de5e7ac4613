// `kernels/hardware.cuh` and CUDA's own functions, as the PTX manual defines them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "threads.h"

#define DEVICE inline
#define UNROLL

using std::max;
using std::min;

// Bytes that are NaN both as f32 and as bf16, for memory whose content is not defined.
constexpr int POISON = 0xff;

inline char* shared_start;
inline size_t shared_bytes;

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline void* shared_memory() { return shared_start; }
inline void __syncthreads() { threads::pause(threads::State::AtBarrier); }

inline unsigned round_pair(float low, float high) {
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline float __shfl_xor_sync(unsigned, float x, int apart) {
  threads::own_lane().sums[0] = x;
  threads::own_lane().words[0] = apart;
  threads::join_warp_op([](threads::Lane* lanes) {
    for (unsigned lane = 0; lane < 32; ++lane) lanes[lane].sums[1] = lanes[lane ^ lanes[lane].words[0]].sums[0];
  });
  return threads::own_lane().sums[1];
}

inline void require_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) fail("an address is not aligned to 16 bytes");
}

inline void require_shared(const void* pointer) {
  require_aligned(pointer);
  if (pointer < shared_start || pointer >= shared_start + shared_bytes) fail("an address is not in shared memory");
}

struct Copy {
  void* target;
  const void* source;
};
inline std::vector<Copy> copies[threads::MAX_THREADS];

// The worst that hardware may do: the old bytes go at once, and the new ones come at the last moment.
inline void copy_async(void* target, const void* source, bool is_valid) {
  require_shared(target);
  require_aligned(source);
  std::memset(target, POISON, 16);
  copies[threadIdx.x].push_back({target, is_valid ? source : nullptr});
}

inline void wait_for_copies() {
  for (const auto [target, source] : copies[threadIdx.x]) {
    source ? std::memcpy(target, source, 16) : std::memset(target, 0, 16);
  }
  copies[threadIdx.x].clear();
}

// A lane gets two neighbours of row lane / 4 of each matrix, or of its transpose.
template <bool IS_TRANSPOSED>
void load_four_matrices(unsigned (&to)[4], const void* row) {
  require_shared(row);
  threads::own_lane().row = row;
  threads::join_warp_op([](threads::Lane* lanes) {
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](unsigned row, unsigned column) -> unsigned {
        if (IS_TRANSPOSED) std::swap(row, column);
        return static_cast<const uint16_t*>(lanes[8 * matrix + row].row)[column];
      };
      for (unsigned lane = 0; lane < 32; ++lane) {
        lanes[lane].words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
  std::copy_n(threads::own_lane().words, 4, to);
}

inline void load_matrices(unsigned (&to)[4], const void* row) { load_four_matrices<false>(to, row); }
inline void load_matrices_transposed(unsigned (&to)[4], const void* row) { load_four_matrices<true>(to, row); }

// The fragments of mma.m16n8k16. It touches only the emulator's own memory.
__attribute__((no_sanitize("address", "undefined"))) inline void multiply_fragments(threads::Lane* lanes) {
  float a[16][16], b[16][8];
  for (unsigned lane = 0; lane < 32; ++lane) {
    const unsigned group = lane / 4, pair = lane % 4 * 2;
    const auto element = [&](unsigned i) { return __uint_as_float(lanes[lane].words[i / 2] >> i % 2 * 16 << 16); };
    for (unsigned i = 0; i < 8; ++i) a[group + (i & 2 ? 8 : 0)][pair + i % 2 + (i >= 4 ? 8 : 0)] = element(i);
    for (unsigned i = 0; i < 4; ++i) b[pair + i % 2 + (i >= 2 ? 8 : 0)][group] = element(8 + i);
  }
  for (unsigned lane = 0; lane < 32; ++lane) {
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = lane / 4 + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + i % 2;
      for (unsigned k = 0; k < 16; ++k) lanes[lane].sums[i] += a[row][k] * b[k][column];
    }
  }
}

inline void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  threads::own_lane() = {{a[0], a[1], a[2], a[3], b0, b1}, {sum[0], sum[1], sum[2], sum[3]}, nullptr};
  threads::join_warp_op(multiply_fragments);
  std::copy_n(threads::own_lane().sums, 4, sum);
}
