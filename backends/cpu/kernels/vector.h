// Vectors of LANES floats, in the compiler's portable vector types.
#pragma once

#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

// Steps `i` over `width` values; `n` is how many of them the vector at `i` holds.
#define EACH_VECTOR(i, n, width) \
  for (i64 i = 0, n; n = MIN(LANES, (width) - i), i < (width); i += LANES)

INLINE vec splat(float x) { return x - (vec){0}; }

static __attribute__((noinline, cold)) vec load_tail(const float *from, i64 n, float padding) {
  vec x = splat(padding);
  memcpy(&x, from, 4 * n);
  return x;
}

static __attribute__((noinline, cold)) void store_tail(float *to, vec x, i64 n) {
  memcpy(to, &x, 4 * n);
}

INLINE vec load_padded(const float *from, i64 n, float padding) {
  if (__builtin_expect(n != LANES, 0)) return load_tail(from, n, padding);
  vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE vec load(const float *from, i64 n) { return load_padded(from, n, 0); }

INLINE void store(float *to, vec x, i64 n) {
  if (__builtin_expect(n != LANES, 0))
    store_tail(to, x, n);
  else
    memcpy(to, &x, sizeof x);
}

INLINE vec choose(ivec condition, vec yes, vec no) {
  return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

// `a` unless `b` is greater, so a NaN in `b` is passed over.
INLINE vec larger(vec a, vec b) { return choose(b > a, b, a); }

INLINE ivec lane_numbers(void) {
  ivec numbers;
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

typedef float quad __attribute__((vector_size(16)));

INLINE quad sum_quads(vec x) {
  quad parts[LANES / 4], total;
  memcpy(parts, &x, sizeof x);
  total = parts[0];
  for (int part = 1; part < LANES / 4; part++) total += parts[part];
  return total;
}

INLINE float sum_lanes(vec x) {
  const quad total = sum_quads(x);
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// `sum_lanes` of each, in fewer steps.
INLINE quad sum_lanes_of_four(const vec *x) {
  const quad a = sum_quads(x[0]), b = sum_quads(x[1]), c = sum_quads(x[2]), d = sum_quads(x[3]);
  const quad ab = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
  const quad cd = (quad){c[0], d[0], c[1], d[1]} + (quad){c[2], d[2], c[3], d[3]};
  return (quad){ab[0], ab[1], cd[0], cd[1]} + (quad){ab[2], ab[3], cd[2], cd[3]};
}

INLINE float max_lanes(vec x) {
  float peak = x[0];
  for (int lane = 1; lane < LANES; lane++) peak = MAX(peak, x[lane]);
  return peak;
}

// e^x for x <= 0, to about 1 ulp. NaN stays NaN. It is 0 below e^-80, because products of smaller
// values would be denormal, and many times slower.
INLINE vec exp_negative(vec x) {
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the integer in the low bits
  vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  vec series = r * (1.f / 5040) + 1.f / 720;
  series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  vec power = (vec)(((ivec)shifted + 127) << 23);
  return (vec)(~(x < -80.f) & (ivec)(series * power));
}

INLINE float dot(const float *a, const float *b, i64 width) {
  vec total = {0};
  EACH_VECTOR(i, n, width) total += load(a + i, n) * load(b + i, n);
  return sum_lanes(total);
}

// to += weight * from
INLINE void add_scaled(float *to, const float *from, float weight, i64 width) {
  EACH_VECTOR(i, n, width) store(to + i, load(to + i, n) + weight * load(from + i, n), n);
}

static inline float *allocate(i64 floats) {
  void *memory;
  return posix_memalign(&memory, 64, 4 * floats) ? NULL : memory;
}
