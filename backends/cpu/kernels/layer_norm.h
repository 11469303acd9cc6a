// Layer norm over rows. A row's statistics are its mean in two parts, since one float would lose
// the digits of a row that is far from zero, and its reciprocal deviation.

struct layer_norm {
  const float *x, *weight, *bias, *dy;
  float *statistics, *out, *parts;
  i64 width, grain;
  float epsilon;
};

static void measure_row(const float *x, i64 width, float epsilon, float *statistics) {
  vec sums = {0}, squares = {0};
  EACH_VECTOR(i, n, width) sums += load(x + i, n);
  float rough = sum_lanes(sums) / width;
  sums = splat(0);
  EACH_VECTOR(i, n, width) sums += load_padded(x + i, n, rough) - rough;
  float rest = sum_lanes(sums) / width;
  EACH_VECTOR(i, n, width) {
    const vec centred = choose(lane_numbers() < (int32_t)n, load(x + i, n) - rough - rest, splat(0));
    squares += centred * centred;
  }
  double variance = sum_lanes(squares) / width;
  if (!isfinite(variance)) {  // too large for float32, or not finite in the first place
    double mean = variance = 0;
    for (i64 i = 0; i < width; i++) mean += (double)x[i] / width;
    for (i64 i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean) / width;
    rough = mean, rest = mean - rough;
  }
  statistics[0] = rough, statistics[1] = rest, statistics[2] = 1 / sqrt(variance + epsilon);
}

INLINE vec unit_values(const float *x, i64 n, const float *statistics) {
  return (load_padded(x, n, statistics[0]) - statistics[0] - statistics[1]) * statistics[2];
}

INLINE vec gain_at(const float *weight, i64 i, i64 n) {
  return weight ? load(weight + i, n) : splat(1);
}

static int layer_norm_rows(const void *arguments, i64 start, i64 stop) {
  const struct layer_norm a = *(const struct layer_norm *)arguments;
  for (i64 row = start; row < stop; row++) {
    const i64 at = row * a.width;
    measure_row(a.x + at, a.width, a.epsilon, a.statistics + 3 * row);
    EACH_VECTOR(i, n, a.width) {
      const vec y = unit_values(a.x + at + i, n, a.statistics + 3 * row) * gain_at(a.weight, i, n);
      store(a.out + at + i, a.bias ? y + load(a.bias + i, n) : y, n);
    }
  }
  return 0;
}

KERNEL(layer_norm_forward)(const float *x, const float *weight, const float *bias, float *y,
                           float *statistics, i64 rows, i64 width, float epsilon) {
  struct layer_norm a = {x, weight, bias, NULL, statistics, y, NULL, width, 0, epsilon};
  return parallel_for(layer_norm_rows, &a, rows, rows_per_task(width));
}

static int layer_norm_gradient_rows(const void *arguments, i64 start, i64 stop) {
  const struct layer_norm a = *(const struct layer_norm *)arguments;
  float *dweight = a.parts + start / a.grain * 2 * a.width, *dbias = dweight + a.width;
  for (i64 row = start; row < stop; row++) {
    const i64 at = row * a.width;
    const float *statistics = a.statistics + 3 * row;
    vec sums = {0}, along = {0};
    EACH_VECTOR(i, n, a.width) {
      const vec dy = load(a.dy + at + i, n), product = dy * unit_values(a.x + at + i, n, statistics);
      store(dweight + i, load(dweight + i, n) + product, n);
      store(dbias + i, load(dbias + i, n) + dy, n);
      sums += dy * gain_at(a.weight, i, n), along += product * gain_at(a.weight, i, n);
    }
    const float mean = sum_lanes(sums) / a.width, slope = sum_lanes(along) / a.width;
    EACH_VECTOR(i, n, a.width) {
      const vec dunit = load(a.dy + at + i, n) * gain_at(a.weight, i, n);
      const vec unit = unit_values(a.x + at + i, n, statistics);
      store(a.out + at + i, (dunit - mean - unit * slope) * statistics[2], n);
    }
  }
  return 0;
}

KERNEL(layer_norm_backward)(const float *x, const float *weight, float *statistics,
                            const float *dy, float *dx, float *dweight, float *dbias, i64 rows,
                            i64 width) {
  const i64 grain = MAX(32, rows_per_task(width)), parts = CEIL_DIV(rows, grain);
  struct layer_norm a = {x, weight, NULL, dy, statistics, dx, calloc(parts * 2 * width, 4), width,
                         grain, 0};
  if (!a.parts) return 1;
  parallel_for(layer_norm_gradient_rows, &a, rows, grain);
  for (i64 part = 1; part < parts; part++)
    add_scaled(a.parts, a.parts + part * 2 * width, 1, 2 * width);
  memcpy(dweight, a.parts, 4 * width);
  memcpy(dbias, a.parts + width, 4 * width);
  free(a.parts);
  return 0;
}
