// One of the decoder's linear maps, in any form of weight, for any number of tokens.

struct low_rank {
  const float *down, *up;  // [inputs, rank] and [rank, outputs]
  i64 rank, first_output, outputs;
  double scale;
};

// In a stack, each expert's matrix follows the one before.
struct linear_map {
  const uint8_t *codes;
  const float *scales, *levels;
  const int32_t *starts;
  struct coded_shape s;
  i64 rows_are_outputs;
  const float *bias;
  const struct low_rank *adapters;
  i64 adapter_count;
};

// What products need besides their operands. `gemm` may be NULL.
struct product_tools {
  sgemm gemm;
  float *panel, *narrow, *change;
};

INLINE i64 inputs_of(const struct linear_map *m) { return m->rows_are_outputs ? m->s.width : m->s.rows; }
INLINE i64 outputs_of(const struct linear_map *m) { return m->rows_are_outputs ? m->s.rows : m->s.width; }

static int times_weight(const struct product_tools *tools, struct coded w, i64 rows_are_outputs) {
  const struct coded_shape s = w.s;
  const i64 k = rows_are_outputs ? s.width : s.rows, n = rows_are_outputs ? s.rows : s.width;
#ifdef HAS_INTEGER_DOT
  // They are 256 bits wide, so for a long prompt AVX-512's floats are no slower.
  const int suits_integers = LANES == 8 || w.tokens <= 4 * FEW_TOKENS || !tools->gemm;
  if ((s.kind == INT8 || s.kind == NF4) && suits_integers && has_whole_blocks(&w))
    return dot_in_integers(&w);
#endif
  if (w.tokens > FEW_TOKENS && tools->gemm && s.kind == FLOAT32)
    return tools->gemm('N', rows_are_outputs ? 'T' : 'N', w.tokens, n, k, 1, w.x, k,
                       (const float *)w.codes, s.width, 0, w.out, n);
  if (w.tokens > FEW_TOKENS && tools->gemm)
    return THIS_BUILD(coded_panels)(w.codes, w.scales, w.levels, w.starts, &s, w.x, w.out, w.tokens,
                                    rows_are_outputs, tools->panel, tools->gemm);
  for (i64 done = 0; done < w.tokens; done += FEW_TOKENS) {
    const i64 m = MIN(FEW_TOKENS, w.tokens - done);
    const float *x = w.x + done * k;
    float *out = w.out + done * n;
    if (rows_are_outputs ? THIS_BUILD(coded_dot)(w.codes, w.scales, w.levels, w.starts, &s, x, out, m)
                         : sum_in_parts((struct few_rows){x, w.codes, NULL, NULL, out, m, n, k, k,
                                                          s.row_bytes, s.kind}))
      return 1;
  }
  return 0;
}

static int times_factor(const struct product_tools *tools, const float *x, const float *factor,
                        float *out, i64 tokens, i64 k, i64 n) {
  const struct coded w = {(const uint8_t *)factor, .s = {FLOAT32, k, n, 4 * n}, x, out, tokens};
  return times_weight(tools, w, 0);
}

// Adds the adapter's change, from its `narrow` values, to `tokens` rows of `width` outputs.
static int add_change(const struct product_tools *tools, const struct low_rank *a, i64 expert,
                      const float *narrow, float *out, i64 tokens, i64 width) {
  const float *up = a->up + expert * a->rank * a->outputs;
  if (times_factor(tools, narrow, up, tools->change, tokens, a->rank, a->outputs)) return 1;
  for (i64 t = 0; t < tokens; t++)
    add_scaled(out + t * width + a->first_output, tools->change + t * a->outputs, a->scale, a->outputs);
  return 0;
}

static int apply_map(const struct product_tools *tools, const struct linear_map *m, i64 expert,
                     const float *x, float *out, i64 tokens) {
  const i64 k = inputs_of(m), n = outputs_of(m), rows_before = expert * m->s.rows;
  const struct coded w = {m->codes + rows_before * m->s.row_bytes,
                          m->scales ? m->scales + rows_before * m->s.blocks : NULL,
                          m->levels, m->starts, m->s, x, out, tokens};
  if (times_weight(tools, w, m->rows_are_outputs)) return 1;
  for (i64 t = 0; m->bias && t < tokens; t++) add_scaled(out + t * n, m->bias, 1, n);
  for (const struct low_rank *a = m->adapters; a < m->adapters + m->adapter_count; a++)
    if (times_factor(tools, x, a->down + expert * k * a->rank, tools->narrow, tokens, k, a->rank) ||
        add_change(tools, a, expert, tools->narrow, out, tokens, n))
      return 1;
  return 0;
}

// The row of an embedding's table.
static int look_up(const struct product_tools *tools, const struct linear_map *m, i64 row,
                   float *out) {
  const struct coded w = {m->codes, m->scales, m->levels, m->starts, m->s};
  if (m->s.kind == FLOAT32)
    memcpy(out, m->codes + row * m->s.row_bytes, m->s.row_bytes);
  else
    decode_row(&w, row, out);
  for (const struct low_rank *a = m->adapters; a < m->adapters + m->adapter_count; a++)
    if (add_change(tools, a, 0, a->down + row * a->rank, out, 1, m->s.width)) return 1;
  return 0;
}
