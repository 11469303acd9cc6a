// Matmuls and transposes for blocks that already sit in cache, so that packing them would not pay.
#pragma once

#include "bfloat16.h"

#define TILE_ROWS 6
#define TILE_WIDTH (TILE_VECTORS * LANES)
#define UNROLLED _Pragma("GCC unroll 8")

// An operand whose element (i, k) is at `data[i * row + k * step]`.
struct strided {
  const float *data;
  i64 row, step;
};

INLINE vec add_products(vec sum, vec a, vec b) { return sum + a * b; }

// sums[i] += a[i * row] * b[0:TILE_WIDTH]
INLINE void add_outer_product(vec sums[TILE_ROWS][TILE_VECTORS], const float *a, i64 row,
                              const float *b, const int rows, vec (*const add)(vec, vec, vec)) {
  vec right[TILE_VECTORS];
  UNROLLED for (int j = 0; j < TILE_VECTORS; j++) right[j] = load(b + j * LANES, LANES);
  UNROLLED for (int i = 0; i < rows; i++) {
    uint32_t word;  // not as a float, since it may be a pair
    memcpy(&word, a + i * row, sizeof word);
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
      sums[i][j] = add(sums[i][j], (vec)(word + (uvec){0}), right[j]);
  }
}

// c[rows, width] (+)= a[rows, depth] @ b[depth, width]. TILE_WIDTH divides `width`, and the rows
// of `c` and `b` are `stride` apart.
struct small_product {
  float *c;
  struct strided a;
  const float *b;
  i64 stride, rows, width, depth, accumulates;
};

INLINE int multiply_tile(struct small_product p, i64 row, i64 column, const int rows,
                         vec (*const add)(vec, vec, vec)) {
  const float *a = p.a.data + row * p.a.row, *b = p.b + column;
  vec sums[TILE_ROWS][TILE_VECTORS] = {0};
#pragma GCC unroll 2
  for (i64 k = 0; k < p.depth; k++, a += p.a.step, b += p.stride)
    add_outer_product(sums, a, p.a.row, b, rows, add);
  float *c = p.c + row * p.stride + column;
  UNROLLED for (int i = 0; i < rows; i++, c += p.stride)
    UNROLLED for (int j = 0; j < TILE_WIDTH; j += LANES) {
      const vec sum = sums[i][j / LANES];
      store(c + j, p.accumulates ? sum + load(c + j, LANES) : sum, LANES);
    }
  return rows;
}

INLINE void multiply_tiles(struct small_product p, vec (*const add)(vec, vec, vec)) {
  for (i64 j = 0; j < p.width; j += TILE_WIDTH)
    for (i64 i = 0, left; (left = p.rows - i) > 0;)
      i += left >= TILE_ROWS && left != 8 ? multiply_tile(p, i, j, TILE_ROWS, add)
           : left >= 4                    ? multiply_tile(p, i, j, 4, add)
                                          : multiply_tile(p, i, j, 1, add);
}

typedef void multiplier(const struct small_product *);

static void multiply(const struct small_product *p) { multiply_tiles(*p, add_products); }

// The elements of both operands are pairs of bfloat16 along the depth, which counts those pairs.
static void multiply_pairs_portably(const struct small_product *p) {
  multiply_tiles(*p, add_pair_products);
}

static multiplier *multiply_pairs = multiply_pairs_portably;

#ifdef WITH_PAIR_INSTRUCTION
WITH_PAIR_INSTRUCTION static void multiply_pairs_at_once(const struct small_product *p) {
  multiply_tiles(*p, add_pair_products_at_once);
}
#endif

// Whether `other` gives what the portable form does, on small integers, whose sums are exact.
static inline int multiplies_pairs(multiplier *other) {
  enum { ROWS = TILE_ROWS + 4 + 1, DEPTH = 3, SIZE = ROWS * TILE_WIDTH };
  float values[2 * SIZE], pairs[SIZE], results[2][SIZE];
  for (int i = 0; i < 2 * SIZE; i++) values[i] = i * i % 251 - 125;
  pair_rows(pairs, values, 2 * ROWS, TILE_WIDTH);
  for (int turn = 0; turn < 2; turn++) {
    memcpy(results[turn], values, sizeof results[turn]);
    const struct small_product p = {results[turn], {pairs, DEPTH, 1}, pairs + TILE_WIDTH,
                                    TILE_WIDTH,    ROWS, TILE_WIDTH,  DEPTH, 1};
    (turn ? other : multiply_pairs_portably)(&p);
  }
  return !memcmp(results[0], results[1], sizeof results[0]);
}

// Call it at load. It returns whether the processor's own instruction will multiply pairs.
KERNEL(choose_pair_products)(void) {
#ifdef WITH_PAIR_INSTRUCTION
  if (__builtin_cpu_supports("avx512bf16") && multiplies_pairs(multiply_pairs_at_once))
    multiply_pairs = multiply_pairs_at_once;
#endif
  return multiply_pairs != multiply_pairs_portably;
}

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// to[columns, rows] is the transpose of from[rows, columns].
static void transpose(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows,
                      i64 columns) {
  const i64 whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (i64 i = 0; i < whole_rows; i += 4)
    for (i64 j = 0; j < whole_columns; j += 4) {
      quad x[4];
      UNROLLED for (int r = 0; r < 4; r++) memcpy(x + r, from + (i + r) * from_stride + j, 16);
      UNROLLED for (int round = 0; round < 2; round++) {
        const quad a = x[0], b = x[1], c = x[2], d = x[3];
        x[0] = SHUFFLE(a, c, 0, 4, 1, 5), x[1] = SHUFFLE(a, c, 2, 6, 3, 7);
        x[2] = SHUFFLE(b, d, 0, 4, 1, 5), x[3] = SHUFFLE(b, d, 2, 6, 3, 7);
      }
      UNROLLED for (int r = 0; r < 4; r++) memcpy(to + (j + r) * to_stride + i, x + r, 16);
    }
  for (i64 i = 0; i < rows; i++)
    for (i64 j = i < whole_rows ? whole_columns : 0; j < columns; j++)
      to[j * to_stride + i] = from[i * from_stride + j];
}
