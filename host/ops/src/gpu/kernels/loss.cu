// Cross-entropy, with a block for each row of logits.
//
// The logits are in f32: a pretrained model's reach 100, where bf16 would be off by a quarter.

// A `softcap` of 0 stands for none.
KERNEL(cross_entropy, 1024, float* losses, real* dlogits, const float* logits, const unsigned* labels,
       const float* weights, int vocab, int stride, float softcap, float smoothing, float weight) {
  const count start = static_cast<count>(blockIdx.x) * stride;
  const float* row = logits + start;
  const int label = labels[blockIdx.x], first = threadIdx.x * PACK, step = blockDim.x * PACK;
  const float on_label = 1 - smoothing, spread = smoothing / vocab;

  float own_max = -infinity(), own_sum = 0, own_expected = 0;
  for (int column = first; column < vocab; column += step) {
    Pack pack = load(row + column, vocab - column, -infinity());
    if (softcap != 0) EACH(i) if (column + i < vocab) pack.at[i] = softcapped(pack.at[i], softcap).value;
    const float earlier_max = own_max;
    EACH(i) own_max = fmaxf(own_max, pack.at[i]);
    own_sum *= fast_exp(earlier_max - own_max);
    EACH(i) if (column + i < vocab) {
      own_sum += fast_exp(pack.at[i] - own_max);
      own_expected += pack.at[i] * (column + i == label ? on_label + spread : spread);
    }
  }
  const float most = block_max(own_max);
  const float sum = block_sum(own_sum * fast_exp(own_max - most));
  const float expected = block_sum(own_expected);
  if (threadIdx.x == 0) losses[blockIdx.x] = most - expected + logf(sum);
  if (!dlogits) return;

  if (weights) weight *= weights[blockIdx.x];
  const float share = 1 / sum;
  for (int column = first; column < vocab; column += step) {
    Pack pack = load(row + column, vocab - column);
    EACH(i) {
      const float target = column + i == label ? on_label + spread : spread;
      const Curve logit = softcap != 0 ? softcapped(pack.at[i], softcap) : Curve{pack.at[i], 1};
      pack.at[i] = (fast_exp(logit.value - most) * share - target) * weight * logit.slope;
    }
    store(dlogits + start + column, vocab - column, pack);
  }
}
