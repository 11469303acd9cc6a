// A matmul for blocks that already sit in cache, so that packing them would not pay.
#pragma once

#define TILE_ROWS 6
#define TILE_WIDTH (TILE_VECTORS * LANES)

// An operand whose element (i, k) is at `data[i * row + k * step]`.
struct strided {
  const float *data;
  i64 row, step;
};

INLINE void multiply_tile(float *c, i64 c_stride, struct strided a, const float *b, i64 b_stride,
                          i64 depth, int accumulate, const int rows) {
  vec sums[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 8
  for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < TILE_VECTORS; j++)
      sums[i][j] = accumulate ? load(c + i * c_stride + j * LANES, LANES) : (vec){0};
  for (i64 k = 0; k < depth; k++) {
    vec right[TILE_VECTORS];
#pragma GCC unroll 4
    for (int j = 0; j < TILE_VECTORS; j++) right[j] = load(b + k * b_stride + j * LANES, LANES);
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
      vec left = splat(a.data[i * a.row + k * a.step]);
#pragma GCC unroll 4
      for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] += left * right[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < TILE_VECTORS; j++) store(c + i * c_stride + j * LANES, sums[i][j], LANES);
}

// c[rows, width] (+)= a[rows, depth] @ b[depth, width]. TILE_WIDTH divides `width`.
static void multiply(float *c, struct strided a, const float *b, i64 rows, i64 width, i64 depth,
                     int accumulate) {
  for (i64 j = 0; j < width; j += TILE_WIDTH) {
    for (i64 i = 0; i < rows;) {
      struct strided left = {a.data + i * a.row, a.row, a.step};
#define TILE(height) \
  (multiply_tile(c + i * width + j, width, left, b + j, width, depth, accumulate, height), height)
      i += rows - i >= TILE_ROWS ? TILE(TILE_ROWS) : rows - i >= 4 ? TILE(4) : TILE(1);
#undef TILE
    }
  }
}
