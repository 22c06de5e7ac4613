// The causal depthwise convolution. A thread takes one pack. `weight` has a row of taps for each
// column, with the earliest first.

// Backward, a row gets the gradients of the later rows that mixed it in.
template <bool IS_BACKWARD>
DEVICE void mix_rows(real* out, const real* x, const real* weight, const real* bias, const unsigned* positions,
                     count rows, int width, int taps) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  const int left = width - column;
  Pack sum = load_or(0, bias, column, left);
  for (int apart = 0; apart < taps; ++apart) {
    const count other = IS_BACKWARD ? row + apart : row - apart;
    if (other >= rows || positions[IS_BACKWARD ? other : row] < static_cast<unsigned>(apart)) break;
    const Pack pack = load(x + other * width + column, left);
    EACH(i) if (i < left) sum.at[i] += pack.at[i] * widen(weight[(column + i) * taps + taps - 1 - apart]);
  }
  store(out + row * width + column, left, sum);
}

#define CONVOLUTION_KERNEL(name, IS_BACKWARD)                                                     \
  KERNEL(name, 256, real* out, const real* x, const real* weight, const real* bias,               \
         const unsigned* positions, count rows, int width, int taps) {                            \
    mix_rows<IS_BACKWARD>(out, x, weight, bias, positions, rows, width, taps);                    \
  }

CONVOLUTION_KERNEL(convolve, false)
CONVOLUTION_KERNEL(convolve_back, true)

// The weight's gradient from each slice of the rows. A thread takes one tap of one slice.
KERNEL(sum_taps, 256, float* sums, const real* dy, const real* x, const unsigned* positions, count rows,
       int width, int taps, int slices) {
  const auto [task, column] = place_in_rows(width);
  const count slice = task / taps;
  if (slice >= slices) return;
  const int tap = task % taps, back = taps - 1 - tap, left = width - column;
  Pack sum{};
  for (count row = slice; row < rows; row += slices) {
    if (positions[row] < static_cast<unsigned>(back)) continue;
    const Pack grad = load(dy + row * width + column, left), pack = load(x + (row - back) * width + column, left);
    EACH(i) sum.at[i] += grad.at[i] * pack.at[i];
  }
  EACH(i) if (i < left) sums[(slice * width + column + i) * taps + tap] = sum.at[i];
}
