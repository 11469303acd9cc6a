// Weights that are held as bfloat16, int8 or NF4 codes. Few rows are multiplied by the codes
// themselves, widened only in registers.

enum { BFLOAT16, INT8, NF4 };
#define NF4_BLOCK 64  // NF4 values to a scale
#define CODED_ROWS 4  // rows of the weight that are read together

struct coded_shape {
  i64 kind, rows, width, row_bytes, blocks;
};

struct coded {
  const uint8_t *codes;
  const float *scales, *levels;
  const int32_t *starts;
  struct coded_shape s;
  const float *x;
  float *out;
  i64 tokens, grain;
};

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
  const ivec codes = load_codes(row, i, n, kind);
  return kind == BFLOAT16 ? (vec)(codes << 16) : __builtin_convertvector(codes, vec);
}

// The level of each code's low four bits.
INLINE vec nf4_levels(const float *levels, ivec codes) {
#if LANES == 16
  return __builtin_shuffle(load(levels, LANES), codes);
#elif LANES == 8
  return __builtin_shuffle(load(levels, LANES), load(levels + LANES, LANES), codes);
#else
  vec found;
  for (int lane = 0; lane < LANES; lane++) found[lane] = levels[codes[lane] & 15];
  return found;
#endif
}

INLINE i64 start_of(const struct coded *w, i64 row) { return w->starts ? w->starts[row] : 0; }

// The scale of the value at `place`. It never reads outside the row, whatever `starts` says.
INLINE float nf4_scale(const struct coded *w, i64 row, i64 place) {
  return w->scales[row * w->s.blocks + MIN(MAX(place, 0) / NF4_BLOCK, w->s.blocks - 1)];
}

static void decode_row(const struct coded *w, i64 row, float *out) {
  const uint8_t *codes = w->codes + row * w->s.row_bytes;
  const i64 width = w->s.width;
  if (w->s.kind == BFLOAT16) {
    EACH_VECTOR(i, n, width) store(out + i, load_unscaled(codes, i, n, BFLOAT16), n);
  } else if (w->s.kind == INT8) {
    const float scale = w->scales[row];
    EACH_VECTOR(i, n, width) store(out + i, load_unscaled(codes, i, n, INT8) / 127 * scale, n);
  } else {
    const i64 start = start_of(w, row);
    i64 i = 0;
#if LANES > 4
    const ivec shifts = (~lane_numbers() & 1) * 4, pairs = lane_numbers() / 2;
    for (; start % NF4_BLOCK == 0 && i + 2 * LANES <= width; i += 2 * LANES) {
      const ivec bytes = load_codes(codes, i / 2, LANES, NF4);
      for (int half = 0; half < 2; half++) {
        const ivec mine = __builtin_shuffle(bytes, pairs + half * LANES / 2) >> shifts;
        const vec values = nf4_levels(w->levels, mine) * nf4_scale(w, row, start + i);
        store(out + i + half * LANES, values, LANES);
      }
    }
#endif
    for (; i < width; i++)
      out[i] = w->levels[codes[i / 2] >> (i % 2 ? 0 : 4) & 15] * nf4_scale(w, row, start + i);
  }
}

static int decode_rows(const void *arguments, i64 start, i64 stop) {
  const struct coded *w = arguments;
  for (i64 row = start; row < stop; row++) decode_row(w, row, w->out + row * w->s.width);
  return 0;
}

// `count` rows from `first` on.
KERNEL(decode)(const uint8_t *codes, const float *scales, const float *levels,
               const int32_t *starts, const struct coded_shape *s, float *out, i64 first,
               i64 count) {
  struct coded w = {codes + first * s->row_bytes, scales ? scales + first * s->blocks : NULL, levels,
                    starts ? starts + first : NULL, *s, NULL, out, 0, 0};
  return parallel_for(decode_rows, &w, count, rows_per_task(s->width));
}

