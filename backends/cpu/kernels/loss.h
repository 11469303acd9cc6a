// The terms of cross entropy for each row of logits, less the row's peak: log-sum-exp, target
// logit and sum. The peak follows as a fourth.

struct loss {
  const float *logits;
  const i64 *target;
  float *terms, *statistics;  // statistics: the row's peak, and 1 / the sum of exponentials
  const float *dterms;
  float *dlogits;
  i64 width;
};

static int loss_rows(const void *arguments, i64 start, i64 stop) {
  const struct loss a = *(const struct loss *)arguments;
  for (i64 row = start; row < stop; row++) {
    const float *x = a.logits + row * a.width;
    vec peaks = splat(-INFINITY), sums = {0}, exponentials = {0};
    EACH_VECTOR(i, n, a.width) peaks = larger(peaks, load_padded(x + i, n, -INFINITY));
    float peak = max_lanes(peaks), *terms = a.terms + 4 * row;
    terms[3] = peak;
    if (peak == -INFINITY) peak = 0;  // this rank's whole share is masked
    EACH_VECTOR(i, n, a.width) {
      exponentials += exp_negative(load_padded(x + i, n, -INFINITY) - peak);
      sums += load_padded(x + i, n, peak) - peak;
    }
    const float total = sum_lanes(exponentials);
    terms[0] = logf(total);
    terms[1] = a.target[row] < 0 ? 0 : x[a.target[row]] - peak;
    terms[2] = sum_lanes(sums);
    a.statistics[2 * row] = peak;
    a.statistics[2 * row + 1] = total == 0 ? 0 : 1 / total;
  }
  return 0;
}

KERNEL(cross_entropy_forward)(const float *logits, const i64 *target, float *terms,
                              float *statistics, i64 rows, i64 width) {
  struct loss a = {logits, target, terms, statistics, NULL, NULL, width};
  return parallel_for(loss_rows, &a, rows, rows_per_task(width));
}

static int loss_gradient_rows(const void *arguments, i64 start, i64 stop) {
  const struct loss a = *(const struct loss *)arguments;
  for (i64 row = start; row < stop; row++) {
    const float *x = a.logits + row * a.width, *dterms = a.dterms + 4 * row;
    const float peak = a.statistics[2 * row], weight = a.statistics[2 * row + 1] * dterms[0];
    const float everywhere = dterms[2];
    float *dx = a.dlogits + row * a.width;
    if (dterms[0] == 0 && dterms[1] == 0 && everywhere == 0) {  // ignored, whatever it holds
      memset(dx, 0, 4 * a.width);
      continue;
    }
    EACH_VECTOR(i, n, a.width) {
      store(dx + i, exp_negative(load(x + i, n) - peak) * weight + everywhere, n);
    }
    if (a.target[row] >= 0) dx[a.target[row]] += dterms[1];
  }
  return 0;
}

KERNEL(cross_entropy_backward)(const float *logits, const i64 *target, float *statistics,
                               const float *dterms, float *dlogits, i64 rows, i64 width) {
  struct loss a = {logits, target, NULL, statistics, dterms, dlogits, width};
  return parallel_for(loss_gradient_rows, &a, rows, rows_per_task(width));
}
