// Which experts each row goes to, as `experts/routing.rs` chooses them. A warp takes one row, and
// each lane only reads the scores that it wrote.

#ifdef WITH_TENSOR_CORES

constexpr float LEAST_SUM = 1e-20f;

#define EACH_EXPERT(expert) for (int expert = lane_number(); expert < experts; expert += WARP)

// A row of `logits` goes on with the learned scales, if it has any.
#define ROUTING_PARAMETERS \
  const real *logits, count rows, int experts, int top_k, int is_sigmoid, int renormalizes, int has_scales, float scale

// Goes through numbers from the highest. Of equal ones, the first comes first.
struct Ranking {
  float merit = infinity();
  int place = -1;

  // `merit_of` gives those of the places from 0 up to `end`.
  template <class Merit>
  DEVICE void advance(int end, Merit merit_of) {
    float best = -infinity();
    int first = end;
    for (int own = lane_number(); own < end; own += WARP) {
      // A NaN comes last, so that the choices are always distinct.
      const float candidate = fmaxf(merit_of(own), -infinity());
      const bool is_left = candidate < merit || (candidate == merit && own > place);
      if (is_left && (candidate > best || first == end)) best = candidate, first = own;
    }
    merit = lanes_max(best);
    place = static_cast<int>(-lanes_max(static_cast<float>(best == merit ? -first : -end)));
  }
};

// The score of a place, for all lanes.
DEVICE float shared_score(const float* scores, int place) {
  return lanes_sum(place % WARP == lane_number() ? scores[place] : 0);
}

KERNEL(route, UNCROWDED(256), float* scores, float* probabilities, unsigned* chosen, float* weights, const float* choice_bias,
       int groups, int kept_groups, int ranked_by, ROUTING_PARAMETERS) {
  const count row = thread_number() / WARP;
  if (row >= rows) return;
  logits += row * experts * (1 + has_scales);
  scores += row * experts, probabilities += row * experts, chosen += row * top_k, weights += row * top_k;

  float most = -infinity(), sum = 0;
  EACH_EXPERT(expert) most = fmaxf(most, widen(logits[expert]));
  most = lanes_max(most);
  EACH_EXPERT(expert) {
    const float logit = widen(logits[expert]);
    sum += scores[expert] = is_sigmoid ? sigmoid(logit).value : fast_exp(logit - most);
  }
  sum = lanes_sum(sum) + LEAST_SUM;
  EACH_EXPERT(expert) {
    probabilities[expert] = scores[expert] / sum;
    if (!is_sigmoid) scores[expert] = probabilities[expert];
  }
  const auto merit = [&](int expert) { return scores[expert] + (choice_bias ? choice_bias[expert] : 0); };

  // Lane g holds the merit of group g.
  const int size = groups ? experts / groups : experts;
  float of_group = 0;
  for (int group = 0; group < groups; ++group) {
    Ranking within;
    for (int rank = 0; rank < ranked_by; ++rank) {
      within.advance(experts, [&](int expert) { return expert / size == group ? merit(expert) : -infinity(); });
      if (lane_number() == group) of_group += within.merit;
    }
  }
  unsigned allowed = groups ? 0 : 1;
  Ranking among_groups, ranking;
  for (int rank = 0; rank < kept_groups; ++rank) {
    among_groups.advance(groups, [&](int) { return of_group; });
    allowed |= 1u << among_groups.place;
  }

  float divisor = renormalizes ? LEAST_SUM : 1;
  for (int choice = 0; choice < top_k; ++choice) {
    ranking.advance(experts, [&](int expert) { return allowed >> (expert / size) & 1 ? merit(expert) : -infinity(); });
    const float score = shared_score(scores, ranking.place);
    if (renormalizes) divisor += score;
    if (lane_number() != 0) continue;
    chosen[choice] = ranking.place;
    weights[choice] = score * scale * (has_scales ? widen(logits[experts + ranking.place]) : 1);
  }
  for (int choice = 0; choice < top_k && lane_number() == 0; ++choice) weights[choice] /= divisor;
}

// A block places one expert's choices, and each thread looks through one run of all choices. It
// takes two words of shared memory for each thread.
KERNEL(sort_choices, 256, unsigned* slots, unsigned* rows, unsigned* starts, const unsigned* chosen, int choices,
       int top_k) {
  unsigned* counts = static_cast<unsigned*>(shared_memory());
  const int run = (choices + blockDim.x - 1) / blockDim.x, first = threadIdx.x * run, end = min(choices, first + run);
  unsigned earlier = 0, own = 0;
  for (int choice = first; choice < end; ++choice) {
    earlier += chosen[choice] < blockIdx.x;
    own += chosen[choice] == blockIdx.x;
  }
  counts[2 * threadIdx.x] = earlier, counts[2 * threadIdx.x + 1] = own;
  __syncthreads();
  unsigned slot = 0;
  for (unsigned other = 0; other < blockDim.x; ++other) slot += counts[2 * other] + (other < threadIdx.x ? counts[2 * other + 1] : 0);
  if (threadIdx.x == 0) starts[blockIdx.x] = slot;
  if ((threadIdx.x | blockIdx.x) == 0) starts[gridDim.x] = choices;
  for (int choice = first; choice < end; ++choice) {
    if (chosen[choice] != blockIdx.x) continue;
    slots[choice] = slot;
    rows[slot++] = choice / top_k;
  }
}

