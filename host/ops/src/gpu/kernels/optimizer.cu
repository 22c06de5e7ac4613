// The gradient's norm, and clipping with AdamW in one pass over memory.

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
