// SwiGLU, the rotary embedding, and rounding to bfloat16.

struct swiglu {
  const float *gate, *up, *grad;
  float *out, *dgate, *dup;
  i64 width, stride;
};

INLINE vec sigmoid(vec x) {
  vec small = exp_negative(choose(x > 0, -x, x));
  return choose(x > 0, splat(1), small) / (1 + small);
}

static int swiglu_rows(const void *arguments, i64 start, i64 stop) {
  const struct swiglu a = *(const struct swiglu *)arguments;
  for (i64 row = start; row < stop; row++) {
    EACH_VECTOR(i, n, a.width) {
      const i64 in = row * a.stride + i, out = row * a.width + i;
      vec gate = load(a.gate + in, n), up = load(a.up + in, n), open = sigmoid(gate);
      if (a.out) {
        store(a.out + out, gate * open * up, n);
      } else {
        vec grad = load(a.grad + out, n);
        store(a.dup + in, gate * open * grad, n);
        store(a.dgate + in, open * (1 + gate * (1 - open)) * grad * up, n);
      }
    }
  }
  return 0;
}

KERNEL(swiglu_forward)(const float *gate, const float *up, float *out, i64 rows, i64 width,
                       i64 stride) {
  struct swiglu a = {.gate = gate, .up = up, .out = out, .width = width, .stride = stride};
  return parallel_for(swiglu_rows, &a, rows, rows_per_task(width));
}

KERNEL(swiglu_backward)(const float *gate, const float *up, const float *grad, float *dgate,
                        float *dup, i64 rows, i64 width, i64 stride) {
  struct swiglu a = {gate, up, grad, NULL, dgate, dup, width, stride};
  return parallel_for(swiglu_rows, &a, rows, rows_per_task(width));
}

struct rotary_geometry {
  i64 shape[3], width, x[3], cos[3], sin[3];  // the last three are strides
};

struct rotary {
  const float *x, *cos, *sin;
  float *out;
  struct rotary_geometry g;
  i64 interleaved, transposed;
};

// Pair i is the values at `step * i` and `gap` after it. The gradient is the transposed map.
INLINE void rotate_pairs(float *restrict out, const float *x, const float *cos, const float *sin,
                         i64 pairs, i64 step, i64 gap, int transposed) {
  const float *to_first = transposed ? sin + gap : sin, *to_second = transposed ? sin : sin + gap;
  const float sign = transposed ? 1 : -1;
  for (i64 i = 0; i < pairs * step; i += step) {
    out[i] = x[i] * cos[i] + sign * x[i + gap] * to_first[i];
    out[i + gap] = x[i + gap] * cos[i + gap] - sign * x[i] * to_second[i];
  }
}

static int rotary_rows(const void *arguments, i64 start, i64 stop) {
  const struct rotary a = *(const struct rotary *)arguments;
  const i64 *shape = a.g.shape, half = a.g.width / 2;
  for (i64 row = start; row < stop; row++) {
    const i64 i = row / shape[2] / shape[1], j = row / shape[2] % shape[1], k = row % shape[2];
    const float *x = a.x + i * a.g.x[0] + j * a.g.x[1] + k * a.g.x[2];
    const float *cos = a.cos + i * a.g.cos[0] + j * a.g.cos[1] + k * a.g.cos[2];
    const float *sin = a.sin + i * a.g.sin[0] + j * a.g.sin[1] + k * a.g.sin[2];
    if (a.interleaved)
      rotate_pairs(a.out + row * a.g.width, x, cos, sin, half, 2, 1, a.transposed);
    else
      rotate_pairs(a.out + row * a.g.width, x, cos, sin, half, 1, half, a.transposed);
  }
  return 0;
}

KERNEL(rotary)(const float *x, const float *cos, const float *sin, float *out,
               const struct rotary_geometry *g, i64 interleaved, i64 transposed) {
  struct rotary a = {x, cos, sin, out, *g, interleaved, transposed};
  const i64 rows = g->shape[0] * g->shape[1] * g->shape[2];
  return parallel_for(rotary_rows, &a, rows, rows_per_task(g->width));
}

struct rounding {
  const uint32_t *from;
  uint16_t *to;
  i64 width, stride;
};

static int round_rows(const void *arguments, i64 start, i64 stop) {
  const struct rounding a = *(const struct rounding *)arguments;
  for (i64 row = start; row < stop; row++) {
    const uint32_t *from = a.from + row * a.stride;
    uint16_t *to = a.to + row * a.width;
    for (i64 i = 0; i < a.width; i++) {
      const uint32_t bits = from[i], nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      const int is_nan = (bits & 0x7fffffff) > 0x7f800000;  // must not round to infinity
      to[i] = (is_nan ? bits | 0x400000 : nearest_even) >> 16;
    }
  }
  return 0;
}

KERNEL(to_bfloat16)(const uint32_t *from, uint16_t *to, i64 rows, i64 width, i64 stride) {
  struct rounding a = {from, to, width, stride};
  return parallel_for(round_rows, &a, rows, rows_per_task(width));
}