INLINE void dot_unscaled(const struct coded *w, i64 start, i64 stop, const int kind) {
  const i64 width = w->s.width, ahead = 2 * CODED_ROWS * w->s.row_bytes;
  for (i64 first = start; first < stop; first += CODED_ROWS) {
    const uint8_t *rows[CODED_ROWS];
    for (int r = 0; r < CODED_ROWS; r++)
      rows[r] = w->codes + MIN(first + r, stop - 1) * w->s.row_bytes;
    for (i64 token = 0; token < w->tokens; token++) {
      const float *x = w->x + token * width;
      vec even[CODED_ROWS] = {0}, odd[CODED_ROWS] = {0};
      i64 done = 0;
      for (; done + 4 * LANES <= width; done += 4 * LANES) {
        for (int r = 0; r < CODED_ROWS; r++)
          __builtin_prefetch(rows[r] + ahead + done * (kind == BFLOAT16 ? 2 : 1));
        for (i64 i = done; i < done + 4 * LANES; i += 2 * LANES) {
          const vec a = load(x + i, LANES), b = load(x + i + LANES, LANES);
          for (int r = 0; r < CODED_ROWS; r++) {
            even[r] += a * load_unscaled(rows[r], i, LANES, kind);
            odd[r] += b * load_unscaled(rows[r], i + LANES, LANES, kind);
          }
        }
      }
      float totals[CODED_ROWS];
      for (int r = 0; r < CODED_ROWS; r++) totals[r] = sum_lanes(even[r] + odd[r]);
      for (int r = 0; r < MIN(CODED_ROWS, stop - first); r++) {
        vec rest = {0};
        EACH_VECTOR(i, n, width - done) {
          rest += load(x + done + i, n) * load_unscaled(rows[r], done + i, n, kind);
        }
        const float total = done < width ? totals[r] + sum_lanes(rest) : totals[r];
        w->out[token * w->s.rows + first + r] =
            kind == INT8 ? total * (w->scales[first + r] * (1.f / 127)) : total;
      }
    }
  }
}

// For rows of whole blocks. In each 2 * LANES values of `x`, the even ones come first.
static void dot_nf4(const struct coded *w, i64 start, i64 stop) {
  for (i64 row = start; row < stop; row++) {
    const uint8_t *codes = w->codes + row * w->s.row_bytes;
    for (i64 token = 0; token < w->tokens; token++) {
      const float *x = w->x + token * w->s.width;
      vec total = {0};
      for (i64 block = 0; block < w->s.width; block += NF4_BLOCK) {
        __builtin_prefetch(codes + block / 2 + 2048);
        vec even = {0}, odd = {0};
        for (i64 i = block; i < block + NF4_BLOCK; i += 2 * LANES) {
          const ivec bytes = load_codes(codes, i / 2, LANES, NF4);
          even += load(x + i, LANES) * nf4_levels(w->levels, bytes >> 4);
          odd += load(x + i + LANES, LANES) * nf4_levels(w->levels, bytes);
        }
        total += (even + odd) * nf4_scale(w, row, start_of(w, row) + block);
      }
      w->out[token * w->s.rows + row] = sum_lanes(total);
    }
  }
}

static int dot_with_codes(const void *arguments, i64 start, i64 stop) {
  const struct coded w = *(const struct coded *)arguments;
  if (w.s.kind == BFLOAT16)
    dot_unscaled(&w, start, stop, BFLOAT16);
  else if (w.s.kind == INT8)
    dot_unscaled(&w, start, stop, INT8);
  else
    dot_nf4(&w, start, stop);
  return 0;
}

static int dot_with_decoded(const void *arguments, i64 start, i64 stop) {
  const struct coded *w = arguments;
  float *values = allocate(w->s.width);
  if (!values) return 1;
  for (i64 row = start; row < stop; row++) {
    decode_row(w, row, values);
    for (i64 token = 0; token < w->tokens; token++)
      w->out[token * w->s.rows + row] = dot(w->x + token * w->s.width, values, w->s.width);
  }
  free(values);
  return 0;
}

