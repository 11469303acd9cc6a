// Weights that are held as bfloat16, int8 or NF4 codes.

#define NF4_BLOCK 64  // NF4 values to a scale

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
  i64 tokens;
};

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
                    starts ? starts + first : NULL, *s, NULL, out, 0};
  return parallel_for(decode_rows, &w, count, rows_per_task(s->width));
}

// `times_block` multiplies a block's levels by inputs in which `x[nf4_order(i)]` has moved to `i`.
#if LANES == 8
// AVX2 is slow to permute floats, so each byte of the levels has a table of its own.
struct nf4_tables {
  __m256i bytes[4];
};

INLINE struct nf4_tables tables_of(const float *levels) {
  struct nf4_tables tables;
  for (int byte = 0; byte < 4; byte++)
    for (int code = 0; code < 32; code++)
      ((uint8_t *)(tables.bytes + byte))[code] = ((const uint8_t *)(levels + code % 16))[byte];
  return tables;
}

INLINE int nf4_order(int i) { return 2 * (i / 4 % 2 * 16 + i / 8 % 4 * 4 + i % 4) + i / 32; }

INLINE vec times_block(const struct nf4_tables *tables, const uint8_t *codes, const float *x) {
  const __m256i both = _mm256_loadu_si256((const void *)codes);
  vec sums[2] = {0};
  for (int odd = 0; odd < 2; odd++) {
    const __m256i index = (odd ? both : _mm256_srli_epi16(both, 4)) & _mm256_set1_epi8(15);
    __m256i b[4];
    for (int byte = 0; byte < 4; byte++) b[byte] = _mm256_shuffle_epi8(tables->bytes[byte], index);
    for (int half = 0; half < 2; half++, x += 2 * LANES) {
      const __m256i low = half ? _mm256_unpackhi_epi8(b[0], b[1]) : _mm256_unpacklo_epi8(b[0], b[1]);
      const __m256i high = half ? _mm256_unpackhi_epi8(b[2], b[3]) : _mm256_unpacklo_epi8(b[2], b[3]);
      sums[0] += load(x, LANES) * (vec)_mm256_unpacklo_epi16(low, high);
      sums[1] += load(x + LANES, LANES) * (vec)_mm256_unpackhi_epi16(low, high);
    }
  }
  return sums[0] + sums[1];
}
#else
struct nf4_tables {
  const float *levels;
};

INLINE struct nf4_tables tables_of(const float *levels) { return (struct nf4_tables){levels}; }

INLINE int nf4_order(int i) { return i - i % (2 * LANES) + 2 * (i % LANES) + i / LANES % 2; }

INLINE vec times_block(const struct nf4_tables *tables, const uint8_t *codes, const float *x) {
  vec even = {0}, odd = {0};
  for (i64 i = 0; i < NF4_BLOCK; i += 2 * LANES) {
    const ivec bytes = load_codes(codes, i / 2, LANES, NF4);
    even += load(x + i, LANES) * nf4_levels(tables->levels, bytes >> 4);
    odd += load(x + i + LANES, LANES) * nf4_levels(tables->levels, bytes);
  }
  return even + odd;
}
#endif

// For rows of whole blocks.
static int dot_nf4(const void *arguments, i64 start, i64 stop) {
  const struct coded copy = *(const struct coded *)arguments, *w = &copy;
  const struct nf4_tables tables = tables_of(w->levels);
  for (i64 row = start; row < stop; row++) {
    const uint8_t *codes = w->codes + row * w->s.row_bytes;
    const float *scales = w->scales + row * w->s.blocks + start_of(w, row) / NF4_BLOCK;
    for (i64 token = 0; token < w->tokens; token++) {
      const float *x = w->x + token * w->s.width;
      vec total = {0};
      for (i64 i = 0; i < w->s.width; i += NF4_BLOCK) {
        __builtin_prefetch(codes + i / 2 + 2048);
        total += times_block(&tables, codes + i / 2, x + i) * scales[i / NF4_BLOCK];
      }
      w->out[token * w->s.rows + row] = sum_lanes(total);
    }
  }
  return 0;
}

