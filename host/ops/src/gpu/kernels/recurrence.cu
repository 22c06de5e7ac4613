// The gated recurrence that `recurrence.rs` of this crate defines.
//
// A state's columns do not depend on each other, so eight lanes take one through all tokens, in
// registers. For the backward pass they leave the state and its gradient only between chunks. From
// those, all chunks find the gradients of their queries, keys and decays at once.

constexpr int CHUNK = 32;
constexpr int COLUMN_LANES = 8;
constexpr int SWEEP_THREADS = 128;

KERNEL(open_gates, 256, float* log_decays, float* strengths, const real* steps, const real* raw_strengths,
       const real* a_log, const real* dt_bias, count numbers, int heads) {
  const count gate = thread_number();
  if (gate >= numbers) return;
  const float step = widen(steps[gate]) + widen(dt_bias[gate % heads]);
  const float size = fmaxf(step, 0) + log1pf(fast_exp(-fabsf(step)));
  log_decays[gate] = -fast_exp(widen(a_log[gate % heads])) * size;
  strengths[gate] = raw_strengths ? sigmoid(widen(raw_strengths[gate])).value : size;
}

KERNEL(differentiate_gates, 256, real* dsteps, real* draw_strengths, real* da_log, const float* dlog_decays,
       const float* dstrengths, const float* log_decays, const float* strengths, const real* steps,
       const real* a_log, const real* dt_bias, count numbers, int heads) {
  const count gate = thread_number();
  if (gate >= numbers) return;
  float dsize = -fast_exp(widen(a_log[gate % heads])) * dlog_decays[gate];
  if (draw_strengths) {
    assign(draw_strengths[gate], dstrengths[gate] * strengths[gate] * (1 - strengths[gate]));
  } else {
    dsize += dstrengths[gate];
  }
  assign(dsteps[gate], dsize * sigmoid(widen(steps[gate]) + widen(dt_bias[gate % heads])).value);
  assign(da_log[gate], dlog_decays[gate] * log_decays[gate]);
}

// `work` has three numbers for each sequence, or each chunk. A block takes one head of one.
#define RECURRENCE_PARAMETERS                                                                      \
  const real *queries, const real *keys, const real *values, const float *log_decays,              \
      const float *strengths, const unsigned *work, int heads, int key_heads, int key_dim,         \
      int value_dim, int is_delta_rule
#define RECURRENCE_ARGUMENTS \
  queries, keys, values, log_decays, strengths, work, heads, key_heads, key_dim, value_dim, is_delta_rule

struct Recurrence {
  const real *queries, *keys, *values;
  const float *log_decays, *strengths;
  const unsigned* work;
  int heads, key_heads, key_dim, value_dim, is_delta_rule;

  DEVICE int head() const { return blockIdx.x % heads; }
  DEVICE int task(int field) const { return work[blockIdx.x / heads * 3 + field]; }
  DEVICE count gate(count row) const { return row * heads + head(); }
  DEVICE count key_start(count row) const { return (row * key_heads + head() / (heads / key_heads)) * key_dim; }
  DEVICE count value_start(count row) const { return gate(row) * value_dim; }
  // States are stored column by column.
  DEVICE count column_start(count chunk, int column) const { return (value_start(chunk) + column) * key_dim; }
};

// A lane's share of a key, or of a state's column.
template <int WIDTH>
struct Column {
  static constexpr int PACKS = WIDTH / PACK / COLUMN_LANES;
  Pack packs[PACKS];

  DEVICE static int start(int pack) { return (pack * COLUMN_LANES + threadIdx.x % COLUMN_LANES) * PACK; }

  template <class T>
  DEVICE static Column from(const T* numbers, int size) {
    Column own;
    UNROLL for (int pack = 0; pack < PACKS; ++pack) own.packs[pack] = load(numbers + start(pack), size - start(pack));
    return own;
  }

  DEVICE void write(float* numbers, int size) const {
    UNROLL for (int pack = 0; pack < PACKS; ++pack) store(numbers + start(pack), size - start(pack), packs[pack]);
  }

  DEVICE void scale(float factor) {
    UNROLL for (int pack = 0; pack < PACKS; ++pack) EACH(i) packs[pack].at[i] *= factor;
  }

  DEVICE void add(const Column& key, float factor) {
    UNROLL for (int pack = 0; pack < PACKS; ++pack) EACH(i) packs[pack].at[i] += key.packs[pack].at[i] * factor;
  }

  DEVICE float dot(const Column& key) const {
    float sum = 0;
    UNROLL for (int pack = 0; pack < PACKS; ++pack) EACH(i) sum += packs[pack].at[i] * key.packs[pack].at[i];
    return lanes_sum<COLUMN_LANES>(sum);
  }
};

// Lanes past the last column must still take part in the warp's sums. They write nothing.
struct OwnColumn {
  int number;
  bool exists, writes_results;

