// Loading, storing and summing numbers. All arithmetic is in f32.
#pragma once

struct bf16 {
  unsigned short bits;
};
using real = REAL;
using count = long long;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
// A thread works on this many neighbouring numbers: 16 bytes of bf16.
constexpr int PACK = 8;
constexpr float LOG2_E = 1.4426950408889634f;

struct Pack {
  float at[PACK];
};
struct alignas(16) Words {
  unsigned at[4];
};

#define EACH(i) UNROLL for (int i = 0; i < PACK; ++i)

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }
DEVICE void assign(float& to, float x) { to = x; }
DEVICE void assign(bf16& to, float x) { to.bits = round_pair(x, 0) & 0xffff; }

DEVICE void load_aligned(Pack& pack, const float* from) {
  const Words* words = reinterpret_cast<const Words*>(from);
  const Words halves[2] = {words[0], words[1]};
  EACH(i) pack.at[i] = __uint_as_float(halves[i / 4].at[i % 4]);
}

DEVICE void load_aligned(Pack& pack, const bf16* from) {
  const Words words = *reinterpret_cast<const Words*>(from);
  EACH(i) pack.at[i] = __uint_as_float(i % 2 ? words.at[i / 2] & 0xffff0000 : words.at[i / 2] << 16);
}

DEVICE void store_aligned(float* to, const Pack& pack) {
  Words halves[2];
  EACH(i) halves[i / 4].at[i % 4] = __float_as_uint(pack.at[i]);
  reinterpret_cast<Words*>(to)[0] = halves[0];
  reinterpret_cast<Words*>(to)[1] = halves[1];
}

DEVICE void store_aligned(bf16* to, const Pack& pack) {
  Words words;
  UNROLL for (int i = 0; i < 4; ++i) words.at[i] = round_pair(pack.at[2 * i], pack.at[2 * i + 1]);
  *reinterpret_cast<Words*>(to) = words;
}

DEVICE bool is_whole_and_aligned(const void* pointer, count left) {
  return left >= PACK && reinterpret_cast<unsigned long long>(pointer) % 16 == 0;
}

// The next numbers, of which `left` exist. The others are `absent`.
template <class T>
DEVICE Pack load(const T* from, count left, float absent = 0) {
  Pack pack;
  if (is_whole_and_aligned(from, left)) {
    load_aligned(pack, from);
  } else {
    EACH(i) pack.at[i] = i < left ? widen(from[i]) : absent;
  }
  return pack;
}

// For an optional argument, which is null if it is not given.
template <class T>
DEVICE Pack load_or(float absent, const T* numbers, count start, count left) {
  if (numbers) return load(numbers + start, left);
  Pack pack;
  EACH(i) pack.at[i] = absent;
  return pack;
}

template <class T>
DEVICE void store(T* to, count left, const Pack& pack) {
  if (is_whole_and_aligned(to, left)) {
    store_aligned(to, pack);
  } else {
    EACH(i) if (i < left) assign(to[i], pack.at[i]);
  }
}

DEVICE count thread_number() { return static_cast<count>(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE int lane_number() { return threadIdx.x % WARP; }
DEVICE int warp_number() { return threadIdx.x / WARP; }

// Where a thread's pack lies, when each row starts a new pack.
struct Place {
  count row;
  int column;
};

DEVICE Place place_in_rows(int width) {
  const int packs = (width + PACK - 1) / PACK;
  return {thread_number() / packs, static_cast<int>(thread_number() % packs) * PACK};
}

// Adds up each run of `size` rows. A thread takes one pack of the result.
template <class T>
DEVICE void sum_runs(real* out, const T* x, count runs, int width, int size) {
  const auto [run, column] = place_in_rows(width);
  if (run >= runs) return;
  Pack sum{};
  for (count row = run * size; row < (run + 1) * size; ++row) {
    const Pack part = load(x + row * width + column, width - column);
    EACH(i) sum.at[i] += part.at[i];
  }
  store(out + run * width + column, width - column, sum);
}

// Over each group of LANES neighbouring lanes. All of them get the result.
template <int LANES = WARP>
DEVICE float lanes_sum(float x) {
  UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(ALL_LANES, x, apart);
  return x;
}

template <int LANES = WARP>
DEVICE float lanes_max(float x) {
  UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, apart));
  }
  return x;
}

// Gives lane i of every warp the value of warp i. It takes a float of shared memory for each warp.
DEVICE float from_each_warp(float x, float absent) {
  float* values = static_cast<float*>(shared_memory());
  __syncthreads();
  if (lane_number() == 0) values[warp_number()] = x;
  __syncthreads();
  return lane_number() < static_cast<int>(blockDim.x) / WARP ? values[lane_number()] : absent;
}

DEVICE float block_sum(float x) { return lanes_sum(from_each_warp(lanes_sum(x), 0)); }
DEVICE float block_max(float x) { return lanes_max(from_each_warp(lanes_max(x), -infinity())); }
