// Activations, fused with the product of a gated MLP. A thread takes one pack.

enum Activation { GELU, GELU_TANH, QUICK_GELU, RELU, SILU, RELU2, SIGMOID, TANH, IDENTITY };

struct Curve {
  float value, slope;
};

DEVICE Curve sigmoid(float x) {
  const float value = __fdividef(1, 1 + fast_exp(-x));
  return {value, value * (1 - value)};
}

// cap tanh(x / cap).
DEVICE Curve softcapped(float x, float cap) {
  const Curve doubled = sigmoid(2 / cap * x);
  return {cap * (2 * doubled.value - 1), 4 * doubled.slope};
}

// x sigmoid(u), where `du` is the slope of u.
DEVICE Curve sigmoid_gated(float x, float u, float du) {
  const float gate = __fdividef(1, 1 + fast_exp(-u));
  return {x * gate, gate + x * gate * (1 - gate) * du};
}

DEVICE Curve curve(float x, int kind) {
  constexpr float ROOT_OF_2_OVER_PI = 0.7978845608028654f, CUBIC = 0.044715f;
  switch (kind) {
    case GELU: {
      const float gate = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
      return {x * gate, gate + x * fast_exp(-0.5f * x * x) * (0.5f * ROOT_OF_2_OVER_PI)};
    }
    case GELU_TANH:
      return sigmoid_gated(x, 2 * ROOT_OF_2_OVER_PI * x * (1 + CUBIC * x * x),
                           2 * ROOT_OF_2_OVER_PI * (1 + 3 * CUBIC * x * x));
    case QUICK_GELU:
      return sigmoid_gated(x, 1.702f * x, 1.702f);
    case RELU:
      return x <= 0 ? Curve{0, 0} : Curve{x, 1};
    case RELU2:
      return x <= 0 ? Curve{0, 0} : Curve{x * x, 2 * x};
    case SIGMOID:
      return sigmoid(x);
    case TANH:
      return softcapped(x, 1);
    case IDENTITY:
      return {x, 1};
    default:
      return sigmoid_gated(x, x, 1);
  }
}

// A `limit` other than 0 caps the input, and turns the factor into 1 plus its clamped self.
DEVICE Curve limited_curve(float x, int kind, float limit) {
  const bool is_capped = limit != 0 && x > limit;
  const Curve point = curve(is_capped ? limit : x, kind);
  return {point.value, is_capped ? 0 : point.slope};
}

DEVICE Curve limited_factor(float factor, float limit) {
  if (limit == 0) return {factor, 1};
  return factor > limit ? Curve{limit + 1, 0} : factor < -limit ? Curve{1 - limit, 0} : Curve{factor + 1, 1};
}

KERNEL(activate, 256, real* out, const real* x, const real* factor, count numbers, int kind, float limit) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  const Pack input = load(x + start, left);
  Pack result = load_or(1, factor, start, left);
  EACH(i) result.at[i] = limited_factor(result.at[i], limit).value * limited_curve(input.at[i], kind, limit).value;
  store(out + start, left, result);
}

KERNEL(activate_backward, 256, real* dx, real* dfactor, const real* dy, const real* x,
       const real* factor, count numbers, int kind, float limit) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  const Pack input = load(x + start, left);
  Pack of_factor = load(dy + start, left), of_x = load_or(1, factor, start, left);
  EACH(i) {
    const Curve point = limited_curve(input.at[i], kind, limit), other = limited_factor(of_x.at[i], limit);
    of_x.at[i] = other.value * (of_factor.at[i] * point.slope);
    of_factor.at[i] *= point.value * other.slope;
  }
  store(dx + start, left, of_x);
  if (dfactor) store(dfactor + start, left, of_factor);
}

// With `dy` it is the backward pass.
KERNEL(clamp_between, 256, real* out, const real* x, const real* dy, count numbers, float least, float most) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  const Pack input = load(x + start, left);
  Pack result = dy ? load(dy + start, left) : input;
  EACH(i) {
    if (input.at[i] < least) result.at[i] = dy ? 0 : least;
    if (input.at[i] > most) result.at[i] = dy ? 0 : most;
  }
  store(out + start, left, result);
}
