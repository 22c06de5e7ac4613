// Decodes 4-bit matrices, whose parts start at the words that `graph/nf4.rs` gives.

// A thread takes one word of codes, of the matrix that `blockIdx.y` counts. A `nested` of 0 stands for plain scales.
KERNEL(dequantize, 256, real* out, const unsigned* words, count stride, count numbers, count codes, count scales,
       count nested) {
  constexpr int BLOCK = 64, NESTED_BLOCK = 256;
  const count start = thread_number() * PACK, left = numbers - start, block = start / BLOCK;
  if (left <= 0) return;
  out += blockIdx.y * numbers, words += blockIdx.y * stride;
  const float* floats = reinterpret_cast<const float*>(words);

  float scale;
  if (nested == 0) {
    scale = floats[scales + block];
  } else {
    const unsigned byte = words[scales + block / 4] >> 8 * (block % 4) & 255;
    // Unfused, so that it rounds as on the CPU.
    const float product = __fmul_rn(floats[nested + 1 + byte], floats[nested + 257 + block / NESTED_BLOCK]);
    scale = __fadd_rn(product, floats[nested]);
  }
  const unsigned word = words[codes + thread_number()];
  Pack pack;
  EACH(i) pack.at[i] = floats[word >> 4 * (i ^ 1) & 15] * scale;
  store(out + start, left, pack);
}
