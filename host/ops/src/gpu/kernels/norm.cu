// LayerNorm and RMSNorm, with a warp for each row, and the sums over rows that give the
// gradients of scales and biases.

// A lane's packs of a row. It reads them several times, from the cache.
#define EACH_PACK(column, left)                                                 \
  for (int column = lane_number() * PACK, left = width - column; left > 0; \
       column += WARP * PACK, left -= WARP * PACK)

// What is subtracted from a row, and what it is then multiplied by.
struct Statistics {
  float mean, factor;
};

DEVICE Statistics statistics_of(const real* x, int width, float eps, int is_centred) {
  float sum = 0, squares = 0;
  if (is_centred) {
    EACH_PACK(column, left) {
      const Pack pack = load(x + column, left);
      EACH(i) sum += pack.at[i];
    }
  }
  const float mean = lanes_sum(sum) / width;
  EACH_PACK(column, left) {
    const Pack pack = load(x + column, left, mean);
    EACH(i) squares += (pack.at[i] - mean) * (pack.at[i] - mean);
  }
  return {mean, rsqrtf(lanes_sum(squares) / width + eps)};
}

DEVICE Pack scale_of(const real* weight, int left, float offset) {
  Pack pack = load(weight, left);
  EACH(i) pack.at[i] += offset;
  return pack;
}

// With `other`, it first writes x + other to `sum`, and normalises that.
KERNEL(normalise, 256, real* out, real* sum, const real* x, const real* other, const real* scale,
       const real* bias, count rows, int width, float eps, int is_centred, float offset) {
  const count row = thread_number() / WARP, start = row * width;
  if (row >= rows) return;
  if (other) {
    EACH_PACK(column, left) {
      Pack a = load(x + start + column, left);
      const Pack b = load(other + start + column, left);
      EACH(i) a.at[i] += b.at[i];
      store(sum + start + column, left, a);
    }
    x = sum;
  }
  const auto [mean, factor] = statistics_of(x + start, width, eps, is_centred);
  EACH_PACK(column, left) {
    const Pack input = load(x + start + column, left);
    const Pack weight = scale_of(scale + column, left, offset);
    Pack result = load_or(0, bias, column, left);
    EACH(i) result.at[i] += (input.at[i] - mean) * factor * weight.at[i];
    store(out + start + column, left, result);
  }
}

// Also leaves each row's mean and factor in `statistics`, for `sum_columns`.
KERNEL(normalise_backward, 256, real* dx, float* statistics, const real* dy, const real* x,
       const real* scale, const real* residual, count rows, int width, float eps, int is_centred,
       float offset) {
  const count row = thread_number() / WARP, start = row * width;
  if (row >= rows) return;
  const auto [mean, factor] = statistics_of(x + start, width, eps, is_centred);
  if (lane_number() == 0) {
    statistics[2 * row] = mean;
    statistics[2 * row + 1] = factor;
  }
  float shift = 0, along = 0;
  EACH_PACK(column, left) {
    const Pack input = load(x + start + column, left), grad = load(dy + start + column, left);
    const Pack weight = scale_of(scale + column, left, offset);
    EACH(i) {
      shift += grad.at[i] * weight.at[i];
      along += grad.at[i] * weight.at[i] * (input.at[i] - mean);
    }
  }
  shift = is_centred ? lanes_sum(shift) / width : 0;
  along = lanes_sum(along) * factor / width;
  EACH_PACK(column, left) {
    const Pack input = load(x + start + column, left), grad = load(dy + start + column, left);
    const Pack weight = scale_of(scale + column, left, offset);
    Pack result = load_or(0, residual, start + column, left);
    EACH(i) {
      const float unit = (input.at[i] - mean) * factor;
      result.at[i] += (grad.at[i] * weight.at[i] - shift - unit * along) * factor;
    }
    store(dx + start + column, left, result);
  }
}

// Sums `dy` over rows; with `x`, each number times the normalised input. A block takes 256 columns
// of one slice of the rows, and needs a pack of shared memory for each thread.
KERNEL(sum_columns, 256, float* partial_sums, const real* dy, const real* x, const float* statistics,
       count rows, int width) {
  const int warps = blockDim.x / WARP, first = blockIdx.x * WARP * PACK;
  const int column = first + lane_number() * PACK, left = width - column;
  Pack sum{};
  for (count row = blockIdx.y * warps + warp_number(); row < rows && left > 0; row += gridDim.y * warps) {
    Pack grad = load(dy + row * width + column, left);
    if (x) {
      const Pack input = load(x + row * width + column, left);
      EACH(i) grad.at[i] *= (input.at[i] - statistics[2 * row]) * statistics[2 * row + 1];
    }
    EACH(i) sum.at[i] += grad.at[i];
  }
  float* sums = static_cast<float*>(shared_memory());
  store_aligned(sums + threadIdx.x * PACK, sum);
  __syncthreads();
  for (int own = threadIdx.x; own < WARP * PACK && first + own < width; own += blockDim.x) {
    float total = 0;
    for (int warp = 0; warp < warps; ++warp) total += sums[warp * WARP * PACK + own];
    partial_sums[static_cast<count>(blockIdx.y) * width + first + own] = total;
  }
}

KERNEL(add_partial_sums, 256, float* grad, const float* partial_sums, int slices, int width) {
  const count column = thread_number();
  if (column >= width) return;
  float total = 0;
  for (count slice = 0; slice < slices; ++slice) total += partial_sums[slice * width + column];
  grad[column] += total;
}