  DEVICE OwnColumn(int value_dim) {
    number = (blockIdx.y * SWEEP_THREADS + threadIdx.x) / COLUMN_LANES;
    exists = number < value_dim;
    writes_results = exists && threadIdx.x % COLUMN_LANES == 0;
  }
};

// Each result is left out if it is null. `starts` gets the state before each chunk.
template <int WIDTH>
DEVICE void sweep(real* out, float* errors, float* starts, float* carried, const Recurrence& own) {
  const OwnColumn column(own.value_dim);
  const int first = own.task(0), rows = own.task(1), first_chunk = own.task(2);
  Column<WIDTH> state{};
  if (carried && column.exists) state = state.from(carried + own.column_start(0, column.number), own.key_dim);
  for (int step = 0; step < rows; ++step) {
    if (starts && step % CHUNK == 0 && column.exists) {
      state.write(starts + own.column_start(first_chunk + step / CHUNK, column.number), own.key_dim);
    }
    const count row = first + step, place = own.value_start(row) + column.number;
    const auto key = state.from(own.keys + own.key_start(row), own.key_dim);
    float error = column.exists ? widen(own.values[place]) : 0;
    state.scale(fast_exp(own.log_decays[own.gate(row)]));
    if (own.is_delta_rule) error -= state.dot(key);
    state.add(key, error * own.strengths[own.gate(row)]);
    if (errors && column.writes_results) errors[place] = error;
    if (!out) continue;
    const float read = state.dot(state.from(own.queries + own.key_start(row), own.key_dim));
    if (column.writes_results) assign(out[place], read);
  }
  if (carried && column.exists) state.write(carried + own.column_start(0, column.number), own.key_dim);
}

// `dwritten` is the gradient of each error times its strength, and `dends` that of the state after
// each chunk.
template <int WIDTH>
DEVICE void sweep_back(real* dvalues, float* dwritten, float* dends, const real* dy, const Recurrence& own) {
  const OwnColumn column(own.value_dim);
  const int first = own.task(0), rows = own.task(1), first_chunk = own.task(2);
  Column<WIDTH> dstate{};
  for (int step = rows - 1; step >= 0; --step) {
    if ((step == rows - 1 || step % CHUNK == CHUNK - 1) && column.exists) {
      dstate.write(dends + own.column_start(first_chunk + step / CHUNK, column.number), own.key_dim);
    }
    const count row = first + step, place = own.value_start(row) + column.number;
    const auto key = dstate.from(own.keys + own.key_start(row), own.key_dim);
    dstate.add(dstate.from(own.queries + own.key_start(row), own.key_dim), column.exists ? widen(dy[place]) : 0);
    const float grad = dstate.dot(key), derror = grad * own.strengths[own.gate(row)];
    if (column.writes_results) dwritten[place] = grad, assign(dvalues[place], derror);
    if (own.is_delta_rule) dstate.add(key, -derror);
    dstate.scale(fast_exp(own.log_decays[own.gate(row)]));
  }
}

#define SWEEP_KERNELS(WIDTH)                                                                       \
  KERNEL(sweep_##WIDTH, UNCROWDED(SWEEP_THREADS), real* out, float* errors, float* starts, float* carried, \
         RECURRENCE_PARAMETERS) {                                                                  \
    sweep<WIDTH>(out, errors, starts, carried, {RECURRENCE_ARGUMENTS});                            \
  }                                                                                                \
  KERNEL(sweep_back_##WIDTH, SWEEP_THREADS, real* dvalues, float* dwritten, float* dends,          \
         const real* dy, RECURRENCE_PARAMETERS) {                                                  \
    sweep_back<WIDTH>(dvalues, dwritten, dends, dy, {RECURRENCE_ARGUMENTS});                       \
  }

SWEEP_KERNELS(64)
SWEEP_KERNELS(128)
SWEEP_KERNELS(256)

struct ChunkMemory {
  float for_block_sums[WARP];
  // The gradient of each query's product with the key of an earlier write, and of each key's.
  float by_queries[CHUNK][CHUNK], by_keys[CHUNK][CHUNK];
  float log_decays[CHUNK], strengths[CHUNK];
  // What each token's reads and its write add to the gradient of the decays up to its own.
  float read[CHUNK], written[CHUNK];

  // From after token `from` to after token `to`.
  DEVICE float decay(int from, int to) const {
    float sum = 0;
    for (int token = from + 1; token <= to; ++token) sum += log_decays[token];
    return fast_exp(sum);
  }
};