// A warp takes one expert in one sequence.
KERNEL(tally, 256, float* sums, const float* probabilities, const unsigned* chosen, const unsigned* starts, count places,
       int experts, int top_k) {
  const count place = thread_number() / WARP;
  if (place >= places) return;
  const unsigned expert = place % experts, sequence = place / experts;
  float selections = 0, probability = 0;
  for (count row = starts[sequence] + lane_number(); row < starts[sequence + 1]; row += WARP) {
    probability += probabilities[row * experts + expert];
    for (int choice = 0; choice < top_k; ++choice) selections += chosen[row * top_k + choice] == expert;
  }
  selections = lanes_sum(selections), probability = lanes_sum(probability);
  if (lane_number() == 0) sums[2 * place] = selections, sums[2 * place + 1] = probability;
}

// `tallies` is null without a balancing loss.
KERNEL(route_backward, 256, real* dlogits, const float* dweights, const float* scores, const float* probabilities,
       const unsigned* chosen, const float* tallies, const float* factors, const unsigned* sequences, ROUTING_PARAMETERS) {
  const count row = thread_number() / WARP;
  if (row >= rows) return;
  logits += row * experts * (1 + has_scales), dlogits += row * experts * (1 + has_scales);
  scores += row * experts, probabilities += row * experts, chosen += row * top_k, dweights += row * top_k;
  const auto factor = [&](int expert) { return scale * (has_scales ? widen(logits[experts + expert]) : 1); };
  const auto dprobability = [&](int expert) {
    return tallies ? factors[sequences[row]] * tallies[2 * (static_cast<count>(sequences[row]) * experts + expert)] : 0;
  };

  float divisor = LEAST_SUM, along = 0;
  for (int choice = 0; choice < top_k; ++choice) {
    divisor += scores[chosen[choice]];
    along += dweights[choice] * factor(chosen[choice]) * scores[chosen[choice]];
  }
  divisor = renormalizes ? divisor : 1;
  // What a softmax's backward pass subtracts. Shares that sum to 1 add nothing to it.
  float mean = 0;
  EACH_EXPERT(expert) mean += dprobability(expert) * probabilities[expert];
  mean = lanes_sum(mean) + (is_sigmoid || renormalizes ? 0 : along);
  along = renormalizes ? along / divisor : 0;

  EACH_EXPERT(expert) {
    const float score = scores[expert];
    float dscore = 0, dscale = 0;
    for (int choice = 0; choice < top_k; ++choice) {
      if (chosen[choice] != static_cast<unsigned>(expert)) continue;
      dscore = (dweights[choice] * factor(expert) - along) / divisor;
      dscale = dweights[choice] * score / divisor * scale;
    }
    const float grad = dscore * score + probabilities[expert] * (dprobability(expert) - mean);
    assign(dlogits[expert], is_sigmoid ? grad * (1 - score) : grad);
    if (has_scales) assign(dlogits[experts + expert], dscale);
  }
}

// A thread takes one pack of one choice. Each expert has its own site.
KERNEL(drop_out_slots, 256, real* out, const real* sorted, const unsigned* slots, const unsigned* experts, const Key* sites,
       count choices, int width, int top_k, DROPOUT_PARAMETERS) {
  const auto [choice, column] = place_in_rows(width);
  if (choice >= choices) return;
  site = sites[experts[choice]];
  const Dropout dropout{DROPOUT_ARGUMENTS};
  const Key mask = dropout.mask(choice / top_k, 0);
  const count start = static_cast<count>(slots[choice]) * width + column;
  Pack pack = load(sorted + start, width - column);
  EACH(i) pack.at[i] *= dropout.factor(mask, column + i);
  store(out + start, width - column, pack);
}

// A thread takes one pack. Without `weights`, they are 1.
KERNEL(combine, 256, real* out, const real* sorted, const unsigned* slots, const float* weights, count rows, int width,
       int top_k) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  Pack sum{};
  for (count choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
    const Pack part = load(sorted + static_cast<count>(slots[choice]) * width + column, width - column);
    const float weight = weights ? weights[choice] : 1;
    EACH(i) sum.at[i] += weight * part.at[i];
  }
  store(out + row * width + column, width - column, sum);
}

// A warp takes one choice.
KERNEL(combine_backward, 256, real* dsorted, float* dweights, const real* dy, const real* sorted, const unsigned* slots,
       const float* weights, count choices, int width, int top_k) {
  const count choice = thread_number() / WARP;
  if (choice >= choices) return;
  const count own = static_cast<count>(slots[choice]) * width;
  float sum = 0;
  for (int column = lane_number() * PACK; column < width; column += WARP * PACK) {
    Pack grad = load(dy + choice / top_k * width + column, width - column);
    const Pack value = load(sorted + own + column, width - column);
    EACH(i) sum += grad.at[i] * value.at[i], grad.at[i] *= weights[choice];
    store(dsorted + own + column, width - column, grad);
  }
  sum = lanes_sum(sum);
  if (lane_number() == 0) dweights[choice] = sum;
}

#endif
