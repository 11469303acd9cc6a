// Values in bfloat16: rounding, widening, and the dot product of pairs that share a 32-bit word.
#pragma once

typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t half_vec __attribute__((vector_size(2 * LANES)));

// The nearest bfloat16 is in the upper half of each lane. The lower half is junk.
INLINE uvec nearest_bfloat16(vec x) {
  const uvec bits = (uvec)x, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return (uvec)choose(x != x, (vec)(bits | 0x400000), (vec)nearest_even);
}

static __attribute__((noinline, cold)) vec widen_tail(const uint16_t *from, i64 n) {
  uvec bits = {0};
  for (i64 lane = 0; lane < n; lane++) bits[lane] = (uint32_t)from[lane] << 16;
  return (vec)bits;
}

// `n` values from number `i` on, of an array of bfloat16 if it `is_narrow`, and else of floats.
INLINE vec load_either(const void *from, i64 i, i64 n, int is_narrow) {
  if (!is_narrow) return load((const float *)from + i, n);
  const uint16_t *narrow = (const uint16_t *)from + i;
  if (__builtin_expect(n != LANES, 0)) return widen_tail(narrow, n);
  uint32_t lanes[LANES];
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = (uint32_t)narrow[lane] << 16;
  return load((const float *)lanes, LANES);
}

// A pair is kept in the place of a float, with its first value in the lower half.

// to[ceil(rows / 2), width] pairs each value with the one below it, or with 0.
static void pair_rows(float *to, const float *from, i64 rows, i64 width) {
  for (i64 row = 0; row < rows; row += 2) {
    EACH_VECTOR(i, n, width) {
      const float *first = from + row * width + i;
      const uvec second = row + 1 < rows ? nearest_bfloat16(load(first + width, n)) : (uvec){0};
      const uvec pairs = nearest_bfloat16(load(first, n)) >> 16 | (second & 0xffff0000u);
      store(to + row / 2 * width + i, (vec)pairs, n);
    }
  }
}

// to[rows, ceil(width / 2)] pairs each value with the one after it, or with 0. It may write up
// to LANES / 2 words past the end.
static void pair_columns(float *to, const float *from, i64 rows, i64 width) {
  for (i64 row = 0; row < rows; row++) {
    EACH_VECTOR(i, n, width) {
      const uvec bits = nearest_bfloat16(load(from + row * width + i, n)) >> 16;
      const half_vec narrow = __builtin_convertvector(bits, half_vec);
      memcpy(to + row * CEIL_DIV(width, 2) + i / 2, &narrow, sizeof narrow);
    }
  }
}

// In each lane, `sum` plus the dot product of two pairs. It adds in VDPBF16PS's order.
INLINE vec add_pair_products(vec sum, vec a, vec b) {
  sum += (vec)((uvec)a & 0xffff0000u) * (vec)((uvec)b & 0xffff0000u);
  return sum + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}

#if LANES == 16 && defined(__AVX512F__) && __GNUC__ >= 10
#include <immintrin.h>
#define WITH_PAIR_INSTRUCTION __attribute__((target("avx512bf16")))

WITH_PAIR_INSTRUCTION INLINE vec add_pair_products_at_once(vec sum, vec a, vec b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif
