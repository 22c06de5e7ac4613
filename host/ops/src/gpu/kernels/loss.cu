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

// The next logits of a row of `count`, after any soft-cap. Those beyond its end are minus infinity.
DEVICE Pack capped_logits(const float* row, int column, int count, float softcap) {
  Pack pack = load(row + column, count - column, -infinity());
  if (softcap != 0) EACH(i) if (column + i < count) pack.at[i] = softcapped(pack.at[i], softcap).value;
  return pack;
}

// The same beside the divergence from a teacher, whose rows have only `known` logits.
KERNEL(distil, 1024, float* losses, real* dlogits, const float* logits, const unsigned* labels,
       const float* weights, int vocab, int stride, float softcap, float smoothing, float weight,
       float* divergences, const float* teachers_logits, int known, float teachers_softcap,
       float temperature, float share) {
  const count start = static_cast<count>(blockIdx.x) * stride;
  const float *row = logits + start, *their_row = teachers_logits + start;
  const int label = labels[blockIdx.x], first = threadIdx.x * PACK, step = blockDim.x * PACK;
  const float on_label = 1 - smoothing, spread = smoothing / vocab, cooling = 1 / temperature;

  float our_max = -infinity(), their_max = -infinity();
  for (int column = first; column < vocab; column += step) {
    const Pack ours = capped_logits(row, column, vocab, softcap);
    const Pack theirs = capped_logits(their_row, column, known, teachers_softcap);
    EACH(i) our_max = fmaxf(our_max, ours.at[i]);
    EACH(i) their_max = fmaxf(their_max, theirs.at[i]);
  }
  our_max = block_max(our_max);
  their_max = block_max(their_max);

  float sum = 0, expected = 0, our_sum = 0, their_sum = 0, gap = 0;
  for (int column = first; column < vocab; column += step) {
    const Pack ours = capped_logits(row, column, vocab, softcap);
    const Pack theirs = capped_logits(their_row, column, known, teachers_softcap);
    EACH(i) if (column + i < vocab) {
      const float our = ours.at[i] - our_max, their = theirs.at[i] - their_max;
      sum += fast_exp(our);
      expected += our * (column + i == label ? on_label + spread : spread);
      our_sum += fast_exp(cooling * our);
      their_sum += fast_exp(cooling * their);
      if (column + i < known) gap += fast_exp(cooling * their) * (their - our);
    }
  }
  sum = block_sum(sum);
  expected = block_sum(expected);
  our_sum = block_sum(our_sum);
  their_sum = block_sum(their_sum);
  gap = block_sum(gap);
  if (threadIdx.x == 0) {
    losses[blockIdx.x] = logf(sum) - expected;
    divergences[blockIdx.x] = temperature * (gap / their_sum + temperature * logf(our_sum / their_sum));
  }
  if (!dlogits) return;

  if (weights) weight *= weights[blockIdx.x];
  const float inverse = 1 / sum, our_factor = temperature / our_sum, their_factor = temperature / their_sum;
  for (int column = first; column < vocab; column += step) {
    Pack pack = load(row + column, vocab - column);
    const Pack theirs = capped_logits(their_row, column, known, teachers_softcap);
    EACH(i) {
      const Curve logit = softcap != 0 ? softcapped(pack.at[i], softcap) : Curve{pack.at[i], 1};
      const float our = logit.value - our_max, their = theirs.at[i] - their_max;
      const float plain = fast_exp(our) * inverse - (column + i == label ? on_label + spread : spread);
      const float taught = fast_exp(cooling * our) * our_factor - fast_exp(cooling * their) * their_factor;
      pack.at[i] = ((1 - share) * plain + share * taught) * weight * logit.slope;
    }
    store(dlogits + start + column, vocab - column, pack);
  }
}
