// Products with int8 or NF4 rows in 16-bit integers, for the decoder. Each block of 64 inputs is
// rounded to steps of 1/16383 of its largest, and so are NF4's levels. Eight such products still
// fit in 32 bits. An output is the same, bit for bit, however many tokens there are.
#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>

#define HAS_INTEGER_DOT 1
#define INTEGER_STEPS 16383
#define INTEGER_TOKENS 8  // that share the unpacking of a block

struct integer_dot {
  struct coded w;
  int16_t *inputs;
  float *input_scales;
  uint8_t level_bytes[2][16];  // the low and the high ones
};

// NF4's inputs are stored in the order in which `unpack_block` gives the levels.
static int round_inputs(const void *arguments, i64 start, i64 stop) {
  const struct integer_dot p = *(const struct integer_dot *)arguments;
  const int is_nf4 = p.w.s.kind == NF4;
  const float unit = 1.f / INTEGER_STEPS / (is_nf4 ? INTEGER_STEPS : 127);
  for (i64 block = start; block < stop; block++) {
    const float *x = p.w.x + block * NF4_BLOCK;
    int32_t bits = 0x0f000000;  // 6e-30. Compared as integers, a NaN is the largest
    for (int i = 0; i < NF4_BLOCK; i++) bits = MAX(bits, ((const int32_t *)x)[i] & INT32_MAX);
    float peak;
    memcpy(&peak, &bits, sizeof peak);
    p.input_scales[block] = peak * unit;
    const __m256 factor = _mm256_set1_ps(INTEGER_STEPS / peak);
    __m256i parts[4], *to = (__m256i *)(p.inputs + block * NF4_BLOCK);
    for (int i = 0; i < 4; i++) {
      const __m256i first = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 16 * i) * factor);
      const __m256i second = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 16 * i + 8) * factor);
      to[i] = parts[i] = _mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), 0xd8);
    }
    for (int i = 0; is_nf4 && i < 2; i++) {
      const __m256i a = _mm256_permute2x128_si256(parts[i], parts[i + 2], 0x20);
      const __m256i b = _mm256_permute2x128_si256(parts[i], parts[i + 2], 0x31);
#define EVEN(x) _mm256_srai_epi32(_mm256_slli_epi32(x, 16), 16)
      to[i] = _mm256_packs_epi32(EVEN(a), EVEN(b));
      to[i + 2] = _mm256_packs_epi32(_mm256_srai_epi32(a, 16), _mm256_srai_epi32(b, 16));
#undef EVEN
    }
  }
  return 0;
}

INLINE void unpack_block(__m256i *weights, const uint8_t *codes, __m256i low, __m256i high,
                         const int kind) {
  if (kind == INT8) {
    for (int i = 0; i < 4; i++)
      weights[i] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(codes + 16 * i)));
    return;
  }
  const __m256i bytes = _mm256_loadu_si256((const void *)codes), nibble = _mm256_set1_epi8(15);
  for (int odd = 0; odd < 2; odd++) {
    const __m256i index = (odd ? bytes : _mm256_srli_epi16(bytes, 4)) & nibble;
    const __m256i lows = _mm256_shuffle_epi8(low, index), highs = _mm256_shuffle_epi8(high, index);
    weights[2 * odd] = _mm256_unpacklo_epi8(lows, highs);
    weights[2 * odd + 1] = _mm256_unpackhi_epi8(lows, highs);
  }
}

INLINE __m128 sum_four_vectors(const __m256 *x) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// Outputs `first`, `first + gap` and so on. Four divides `rows * tokens`.
INLINE void integer_tile(const struct integer_dot *p, i64 token, i64 first, i64 gap, const int rows,
                         const int tokens, const int kind) {
  const struct coded *w = &p->w;
  const i64 blocks = w->s.width / NF4_BLOCK, block_bytes = kind == NF4 ? 32 : 64;
  const __m256i low = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p->level_bytes[0]));
  const __m256i high = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p->level_bytes[1]));
  const uint8_t *codes[DOT_ROWS];
  const float *scales[DOT_ROWS];
  __m256 sums[INTEGER_TOKENS] = {0};
  for (int r = 0; r < rows; r++) {
    const i64 row = MIN(first + r * gap, w->s.rows - 1);
    codes[r] = w->codes + row * w->s.row_bytes;
    scales[r] = w->scales + row * w->s.blocks + start_of(w, row) / NF4_BLOCK;
  }
  for (i64 block = 0; block < blocks; block++) {
#pragma GCC unroll 4
    for (int r = 0; r < rows; r++) {
      __m256i weights[4];
      __builtin_prefetch(codes[r] + block * block_bytes + 1024);
      unpack_block(weights, codes[r] + block * block_bytes, low, high, kind);
#pragma GCC unroll 8
      for (int t = 0; t < tokens; t++) {
        const i64 at = (token + t) * blocks + block;
        const __m256i *x = (const __m256i *)p->inputs + 4 * at;
#define PRODUCT(i) _mm256_madd_epi16(weights[i], x[i])
        const __m256i total = _mm256_add_epi32(_mm256_add_epi32(PRODUCT(0), PRODUCT(1)),
                                               _mm256_add_epi32(PRODUCT(2), PRODUCT(3)));
#undef PRODUCT
        __m256 scale = _mm256_set1_ps(p->input_scales[at]);
        if (kind == NF4) scale *= _mm256_set1_ps(scales[r][block]);
        sums[r * tokens + t] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(total), scale, sums[r * tokens + t]);
      }
    }
  }
#pragma GCC unroll 2
  for (int four = 0; four < rows * tokens; four += 4) {
    const __m128 totals = sum_four_vectors(sums + four);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      const int r = (four + i) / tokens, t = (four + i) % tokens;
      if (first + r * gap < w->s.rows)
        w->out[(token + t) * w->s.rows + first + r * gap] = totals[i] * (kind == INT8 ? *scales[r] : 1);
    }
  }
}

INLINE void integer_piece(const struct integer_dot *p, i64 start, i64 stop, const int kind) {
  const i64 gap = CEIL_DIV(p->w.s.rows, DOT_ROWS);
  i64 token = 0;
#define IN_GROUPS(rows, group)                                                 \
  for (; token + group <= p->w.tokens; token += group)                         \
    for (i64 stream = 0; stream < DOT_ROWS; stream += rows)                    \
      for (i64 first = start; first < stop; first++)                           \
        integer_tile(p, token, first + stream * gap, gap, rows, group, kind);
  IN_GROUPS(1, INTEGER_TOKENS)
  IN_GROUPS(2, 2)
  IN_GROUPS(4, 1)
#undef IN_GROUPS
}

static int integer_rows(const void *arguments, i64 start, i64 stop) {
  const struct integer_dot p = *(const struct integer_dot *)arguments;
  if (p.w.s.kind == NF4)
    integer_piece(&p, start, stop, NF4);
  else
    integer_piece(&p, start, stop, INT8);
  return 0;
}

// x @ weight.T, for rows of whole blocks.
static int dot_in_integers(const struct coded *w) {
  const i64 blocks = w->tokens * w->s.width / NF4_BLOCK;
  struct integer_dot p = {*w, (int16_t *)allocate(blocks * (NF4_BLOCK / 2 + 1))};
  if (!p.inputs) return 1;
  p.input_scales = (float *)(p.inputs + blocks * NF4_BLOCK);
  for (int code = 0; code < 16; code++) {
    const int level = lrintf(w->levels[code] * INTEGER_STEPS);
    p.level_bytes[0][code] = level, p.level_bytes[1][code] = level >> 8;
  }
  parallel_for(round_inputs, &p, blocks, rows_per_task(NF4_BLOCK));
  // With several tokens, a piece writes whole cache lines of each.
  const i64 grain = w->tokens > 1 ? 16 : CEIL_DIV(PIECE_BYTES, DOT_ROWS * w->s.width);
  parallel_for(integer_rows, &p, CEIL_DIV(w->s.rows, DOT_ROWS), grain);
  free(p.inputs);
  return 0;
}
#endif
