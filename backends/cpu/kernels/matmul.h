// Products with a few rows, as in decoding. They stream the weight once, in memory order.

#define STREAMS 8  // rows of the weight that are read together

struct few_rows {
  const float *a, *b, *bias;
  float *out, *parts;
  i64 m, n, k, a_stride, b_stride, grain;
};

// b is [n, k]: each output is a dot product.
static int dot_with_rows(const void *arguments, i64 start, i64 stop) {
  const struct few_rows p = *(const struct few_rows *)arguments;
  for (i64 first = start; first < stop; first += STREAMS) {
    const float *b[STREAMS];
    for (int s = 0; s < STREAMS; s++) b[s] = p.b + MIN(first + s, stop - 1) * p.b_stride;
    for (i64 row = 0; row < p.m; row++) {
      vec totals[STREAMS] = {0};
      EACH_VECTOR(i, n, p.k) {
        vec a = load(p.a + row * p.a_stride + i, n);
        for (int s = 0; s < STREAMS; s++) {
          __builtin_prefetch(b[s] + STREAMS * p.b_stride + i);
          totals[s] += a * load(b[s] + i, n);
        }
      }
      for (int s = 0; s < MIN(STREAMS, stop - first); s++)
        p.out[row * p.n + first + s] = sum_lanes(totals[s]) + (p.bias ? p.bias[first + s] : 0);
    }
  }
  return 0;
}

// b is [k, n]: each task sums its own run of b's rows into a part of the result.
static int sum_of_rows(const void *arguments, i64 start, i64 stop) {
  const struct few_rows p = *(const struct few_rows *)arguments;
  float *part = p.parts + start / p.grain * p.m * p.n;
  memset(part, 0, 4 * p.m * p.n);
  i64 first = start;
  for (; first + STREAMS <= stop; first += STREAMS) {
    const float *b = p.b + first * p.b_stride;
    for (i64 row = 0; row < p.m; row++) {
      vec a[STREAMS];
      for (int s = 0; s < STREAMS; s++) a[s] = splat(p.a[row * p.a_stride + first + s]);
      EACH_VECTOR(i, n, p.n) {
        vec total = load(part + row * p.n + i, n);
        for (int s = 0; s < STREAMS; s++) {
          __builtin_prefetch(b + (s + STREAMS) * p.b_stride + i);
          total += a[s] * load(b + s * p.b_stride + i, n);
        }
        store(part + row * p.n + i, total, n);
      }
    }
  }
  for (; first < stop; first++)
    for (i64 row = 0; row < p.m; row++)
      add_scaled(part + row * p.n, p.b + first * p.b_stride, p.a[row * p.a_stride + first], p.n);
  return 0;
}

KERNEL(few_rows_matmul)(const float *a, const float *b, const float *bias, float *out, i64 m, i64 n,
                        i64 k, i64 a_stride, i64 b_stride, i64 b_transposed) {
  struct few_rows p = {a, b, bias, out, NULL, m, n, k, a_stride, b_stride, 0};
  if (b_transposed) return parallel_for(dot_with_rows, &p, n, STREAMS * rows_per_task(k));
  p.grain = STREAMS * MAX(9, CEIL_DIV(rows_per_task(n), STREAMS));
  const i64 parts = CEIL_DIV(k, p.grain);
  if (!(p.parts = allocate(parts * m * n))) return 1;
  parallel_for(sum_of_rows, &p, k, p.grain);
  memcpy(out, p.parts, 4 * m * n);
  for (i64 part = 1; part < parts; part++) add_scaled(out, p.parts + part * m * n, 1, m * n);
  for (i64 row = 0; bias && row < m; row++) add_scaled(out + row * n, bias, 1, n);
  free(p.parts);
  return 0;
}
