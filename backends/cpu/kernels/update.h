// What a step does after backward: the norm of a gradient, and AdamW.

#define RUN 32768  // values to a task

struct squares {
  const float *x;
  double *sums;
};

static int sum_run_of_squares(const void *arguments, i64 start, i64 stop) {
  const struct squares a = *(const struct squares *)arguments;
  vec totals[4] = {0};
  for (i64 i = start; i < stop; i += 4 * LANES)
    for (int j = 0; j < 4 && i + j * LANES < stop; j++) {
      const vec x = load(a.x + i + j * LANES, MIN(LANES, stop - i - j * LANES));
      totals[j] += x * x;
    }
  a.sums[start / RUN] = sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
  return 0;
}

KERNEL(sum_of_squares)(const float *x, float *out, i64 count) {
  struct squares a = {x, malloc(sizeof(double) * CEIL_DIV(count, RUN))};
  if (!a.sums) return 1;
  parallel_for(sum_run_of_squares, &a, count, RUN);
  double total = 0;
  for (i64 run = 0; run < CEIL_DIV(count, RUN); run++) total += a.sums[run];
  *out = total;
  free(a.sums);
  return 0;
}

struct adamw_factors {
  float scale, beta1, rest1, beta2, rest2, kept, step, epsilon;
};

struct adamw {
  float *parameter, *grad, *moment1, *moment2;
  struct adamw_factors f;
};

static int update_run(const void *arguments, i64 start, i64 stop) {
  const struct adamw a = *(const struct adamw *)arguments;
  EACH_VECTOR(offset, n, stop - start) {
    const i64 i = start + offset;
    const vec grad = load(a.grad + i, n) * a.f.scale;
    const vec first = a.f.beta1 * load(a.moment1 + i, n) + a.f.rest1 * grad;
    const vec second = a.f.beta2 * load(a.moment2 + i, n) + a.f.rest2 * grad * grad;
    vec root;
    for (int lane = 0; lane < LANES; lane++) root[lane] = __builtin_sqrtf(second[lane]);
    const vec change = a.f.step * (first / (root + a.f.epsilon));
    store(a.parameter + i, load(a.parameter + i, n) * a.f.kept - change, n);
    store(a.moment1 + i, first, n);
    store(a.moment2 + i, second, n);
    if (a.f.scale != 1) store(a.grad + i, grad, n);
  }
  return 0;
}

KERNEL(adamw)(float *parameter, float *grad, float *moment1, float *moment2,
              const struct adamw_factors *f, i64 count) {
  struct adamw a = {parameter, grad, moment1, moment2, *f};
  return parallel_for(update_run, &a, count, RUN);
}

static int clear_run(const void *out, i64 start, i64 stop) {
  memset((float *)out + start, 0, 4 * (stop - start));
  return 0;
}

// Row `ids[t]` of the result is the sum of the rows `t` of `grad`.
KERNEL(embedding_gradient)(const i64 *ids, const float *grad, float *out, i64 tokens, i64 rows,
                           i64 width) {
  parallel_for(clear_run, out, rows * width, 16 * RUN);
  for (i64 t = 0; t < tokens; t++)
    if (ids[t] >= 0 && ids[t] < rows) add_scaled(out + ids[t] * width, grad + t * width, 1, width);
  return 0;
}
