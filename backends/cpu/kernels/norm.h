// RMS norm over rows.
#include "bfloat16.h"

struct norm {
  const float *x, *addend, *weight, *dy, *dtotal;
  float *y, *total, *rstd, *dx, *daddend, *dweight_parts;
  i64 width, grain;
  float epsilon;
  const void *kept;  // `x` as backward has it
  i64 is_narrow;     // whether that is bfloat16
};

static float reciprocal_rms(const float *x, i64 width, float epsilon) {
  double squares = dot(x, x, width);
  if (isinf(squares)) {  // too large to square in float32
    squares = 0;
    for (i64 i = 0; i < width; i++) squares += (double)x[i] * x[i];
  }
  return 1 / sqrt(squares / width + epsilon);
}

static int norm_rows(const void *arguments, i64 start, i64 stop) {
  const struct norm a = *(const struct norm *)arguments;
  for (i64 row = start; row < stop; row++) {
    const i64 at = row * a.width;
    const float *x = a.x + at;
    if (a.addend) {
      EACH_VECTOR(i, n, a.width) {
        store(a.total + at + i, load(x + i, n) + load(a.addend + at + i, n), n);
      }
      x = a.total + at;
    }
    const float rstd = a.rstd[row] = reciprocal_rms(x, a.width, a.epsilon);
    EACH_VECTOR(i, n, a.width) store(a.y + at + i, load(x + i, n) * rstd * load(a.weight + i, n), n);
  }
  return 0;
}

KERNEL(rms_norm_forward)(const float *x, const float *addend, const float *weight, float *y,
                         float *total, float *rstd, i64 rows, i64 width, float epsilon) {
  struct norm a = {.x = x, .addend = addend, .weight = weight, .y = y, .total = total,
                   .rstd = rstd, .width = width, .epsilon = epsilon};
  return parallel_for(norm_rows, &a, rows, rows_per_task(width));
}

static int scale_kept_rows(const void *arguments, i64 start, i64 stop) {
  const struct norm a = *(const struct norm *)arguments;
  for (i64 row = start; row < stop; row++) {
    EACH_VECTOR(i, n, a.width) {
      const vec x = load_either(a.kept, row * a.width + i, n, a.is_narrow);
      store(a.y + row * a.width + i, x * a.rstd[row] * load(a.weight + i, n), n);
    }
  }
  return 0;
}

// The result of forward, from what backward keeps.
KERNEL(rms_norm_again)(const void *x, const float *weight, float *rstd, float *y, i64 rows,
                       i64 width, i64 is_narrow) {
  struct norm a = {.kept = x, .is_narrow = is_narrow, .weight = weight, .rstd = rstd, .y = y,
                   .width = width};
  return parallel_for(scale_kept_rows, &a, rows, rows_per_task(width));
}

static int norm_gradient_rows(const void *arguments, i64 start, i64 stop) {
  const struct norm a = *(const struct norm *)arguments;
  float *dweight = a.dweight_parts + start / a.grain * a.width;
  for (i64 row = start; row < stop; row++) {
    const i64 at = row * a.width;
    const float rstd = a.rstd[row];
    vec along = {0};
    EACH_VECTOR(i, n, a.width) {
      vec product = load_either(a.kept, at + i, n, a.is_narrow) * rstd * load(a.dy + at + i, n);
      store(dweight + i, load(dweight + i, n) + product, n);
      along += product * load(a.weight + i, n);
    }
    const float mean = sum_lanes(along) / a.width;
    EACH_VECTOR(i, n, a.width) {
      vec unit = load_either(a.kept, at + i, n, a.is_narrow) * rstd;
      vec dx = (load(a.dy + at + i, n) * load(a.weight + i, n) - unit * mean) * rstd;
      store(a.dx + at + i, dx, n);  // even before a sum, which then rounds as a separate one does
      if (a.dtotal) store(a.dx + at + i, dx += load(a.dtotal + at + i, n), n);
      if (a.y) store(a.y + at + i, unit * load(a.weight + i, n), n);
      if (a.daddend) store(a.daddend + at + i, dx, n);
    }
  }
  return 0;
}

// Unless they are NULL, `daddend` gets a copy of `dx`, and `y` gets forward's result again.
KERNEL(rms_norm_backward)(const void *x, const float *weight, float *rstd, const float *dy,
                          const float *dtotal, float *dx, float *daddend, float *dweight, float *y,
                          i64 rows, i64 width, i64 is_narrow) {
  const i64 grain = MAX(32, rows_per_task(width)), parts = CEIL_DIV(rows, grain);
  struct norm a = {.kept = x, .is_narrow = is_narrow, .weight = weight, .rstd = rstd, .dy = dy,
                   .dtotal = dtotal, .dx = dx, .daddend = daddend, .y = y,
                   .dweight_parts = calloc(parts * width, 4), .width = width, .grain = grain};
  if (!a.dweight_parts) return 1;
  parallel_for(norm_gradient_rows, &a, rows, grain);
  memset(dweight, 0, 4 * width);
  for (i64 part = 0; part < parts; part++)
    add_scaled(dweight, a.dweight_parts + part * width, 1, width);
  free(a.dweight_parts);
  return 0;
}