static int dot_with_decoded(const void *arguments, i64 start, i64 stop) {
  const struct coded *w = arguments;
  const i64 width = w->s.width;
  float *values = allocate(DOT_ROWS * width);
  if (!values) return 1;
  for (i64 first = start; first < stop; first += DOT_ROWS) {
    const i64 count = MIN(DOT_ROWS, stop - first);
    for (i64 r = 0; r < count; r++) decode_row(w, first + r, values + r * width);
    struct few_rows p = {w->x, (uint8_t *)values, NULL, NULL, w->out + first, w->tokens,
                         w->s.rows, width, width, 4 * width, FLOAT32};
    dot_tokens(&p, 0, 1, count, FLOAT32);
  }
  free(values);
  return 0;
}

// Whether each block of 64 values has one scale, which is among those of its row.
static int has_whole_blocks(const struct coded *w) {
  int is_whole = w->s.width % NF4_BLOCK == 0;
  for (i64 row = 0; w->starts && row < w->s.rows; row++)
    is_whole &= w->starts[row] % NF4_BLOCK == 0 && w->starts[row] >= 0 &&
                w->starts[row] + w->s.width <= w->s.blocks * NF4_BLOCK;
  return is_whole;
}

// x @ weight.T
KERNEL(coded_dot)(const uint8_t *codes, const float *scales, const float *levels,
                  const int32_t *starts, const struct coded_shape *s, const float *x, float *out,
                  i64 tokens) {
  if (s->kind != NF4) {
    struct few_rows p = {x, codes, NULL, scales, out, tokens, s->rows, s->width, s->width,
                         s->row_bytes, s->kind};
    return dot_in_pieces(p);
  }
  const i64 grain = DOT_ROWS * CEIL_DIV(rows_per_task(s->width), DOT_ROWS);
  struct coded w = {codes, scales, levels, starts, *s, x, out, tokens};
  if (!has_whole_blocks(&w) || tokens >= DOT_TOKENS)
    return parallel_for(dot_with_decoded, &w, s->rows, grain);
  float *reordered = allocate(tokens * s->width);
  if (!reordered) return 1;
  for (i64 block = 0; block < tokens * s->width; block += NF4_BLOCK)
#pragma GCC unroll 64
    for (int i = 0; i < NF4_BLOCK; i++) reordered[block + i] = x[block + nf4_order(i)];
  w.x = reordered;
  parallel_for(dot_nf4, &w, s->rows, grain);
  free(reordered);
  return 0;
}

// x @ weight, for a bfloat16 weight
KERNEL(half_rows_matmul)(const uint8_t *codes, const struct coded_shape *s, const float *x,
                         float *out, i64 tokens) {
  return sum_in_parts((struct few_rows){x, codes, NULL, NULL, out, tokens, s->width, s->rows,
                                        s->rows, s->row_bytes, BFLOAT16});
}

// oneDNN's row-major matmul. It returns 0 if it succeeds.
typedef int (*sgemm)(char, char, i64 m, i64 n, i64 k, float alpha, const float *a, i64 a_stride,
                     const float *b, i64 b_stride, float beta, float *c, i64 c_stride);

#define PANEL_VALUES (1 << 21)
#define LEAST_PANEL_ROWS 256

// x @ weight, or @ weight.T, for many tokens. It decodes a run of rows at a time into `panel`.
KERNEL(coded_panels)(const uint8_t *codes, const float *scales, const float *levels,
                     const int32_t *starts, const struct coded_shape *s, const float *x, float *out,
                     i64 tokens, i64 transposed, float *panel, sgemm gemm) {
  const i64 rows = s->rows, width = s->width, step = MAX(LEAST_PANEL_ROWS, PANEL_VALUES / width);
  for (i64 first = 0; first < rows; first += step) {
    const i64 count = MIN(step, rows - first);
    THIS_BUILD(decode)(codes, scales, levels, starts, s, panel, first, count);
    if (transposed ? gemm('N', 'T', tokens, count, width, 1, x, width, panel, width, 0, out + first, rows)
                   : gemm('N', 'N', tokens, width, count, 1, x + first, rows, panel, width, first > 0, out, width))
      return 1;
  }
  return 0;
}
