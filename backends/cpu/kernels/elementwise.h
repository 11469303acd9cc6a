// SwiGLU, the rotary embedding, and rounding to bfloat16.
#pragma once

#include "bfloat16.h"

struct swiglu {
  const void *gate, *up;  // bfloat16 if they `are_narrow`
  const float *grad;
  float *out, *dgate, *dup;
  i64 width, stride, are_narrow;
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
      const vec gate = load_either(a.gate, in, n, a.are_narrow), open = sigmoid(gate);
      const vec up = load_either(a.up, in, n, a.are_narrow);
      if (a.grad) {
        vec grad = load(a.grad + out, n);
        store(a.dup + in, gate * open * grad, n);
        store(a.dgate + in, open * (1 + gate * (1 - open)) * grad * up, n);
      }
      if (a.out) store(a.out + out, gate * open * up, n);
    }
  }
  return 0;
}

KERNEL(swiglu_forward)(const void *gate, const void *up, float *out, i64 rows, i64 width,
                       i64 stride, i64 are_narrow) {
  struct swiglu a = {gate, up, NULL, out, NULL, NULL, width, stride, are_narrow};
  return parallel_for(swiglu_rows, &a, rows, rows_per_task(width));
}

// `out`, unless it is NULL, gets forward's result again. Any result may take an input's place.
KERNEL(swiglu_backward)(const void *gate, const void *up, const float *grad, float *dgate,
                        float *dup, float *out, i64 rows, i64 width, i64 stride, i64 are_narrow) {
  struct swiglu a = {gate, up, grad, out, dgate, dup, width, stride, are_narrow};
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

struct gelu {
  const float *x, *grad;
  float *out;
  i64 approximate;
};

// The normal distribution function, from a fit of log(erfc) that keeps the digits of its tail.
INLINE vec normal_gate(vec x) {
  const vec z = choose(x < 0, -x, x) * 0.70710678f, t = 1 / (1 + 0.5f * z);
  vec fit = ((0.17087277f * t - 0.82215223f) * t + 1.48851587f) * t - 1.13520398f;
  fit = ((fit * t + 0.27886807f) * t - 0.18628806f) * t + 0.09678418f;
  fit = ((fit * t + 0.37409196f) * t + 1.00002368f) * t - 1.26551223f;
  const vec tail = 0.5f * t * exp_negative(fit - z * z);
  return choose(x < 0, tail, 1 - tail);
}

static int gelu_run(const void *arguments, i64 start, i64 stop) {
  const struct gelu a = *(const struct gelu *)arguments;
  const float twice_root = 1.59576912f, cubic = 0.044715f;  // 2 * sqrt(2 / pi)
  EACH_VECTOR(offset, n, stop - start) {
    const i64 i = start + offset;
    const vec x = load(a.x + i, n);
    const vec near = choose(x > 20, splat(20), choose(x < -20, splat(-20), x)), square = near * near;
    const vec gate = a.approximate ? sigmoid(twice_root * near * (1 + cubic * square)) : normal_gate(near);
    if (!a.grad) {
      store(a.out + i, x * gate, n);
      continue;
    }
    const vec slope = a.approximate ? gate * (1 - gate) * twice_root * (1 + 3 * cubic * square)
                                    : 0.39894228f * exp_negative(-0.5f * square);
    store(a.out + i, load(a.grad + i, n) * (gate + x * slope), n);
  }
  return 0;
}

// With `grad`, the result is the gradient of `x`.
KERNEL(gelu)(const float *x, const float *grad, float *out, i64 count, i64 approximate) {
  struct gelu a = {x, grad, out, approximate};
  return parallel_for(gelu_run, &a, count, 16384);
}

struct addition {
  float *total;
  const float *addend;
};

static int add_run_to(const void *arguments, i64 start, i64 stop) {
  const struct addition a = *(const struct addition *)arguments;
  add_scaled(a.total + start, a.addend + start, 1, stop - start);
  return 0;
}

KERNEL(add_to)(float *total, const float *addend, i64 count) {
  return parallel_for(add_run_to, &(struct addition){total, addend}, count, 32768);
}

// `b` is added to each row of `a`.
KERNEL(add)(const float *a, const float *b, float *out, i64 rows, i64 width) {
  for (i64 at = 0; at < rows * width; at += width)
    EACH_VECTOR(i, n, width) store(out + at + i, load(a + at + i, n) + load(b + i, n), n);
  return 0;
}

// Appends to a cache. `geometry` has the four sizes and strides of `x`, and the cache's capacity.
KERNEL(append)(const float *x, float *cache, const i64 *geometry, i64 length) {
  const i64 *size = geometry, *stride = geometry + 4;
  for (i64 b = 0; b < size[0]; b++)
    for (i64 s = 0; s < size[1]; s++)
      for (i64 h = 0; h < size[2]; h++) {
        const float *from = x + b * stride[0] + s * stride[1] + h * stride[2];
        float *to = cache + ((b * geometry[8] + length + s) * size[2] + h) * size[3];
        for (i64 i = 0; i < size[3]; i++) to[i] = from[i * stride[3]];
      }
  return 0;
}
