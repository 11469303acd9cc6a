// Products with a few rows, as in decoding. They stream the weight once, and widen its values only
// in registers. The rows that are read together lie far apart, each in a long run of its own: the
// processor's prefetcher follows such streams better than it does neighbouring rows.

enum { BFLOAT16, INT8, NF4, FLOAT32 };
#define STREAMS 8      // rows of the weight that are summed together
#define DOT_ROWS 4     // and that are multiplied together
#define DOT_TOKENS 3   // by so many rows of the input
#define FEW_TOKENS 16  // up to here a product is bound by reading the weight
#define PIECE_BYTES 16384
#define AHEAD_BYTES 256  // asking any further ahead gets in the prefetcher's way

// GCC widens its own vector types in several steps, where these processors take one.
#if LANES == 8
#include <immintrin.h>
#define WIDEN_BYTES(sign, from) _mm256_cvtep##sign##8_epi32(_mm_loadl_epi64((const void *)(from)))
#define WIDEN_SHORTS(from) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(from)))
#elif LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#define WIDEN_BYTES(sign, from) _mm512_cvtep##sign##8_epi32(_mm_loadu_si128((const void *)(from)))
#define WIDEN_SHORTS(from) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from)))
#endif

// The `n` codes from `i` on, as integers. An NF4 code here is a byte of two.
INLINE ivec load_codes(const uint8_t *row, i64 i, i64 n, const int kind) {
#ifdef WIDEN_BYTES
  if (__builtin_expect(n == LANES, 1))
    return (ivec)(kind == BFLOAT16 ? WIDEN_SHORTS(row + 2 * i)
                  : kind == INT8   ? WIDEN_BYTES(i, row + i)
                                   : WIDEN_BYTES(u, row + i));
#endif
  int32_t lanes[LANES] = {0};
  for (i64 lane = 0; lane < n; lane++)
    lanes[lane] = kind == BFLOAT16 ? ((const uint16_t *)row)[i + lane]
                  : kind == INT8   ? (int8_t)row[i + lane]
                                   : row[i + lane];
  ivec codes;
  memcpy(&codes, lanes, sizeof codes);
  return codes;
}

INLINE vec load_unscaled(const uint8_t *row, i64 i, i64 n, const int kind) {
  if (kind == FLOAT32) return load((const float *)row + i, n);
  const ivec codes = load_codes(row, i, n, kind);
  return kind == BFLOAT16 ? (vec)(codes << 16) : __builtin_convertvector(codes, vec);
}

INLINE i64 bytes_of(const int kind) { return kind == FLOAT32 ? 4 : kind == BFLOAT16 ? 2 : 1; }

INLINE void fetch_ahead(const uint8_t *row, i64 i, const int kind) {
  if (i * bytes_of(kind) % 64 == 0) __builtin_prefetch(row + i * bytes_of(kind) + AHEAD_BYTES);
}

// out[m, n] = a[m, k] @ b, or @ b.T. An int8 `b` has one of `scales` for each output.
struct few_rows {
  const float *a;
  const uint8_t *b;
  const float *bias, *scales;
  float *out;
  i64 m, n, k, a_stride, b_bytes, kind, grain;
};

// Outputs `first`, `first + gap` and so on, up to `stop`.
INLINE void dot_tile(const struct few_rows *p, i64 token, i64 first, i64 gap, i64 stop,
                     const int tokens, const int kind) {
  const uint8_t *b[DOT_ROWS];
  for (int r = 0; r < DOT_ROWS; r++) b[r] = p->b + MIN(first + r * gap, stop - 1) * p->b_bytes;
  const float *a = p->a + token * p->a_stride;
  vec sums[DOT_TOKENS][DOT_ROWS] = {0};
#define STEP(n)                                                                      \
  _Pragma("GCC unroll 4") for (int r = 0; r < DOT_ROWS; r++) {                       \
    const vec weights = load_unscaled(b[r], i, n, kind);                             \
    _Pragma("GCC unroll 4") for (int t = 0; t < tokens; t++)                         \
      sums[t][r] += load(a + t * p->a_stride + i, n) * weights;                      \
  }
  i64 i = 0;
  for (; i + LANES <= p->k; i += LANES) {
    for (int r = 0; r < DOT_ROWS; r++) fetch_ahead(b[r], i, kind);
    STEP(LANES)
  }
  if (i < p->k) STEP(p->k - i)
#undef STEP
#pragma GCC unroll 4
  for (int t = 0; t < tokens; t++) {
    const quad totals = sum_lanes_of_four(sums[t]);
    for (i64 r = 0, row = first; r < DOT_ROWS && row < stop; r++, row += gap) {
      const float total = kind == INT8 ? totals[r] * (p->scales[row] * (1.f / 127)) : totals[r];
      p->out[(token + t) * p->n + row] = p->bias ? total + p->bias[row] : total;
    }
  }
}

INLINE void dot_tokens(const struct few_rows *p, i64 first, i64 gap, i64 stop, const int kind) {
  i64 token = 0;
  for (; token + DOT_TOKENS <= p->m; token += DOT_TOKENS)
    dot_tile(p, token, first, gap, stop, DOT_TOKENS, kind);
  for (; token < p->m; token++) dot_tile(p, token, first, gap, stop, 1, kind);
}

// b is [n, k]: each output is a dot product.
static int dot_with_rows(const void *arguments, i64 start, i64 stop) {
  const struct few_rows p = *(const struct few_rows *)arguments;
  const i64 gap = CEIL_DIV(p.n, DOT_ROWS);
  for (i64 first = start; first < stop; first++) {
    if (p.kind == FLOAT32) dot_tokens(&p, first, gap, p.n, FLOAT32);
    if (p.kind == BFLOAT16) dot_tokens(&p, first, gap, p.n, BFLOAT16);
    if (p.kind == INT8) dot_tokens(&p, first, gap, p.n, INT8);
  }
  return 0;
}