// x @ weight.T
KERNEL(coded_dot)(const uint8_t *codes, const float *scales, const float *levels,
                  const int32_t *starts, const struct coded_shape *s, const float *x, float *out,
                  i64 tokens) {
  struct coded w = {codes, scales, levels, starts, *s, x, out, tokens, 0};
  const i64 grain = CODED_ROWS * CEIL_DIV(2 * rows_per_task(s->width), CODED_ROWS);
  if (s->kind != NF4) return parallel_for(dot_with_codes, &w, s->rows, grain);
  int has_whole_blocks = s->width % NF4_BLOCK == 0;
  for (i64 row = 0; starts && row < s->rows; row++) has_whole_blocks &= starts[row] % NF4_BLOCK == 0;
  if (!has_whole_blocks) return parallel_for(dot_with_decoded, &w, s->rows, grain);
  float *paired = allocate(tokens * s->width);
  if (!paired) return 1;
  for (i64 i = 0; i < tokens * s->width; i += 2 * LANES)
    for (int lane = 0; lane < LANES; lane++)
      paired[i + lane] = x[i + 2 * lane], paired[i + LANES + lane] = x[i + 2 * lane + 1];
  w.x = paired;
  parallel_for(dot_with_codes, &w, s->rows, grain);
  free(paired);
  return 0;
}

// Each task sums its own run of a bfloat16 weight's rows into a part of the result.
static int sum_of_half_rows(const void *arguments, i64 start, i64 stop) {
  const struct coded w = *(const struct coded *)arguments;
  const i64 width = w.s.width;
  float *part = w.out + start / w.grain * w.tokens * width;
  memset(part, 0, 4 * w.tokens * width);
  for (i64 first = start; first < stop; first += STREAMS) {
    const uint8_t *rows = w.codes + first * w.s.row_bytes;
    const int count = MIN(STREAMS, stop - first);
    for (i64 token = 0; token < w.tokens; token++) {
      float *to = part + token * width;
      const float *x = w.x + token * w.s.rows + first;
      i64 done = 0;
      if (count == STREAMS) {
        vec factors[STREAMS];
        for (int r = 0; r < STREAMS; r++) factors[r] = splat(x[r]);
        for (; done + 2 * LANES <= width; done += 2 * LANES) {
          vec a = load(to + done, LANES), b = load(to + done + LANES, LANES);
          for (int r = 0; r < STREAMS; r++) {
            const uint8_t *row = rows + r * w.s.row_bytes;
            __builtin_prefetch(row + STREAMS * w.s.row_bytes + 2 * done);
            a += factors[r] * load_unscaled(row, done, LANES, BFLOAT16);
            b += factors[r] * load_unscaled(row, done + LANES, LANES, BFLOAT16);
          }
          store(to + done, a, LANES), store(to + done + LANES, b, LANES);
        }
      }
      for (int r = 0; r < count; r++) {
        EACH_VECTOR(i, n, width - done) {
          const vec values = load_unscaled(rows + r * w.s.row_bytes, done + i, n, BFLOAT16);
          store(to + done + i, load(to + done + i, n) + x[r] * values, n);
        }
      }
    }
  }
  return 0;
}

// x @ weight, for a bfloat16 weight
KERNEL(half_rows_matmul)(const uint8_t *codes, const struct coded_shape *s, const float *x,
                         float *out, i64 tokens) {
  const i64 grain = STREAMS * MAX(9, CEIL_DIV(2 * rows_per_task(s->width), STREAMS));
  const i64 parts = CEIL_DIV(s->rows, grain), size = tokens * s->width;
  struct coded w = {codes, NULL, NULL, NULL, *s, x, allocate(parts * size), tokens, grain};
  if (!w.out) return 1;
  parallel_for(sum_of_half_rows, &w, s->rows, grain);
  memcpy(out, w.out, 4 * size);
  for (i64 part = 1; part < parts; part++) add_scaled(out, w.out + part * size, 1, size);
  free(w.out);
  return 0;
}
