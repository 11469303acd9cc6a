// Weighted sums of chosen rows, for mixture-of-experts routing.

struct routing {
  const float *rows, *weights, *grad;
  const i64 *index;
  float *out, *drows, *dweights;
  i64 tokens, slots, row_count, width;
};

// A slot whose row was dropped contributes nothing.
INLINE int has_row(const struct routing *a, i64 slot) {
  return a->index[slot] >= 0 && a->index[slot] < a->row_count;
}

static int combine_tokens(const void *arguments, i64 start, i64 stop) {
  const struct routing a = *(const struct routing *)arguments;
  for (i64 token = start; token < stop; token++) {
    float *out = a.out + token * a.width;
    memset(out, 0, 4 * a.width);
    for (i64 slot = token * a.slots; slot < (token + 1) * a.slots; slot++) {
      const float weight = a.weights ? a.weights[slot] : 1;
      if (has_row(&a, slot) && weight != 0)
        add_scaled(out, a.rows + a.index[slot] * a.width, weight, a.width);
    }
  }
  return 0;
}

KERNEL(combine_rows)(const float *rows, const i64 *index, const float *weights, float *out,
                     i64 tokens, i64 slots, i64 row_count, i64 width) {
  struct routing a = {rows, weights, NULL, index, out, NULL, NULL, tokens, slots, row_count, width};
  return parallel_for(combine_tokens, &a, tokens, rows_per_task(width * slots));
}

// Several slots may name one row, so threads share out the columns.
static int scatter_columns(const void *arguments, i64 start, i64 stop) {
  const struct routing a = *(const struct routing *)arguments;
  for (i64 row = 0; row < a.row_count; row++)
    memset(a.drows + row * a.width + start, 0, 4 * (stop - start));
  for (i64 slot = 0; slot < a.tokens * a.slots; slot++)
    if (has_row(&a, slot))
      add_scaled(a.drows + a.index[slot] * a.width + start,
                 a.grad + slot / a.slots * a.width + start, a.weights ? a.weights[slot] : 1,
                 stop - start);
  return 0;
}

static int weight_gradients(const void *arguments, i64 start, i64 stop) {
  const struct routing a = *(const struct routing *)arguments;
  for (i64 slot = start; slot < stop; slot++) {
    const float *grad = a.grad + slot / a.slots * a.width;
    a.dweights[slot] = has_row(&a, slot) ? dot(grad, a.rows + a.index[slot] * a.width, a.width) : 0;
  }
  return 0;
}

KERNEL(combine_rows_backward)(const float *rows, const i64 *index, const float *weights,
                              const float *grad, float *drows, float *dweights, i64 tokens,
                              i64 slots, i64 row_count, i64 width) {
  struct routing a = {rows,     weights, grad,  index,     NULL, drows,
                      dweights, tokens,  slots, row_count, width};
  if (drows) parallel_for(scatter_columns, &a, width, 512);
  if (dweights) parallel_for(weight_gradients, &a, tokens * slots, rows_per_task(width));
  return 0;
}
