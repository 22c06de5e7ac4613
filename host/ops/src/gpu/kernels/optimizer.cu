// The gradient's norm, and the optimizers' passes over memory.

// Each block leaves one sum.
KERNEL(sum_squares, 256, float* sums, const float* x, count numbers) {
  const count step = static_cast<count>(gridDim.x) * blockDim.x * PACK;
  float sum = 0;
  for (count start = thread_number() * PACK; start < numbers; start += step) {
    const Pack pack = load(x + start, numbers - start);
    EACH(i) sum += pack.at[i] * pack.at[i];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL(move_gradient, 256, float* grad, float* part, count numbers) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  Pack sum = load(grad + start, left);
  const Pack other = load(part + start, left);
  EACH(i) sum.at[i] += other.at[i];
  store(grad + start, left, sum);
  store(part + start, left, Pack{});
}

KERNEL(adamw, 256, float* weights, float* grads, float* first_moments, float* second_moments,
       real* rounded, count numbers, float clip, float beta1, float rest1, float beta2, float rest2,
       float decay, float step_size, float unbias, float eps) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  const Pack grad = load(grads + start, left);
  Pack weight = load(weights + start, left);
  Pack first = load(first_moments + start, left), second = load(second_moments + start, left);
  EACH(i) {
    const float clipped = grad.at[i] * clip;
    first.at[i] = beta1 * first.at[i] + rest1 * clipped;
    second.at[i] = beta2 * second.at[i] + rest2 * clipped * clipped;
    weight.at[i] = weight.at[i] * decay - step_size * first.at[i] / (sqrtf(second.at[i]) * unbias + eps);
  }
  store(weights + start, left, weight);
  store(first_moments + start, left, first);
  store(second_moments + start, left, second);
  store(grads + start, left, Pack{});
  if (rounded) store(rounded + start, left, weight);
}

// As `byte_moments.rs` describes it. A warp takes a block, and `key` includes the first number's place.
KERNEL(adamw_8bit, 256, float* weights, float* grads, unsigned* first_codes, unsigned* second_codes,
       float* first_scales, float* second_scales, real* rounded, count numbers, unsigned key,
       float clip, float beta1, float rest1, float beta2, float rest2, float decay, float step_size,
       float unbias, float eps) {
  constexpr float FIRST_LEVELS = 127, SECOND_LEVELS = 255, LEAST_NORMAL = 1.17549435e-38f;
  const count start = thread_number() * PACK, left = numbers - start, block = thread_number() / WARP;
  if (block * WARP * PACK >= numbers) return;

  unsigned first_words[2] = {}, second_words[2] = {};
  UNROLL for (int word = 0; word < 2; ++word) if (4 * word < left) {
    first_words[word] = first_codes[start / 4 + word];
    second_words[word] = second_codes[start / 4 + word];
  }
  const Pack grad = load(grads + start, left);
  Pack weight = load(weights + start, left), first, second;
  float first_scale = 0, second_scale = 0;
  EACH(i) {
    const float a = (static_cast<int>(first_words[i / 4] << (24 - 8 * (i % 4))) >> 24) / FIRST_LEVELS;
    const float b = (second_words[i / 4] >> 8 * (i % 4) & 255) / SECOND_LEVELS;
    const float clipped = grad.at[i] * clip;
    first.at[i] = i < left ? beta1 * (a * fabsf(a) * first_scales[block]) + rest1 * clipped : 0;
    second.at[i] = i < left ? beta2 * (b * b * (b * b) * second_scales[block]) + rest2 * clipped * clipped : 0;
    weight.at[i] = weight.at[i] * decay - step_size * first.at[i] / (sqrtf(second.at[i]) * unbias + eps);
    first_scale = fmaxf(first_scale, fabsf(first.at[i]));
    second_scale = fmaxf(second_scale, second.at[i]);
  }
  store(weights + start, left, weight);
  store(grads + start, left, Pack{});
  if (rounded) store(rounded + start, left, weight);

  first_scale = lanes_max(first_scale);
  second_scale = lanes_max(second_scale);
  if (first_scale < LEAST_NORMAL) first_scale = 0;
  if (second_scale < LEAST_NORMAL) second_scale = 0;
  if (lane_number() == 0) {
    first_scales[block] = first_scale;
    second_scales[block] = second_scale;
  }
  const float first_inverse = first_scale > 0 ? 1 / first_scale : 0;
  const float second_inverse = second_scale > 0 ? 1 / second_scale : 0;
  UNROLL for (int word = 0; word < 2; ++word) first_words[word] = second_words[word] = 0;
  EACH(i) {
    unsigned hash = static_cast<unsigned>(start) + i + key;
    hash = (hash ^ hash >> 16) * 0x7feb352d;
    hash = (hash ^ hash >> 15) * 0x846ca68b;
    hash ^= hash >> 16;
    const float a = sqrtf(fabsf(first.at[i]) * first_inverse) * FIRST_LEVELS;
    const float b = sqrtf(sqrtf(second.at[i] * second_inverse)) * SECOND_LEVELS;
    const int size = static_cast<int>(fminf(a + (hash & 0xffff) / 65536.f, FIRST_LEVELS));
    const int code = static_cast<int>(fmaxf(fminf(b + (hash >> 16) / 65536.f, SECOND_LEVELS), b > 0));
    first_words[i / 4] |= static_cast<unsigned>((first.at[i] < 0 ? -size : size) & 255) << 8 * (i % 4);
    second_words[i / 4] |= static_cast<unsigned>(code) << 8 * (i % 4);
  }
  UNROLL for (int word = 0; word < 2; ++word) if (4 * word < left) {
    first_codes[start / 4 + word] = first_words[word];
    second_codes[start / 4 + word] = second_words[word];
  }
}

KERNEL(mix, 256, float* target, const float* other, count numbers, float own, float factor) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  Pack sum = load(target + start, left);
  const Pack term = load(other + start, left);
  EACH(i) sum.at[i] = own * sum.at[i] + factor * term.at[i];
  store(target + start, left, sum);
}

// Each warp adds up what `sum_squares` has left.
KERNEL(divide_by_norm, 256, float* out, const float* x, const float* sums, count numbers, int terms,
       float least) {
  float squares = 0;
  for (int term = lane_number(); term < terms; term += WARP) squares += sums[term];
  const float factor = 1 / fmaxf(sqrtf(lanes_sum(squares)), least);
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  Pack pack = load(x + start, left);
  EACH(i) pack.at[i] *= factor;
  store(out + start, left, pack);
}
