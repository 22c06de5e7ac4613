// Ops that move or turn the numbers of rows. A thread takes one pack.

KERNEL(add, 256, real* out, const real* a, const real* b, count numbers) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left <= 0) return;
  Pack sum = load(a + start, left);
  const Pack other = load(b + start, left);
  EACH(i) sum.at[i] += other.at[i];
  store(out + start, left, sum);
}

template <class To, class From>
DEVICE void convert(To* out, const From* x, count numbers) {
  const count start = thread_number() * PACK, left = numbers - start;
  if (left > 0) store(out + start, left, load(x + start, left));
}

KERNEL(from_f32, 256, real* out, const float* x, count numbers) { convert(out, x, numbers); }
KERNEL(to_f32, 256, float* out, const real* x, count numbers) { convert(out, x, numbers); }

KERNEL(scale_rows, 256, real* out, const real* x, const float* factors, float factor, count rows,
       int width) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  if (factors) factor *= factors[row];
  Pack pack = load(x + row * width + column, width - column);
  EACH(i) pack.at[i] *= factor;
  store(out + row * width + column, width - column, pack);
}

// This one has a warp for each row.
KERNEL(dot_rows, 256, float* out, const real* a, const real* b, count rows, int width) {
  const count row = thread_number() / WARP;
  if (row >= rows) return;
  float sum = 0;
  for (int column = lane_number() * PACK; column < width; column += WARP * PACK) {
    const count start = row * width + column;
    const Pack left = load(a + start, width - column), right = load(b + start, width - column);
    EACH(i) sum += left.at[i] * right.at[i];
  }
  sum = lanes_sum(sum);
  if (lane_number() == 0) out[row] = sum;
}

KERNEL(drop_out, 256, real* out, const real* x, count rows, int width, DROPOUT_PARAMETERS) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  const Dropout dropout{DROPOUT_ARGUMENTS};
  const Key mask = dropout.mask(row, 0);
  Pack pack = load(x + row * width + column, width - column);
  EACH(i) pack.at[i] *= dropout.factor(mask, column + i);
  store(out + row * width + column, width - column, pack);
}

KERNEL(copy_columns, 256, real* out, const real* x, count rows, int width, int out_width, int out_start,
       int x_width, int x_start) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  const Pack pack = load(x + row * x_width + x_start + column, width - column);
  store(out + row * out_width + out_start + column, width - column, pack);
}

// Without `ids`, every row is the table's first.
KERNEL(gather_rows, 256, real* out, const real* table, const unsigned* ids, count rows, int width) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  const count id = ids ? ids[row] : 0;
  store(out + row * width + column, width - column, load(table + id * width + column, width - column));
}

KERNEL(put_rows, 256, real* table, const real* x, const unsigned* places, count rows, int width) {
  const auto [row, column] = place_in_rows(width);
  if (row >= rows) return;
  const count place = places[row];
  store(table + place * width + column, width - column, load(x + row * width + column, width - column));
}

// `order` lists the rows of `dy` sorted by id, and `starts` says where each id's group begins in it.
KERNEL(scatter_rows, 256, float* grad, const real* dy, const unsigned* ids, const unsigned* order,
       const unsigned* starts, count groups, int width) {
  const auto [group, column] = place_in_rows(width);
  if (group >= groups) return;
  const int left = width - column;
  float* target = grad + static_cast<count>(ids[order[starts[group]]]) * width + column;
  Pack sum = load(target, left);
  for (unsigned member = starts[group]; member < starts[group + 1]; ++member) {
    const Pack part = load(dy + static_cast<count>(order[member]) * width + column, left);
    EACH(i) sum.at[i] += part.at[i];
  }
  store(target, left, sum);
}

// With `axes`, there are positions on each axis, and each pair names its own. A row whose number
// in `other_rows` is not 0 takes the `other` frequencies.
#define ROTATION_PARAMETERS                                                                        \
  real *out, const real *x, const unsigned *positions, const unsigned *axes,                       \
      const float *frequencies, const unsigned *other_rows, const float *other, count rows,        \
      int heads, int half, float direction, float magnitude

// Turns each number of a head's first half with its partner in the second. A thread takes the
// same pairs of every head, so that it needs their angles once.
KERNEL(rotate, 256, ROTATION_PARAMETERS) {
  const auto [row, pair] = place_in_rows(half);
  if (row >= rows) return;
  const int left = half - pair;
  if (other_rows && other_rows[row]) frequencies = other;
  const Pack frequency = load(frequencies + pair, left);
  Pack sine, cosine;
  EACH(i) {
    const unsigned position = positions[axes && i < left ? axes[pair + i] * rows + row : row];
    sincosf(direction * position * frequency.at[i], &sine.at[i], &cosine.at[i]);
  }
  EACH(i) sine.at[i] *= magnitude, cosine.at[i] *= magnitude;
  for (int head = 0; head < heads; ++head) {
    const count start = (row * heads + head) * 2 * half + pair;
    const Pack a = load(x + start, left), b = load(x + start + half, left);
    Pack first, second;
    EACH(i) {
      first.at[i] = a.at[i] * cosine.at[i] - b.at[i] * sine.at[i];
      second.at[i] = b.at[i] * cosine.at[i] + a.at[i] * sine.at[i];
    }
    store(out + start, left, first);
    store(out + start + half, left, second);
  }
}

// For pairs of neighbours, or only a part of each head. A thread takes two numbers of one head.
KERNEL(rotate_pairs, 256, ROTATION_PARAMETERS, int head_dim, int is_interleaved) {
  const int pairs = (head_dim + 1) / 2, pair = thread_number() % pairs;
  const count head = thread_number() / pairs, row = head / heads;
  if (row >= rows) return;
  const bool are_neighbours = is_interleaved || pair >= half;
  const int first = are_neighbours ? 2 * pair : pair, second = first + (are_neighbours ? 1 : half);
  x += head * head_dim;
  out += head * head_dim;
  if (pair >= half) {
    out[first] = x[first];
    if (second < head_dim) out[second] = x[second];
    return;
  }
  if (other_rows && other_rows[row]) frequencies = other;
  float sine, cosine;
  sincosf(direction * positions[axes ? axes[pair] * rows + row : row] * frequencies[pair], &sine, &cosine);
  sine *= magnitude, cosine *= magnitude;
  const float a = widen(x[first]), b = widen(x[second]);
  assign(out[first], a * cosine - b * sine);
  assign(out[second], b * cosine + a * sine);
}