// `dqueries` and `dkeys` have a head for each value head.
KERNEL(differentiate_chunks, UNCROWDED(256), float* dqueries, float* dkeys, float* dlog_decays, float* dstrengths,
       const real* dy, const float* errors, const float* dwritten, const float* starts, const float* dends,
       RECURRENCE_PARAMETERS) {
  const Recurrence own{RECURRENCE_ARGUMENTS};
  auto& shared = *static_cast<ChunkMemory*>(shared_memory());
  const int first = own.task(0), rows = own.task(1), chunk = blockIdx.x / heads, thread = threadIdx.x;
  if (thread < rows) {
    shared.log_decays[thread] = log_decays[own.gate(first + thread)];
    shared.strengths[thread] = strengths[own.gate(first + thread)];
  }
  __syncthreads();

  for (int pair = thread; pair < rows * rows; pair += blockDim.x) {
    const int reader = pair / rows, writer = pair % rows;
    if (writer > reader) continue;
    const count from = own.value_start(first + writer), to = own.value_start(first + reader);
    float with_output = 0, with_error = 0;
    for (int column = 0; column < value_dim; column += PACK) {
      const int left = value_dim - column;
      const Pack error = load(errors + from + column, left);
      const Pack of_output = load(dy + to + column, left), of_error = load(dwritten + to + column, left);
      EACH(i) with_output += error.at[i] * of_output.at[i], with_error += error.at[i] * of_error.at[i];
    }
    const float factor = shared.decay(writer, reader) * shared.strengths[writer];
    shared.by_queries[reader][writer] = factor * with_output;
    shared.by_keys[reader][writer] = is_delta_rule && writer < reader ? -factor * shared.strengths[reader] * with_error : 0;
    if (writer == reader) dstrengths[own.gate(first + reader)] = with_error;
  }
  __syncthreads();

  // Sixteen lanes take a token, and each a pack of its query and its key.
  constexpr int TOKEN_LANES = 16;
  const float *start = starts + own.column_start(chunk, 0), *dend = dends + own.column_start(chunk, 0);
  for (int token = thread / TOKEN_LANES; token < CHUNK; token += blockDim.x / TOKEN_LANES) {
    float read = 0, written = 0;
    for (int number = thread % TOKEN_LANES * PACK; token < rows && number < key_dim; number += TOKEN_LANES * PACK) {
      const int left = key_dim - number;
      const count row = first + token, place = own.value_start(row);
      Pack dquery{}, dreader{}, dwriter{};
      for (int column = 0; column < value_dim; ++column) {
        const Pack state = load(start + column * key_dim + number, left);
        const Pack dstate = load(dend + column * key_dim + number, left);
        const float of_output = widen(dy[place + column]), of_error = dwritten[place + column], error = errors[place + column];
        EACH(i) {
          dquery.at[i] += state.at[i] * of_output;
          dreader.at[i] += state.at[i] * of_error;
          dwriter.at[i] += dstate.at[i] * error;
        }
      }
      const float since_start = shared.decay(-1, token), to_end = shared.decay(token, rows - 1);
      EACH(i) {
        dquery.at[i] *= since_start;
        dreader.at[i] *= is_delta_rule ? -since_start * shared.strengths[token] : 0;
        dwriter.at[i] *= to_end * shared.strengths[token];
      }
      for (int other = 0; other < rows; ++other) {
        const Pack key = load(keys + own.key_start(first + other) + number, left);
        if (other <= token) EACH(i) {
          dquery.at[i] += shared.by_queries[token][other] * key.at[i];
          dreader.at[i] += shared.by_keys[token][other] * key.at[i];
        }
        if (other < token) continue;
        const Pack query = load(queries + own.key_start(first + other) + number, left);
        EACH(i) dwriter.at[i] += shared.by_queries[other][token] * query.at[i] + shared.by_keys[other][token] * key.at[i];
      }
      const Pack query = load(queries + own.key_start(row) + number, left), key = load(keys + own.key_start(row) + number, left);
      EACH(i) {
        read += query.at[i] * dquery.at[i] + key.at[i] * dreader.at[i];
        written += key.at[i] * dwriter.at[i];
        dwriter.at[i] += dreader.at[i];
      }
      store(dqueries + own.gate(row) * key_dim + number, left, dquery);
      store(dkeys + own.gate(row) * key_dim + number, left, dwriter);
    }
    read = lanes_sum<TOKEN_LANES>(read), written = lanes_sum<TOKEN_LANES>(written);
    if (thread % TOKEN_LANES == 0) shared.read[token] = read, shared.written[token] = written;
  }

  // A decay scales all that is read from then on, of what was written before.
  float later = 0;
  if (own.task(2)) {
    const float* end = starts + own.column_start(chunk + 1, 0);
    for (int number = thread; number < key_dim * value_dim; number += blockDim.x) later += end[number] * dend[number];
  }
  later = block_sum(later);
  if (thread >= rows) return;
  for (int token = rows - 1; token >= thread; --token) later += shared.read[token] - shared.written[token];
  dlog_decays[own.gate(first + thread)] = later;
}

// Adds each run of `size` rows.
KERNEL(sum_groups, 256, real* out, const float* x, count groups, int width, int size) { sum_runs(out, x, groups, width, size); }