static int dot_in_pieces(struct few_rows p) {
  const i64 grain = CEIL_DIV(PIECE_BYTES, DOT_ROWS * p.k * bytes_of(p.kind));
  return parallel_for(dot_with_rows, &p, CEIL_DIV(p.n, DOT_ROWS), grain);
}

// Whole vectors, and a cache line more, so that the tokens' rows do not compete for one cache set.
INLINE i64 part_stride(i64 n) { return CEIL_DIV(n, 16) * 16 + 16; }

// Adds `rows` rows of b, `gap` apart, to each token's part of the result, `vectors` at a time.
INLINE void add_rows(const struct few_rows *p, float *restrict part, i64 first, i64 gap,
                     const int rows, const int vectors, const i64 tokens, const int kind) {
  const uint8_t *b = p->b + first * p->b_bytes;
  const i64 stride = part_stride(p->n), apart = gap * p->b_bytes, n = p->n;
  const i64 ahead = tokens == 1 ? AHEAD_BYTES : 4 * AHEAD_BYTES;
  float a[tokens][rows];
  for (i64 t = 0; t < tokens; t++)
    for (int r = 0; r < rows; r++) a[t][r] = p->a[t * p->a_stride + first + r * gap];
#define STEP(vectors, width)                                                               \
  {                                                                                        \
    vec weights[STREAMS][4];                                                               \
    _Pragma("GCC unroll 8") for (int r = 0; r < rows; r++)                                 \
      _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)                            \
        weights[r][v] = load_unscaled(b + r * apart, i + v * LANES, width, kind);          \
    for (i64 t = 0; t < tokens; t++) {                                                     \
      vec *totals = (vec *)(part + t * stride + i);                                        \
      _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {                          \
        vec total = totals[v];                                                             \
        _Pragma("GCC unroll 8") for (int r = 0; r < rows; r++)                             \
          total += a[t][r] * weights[r][v];                                                \
        totals[v] = total;                                                                 \
      }                                                                                    \
    }                                                                                      \
  }
  i64 i = 0;
  for (; i + vectors * LANES <= n; i += vectors * LANES) {
    for (int r = 0; r < rows; r++)
      for (int at = 0; at < vectors * LANES * bytes_of(kind); at += 64)
        __builtin_prefetch(b + r * apart + i * bytes_of(kind) + at + ahead);
    STEP(vectors, LANES)
  }
  for (; i < n; i += LANES) STEP(1, MIN(LANES, n - i))
#undef STEP
}

INLINE void add_run(const struct few_rows *p, float *part, i64 first, i64 stop, const int kind) {
  const i64 gap = p->k / STREAMS;
  for (; first < MIN(stop, gap); first++)
    if (p->m == 1)
      add_rows(p, part, first, gap, STREAMS, 4, 1, kind);
    else  // the weights must stay in registers for all the tokens
      for (int r = 0; r < STREAMS; r += 4) add_rows(p, part, first + r * gap, gap, 4, 2, p->m, kind);
  for (i64 row = gap * STREAMS; first < stop && row < p->k; row++)
    add_rows(p, part, row, 0, 1, 1, p->m, kind);
}

// b is [k, n]: each task sums its own run of b's rows into a part of the result.
static int sum_of_rows(const void *arguments, i64 start, i64 stop) {
  const struct few_rows p = *(const struct few_rows *)arguments;
  const i64 size = p.m * part_stride(p.n);
  float *part = p.out + start / p.grain * size;
  memset(part, 0, 4 * size);
  if (p.kind == FLOAT32) add_run(&p, part, start, stop, FLOAT32);
  if (p.kind == BFLOAT16) add_run(&p, part, start, stop, BFLOAT16);
  return 0;
}

struct parts {
  const struct few_rows *p;
  float *out;
  i64 count;
};

static int add_up_parts(const void *arguments, i64 start, i64 stop) {
  const struct parts a = *(const struct parts *)arguments;
  const i64 width = a.p->n, stride = part_stride(width), size = a.p->m * stride;
  for (i64 t = start; t < stop; t++) {
    const float *first = a.p->out + t * stride, *bias = a.p->bias;
    EACH_VECTOR(i, n, width) {
      vec total = load(first + i, LANES);
      for (i64 part = 1; part < a.count; part++) total += load(first + part * size + i, LANES);
      store(a.out + t * width + i, bias ? total + load(bias + i, n) : total, n);
    }
  }
  return 0;
}

static int sum_in_parts(struct few_rows p) {
  // A power of two of parts, so that they divide among threads, and each of 64 rows or more.
  const i64 steps = CEIL_DIV(p.k, STREAMS);
  i64 count = 1;
  while (count < 64 && p.k / count >= 2 * MAX(64, rows_per_task(p.n))) count *= 2;
  p.grain = CEIL_DIV(steps, count);
  const struct parts parts = {&p, p.out, CEIL_DIV(steps, p.grain)};
  if (!(p.out = allocate(parts.count * p.m * part_stride(p.n)))) return 1;
  parallel_for(sum_of_rows, &p, steps, p.grain);
  parallel_for(add_up_parts, &parts, p.m, rows_per_task(4 * parts.count * p.n));
  free(p.out);
  return 0;
}

KERNEL(few_rows_matmul)(const float *a, const uint8_t *b, const float *bias, float *out, i64 m,
                        i64 n, i64 k, i64 a_stride, i64 b_stride, i64 b_transposed) {
  struct few_rows p = {a, b, bias, NULL, out, m, n, k, a_stride, 4 * b_stride, FLOAT32};
  return b_transposed ? dot_in_pieces(p) : sum_in_parts(p);
}
