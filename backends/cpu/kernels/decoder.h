// A whole decoder, from ids to logits. decoder.py and decoder_structs.py pack the structs.
//
// It runs in stages: the embedding, each block's attention and its MLP, and the head. A stage leaves
// its output in `delta`, where tensor ranks can sum it, and the next adds that to `residual`.

struct rms_norm {
  const float *weight;  // NULL for no norm
  double epsilon, offset;
};

enum { SILU, GELU, GELU_TANH };

struct mlp {
  struct linear_map gate_up, down;
  i64 activation;
};

struct decoder_block {
  struct rms_norm attention_norm, query_norm, key_norm, attention_output_norm;
  struct rms_norm mlp_norm, mlp_output_norm;
  struct linear_map qkv, output;
  i64 window, rotation, interleaved;
  double scale;
  struct mlp mlp, shared;  // the first is a stack if `top_k` is not 0
  struct linear_map router, shared_gate;
  i64 top_k, normalize;
};

struct decoder {
  i64 hidden, heads, key_heads, width, first_id, block_count;
  double embedding_scale, logit_cap;
  struct linear_map embedding, head;
  struct rms_norm norm;
  const struct decoder_block *blocks;
};

_Static_assert(sizeof(struct linear_map) == 13 * 8 && sizeof(struct decoder_block) == 130 * 8 &&
                   sizeof(struct decoder) == 38 * 8,
               "decoder_structs.py must change with these structs");

struct rotation {
  const double *frequencies;
  i64 pairs;
  double factor;
};

// The new tokens of one text. Its cache is [block, key or value, head, capacity, width].
struct span {
  float *cache;
  const struct rotation *rotations;
  i64 capacity, length, tokens;
};

struct place {
  const struct span *span;
  i64 position;
};

// The buffers have a row for each token.
struct pass {
  struct product_tools tools;
  float *residual, *normed, *wide, *inner, *gathered, *scores, *tables;
  struct place *places;
  i64 *chosen;
  float *delta;
  const struct span *spans;
  const i64 *ids;
  float *logits;
  i64 span_count, tokens, finished;  // so many spans, from the first on, want their logits
  i64 rotation_count;
};

struct stage {
  const struct decoder *d;
  const struct pass *p;
  i64 number;  // of the block
  const struct rms_norm *of_delta, *norm;
};

static void normalise(const struct rms_norm *norm, const float *x, float *out, i64 width) {
  const float rstd = reciprocal_rms(x, width, norm->epsilon), offset = norm->offset;
  EACH_VECTOR(i, n, width) store(out + i, load(x + i, n) * rstd * (load(norm->weight + i, n) + offset), n);
}

static int add_and_normalise(const void *arguments, i64 start, i64 stop) {
  const struct stage *s = arguments;
  const i64 hidden = s->d->hidden;
  for (i64 at = start * hidden; at < stop * hidden; at += hidden) {
    float *delta = s->p->delta + at;
    if (s->of_delta && s->of_delta->weight) normalise(s->of_delta, delta, delta, hidden);
    add_scaled(s->p->residual + at, delta, 1, hidden);
    normalise(s->norm, s->p->residual + at, s->p->normed + at, hidden);
  }
  return 0;
}

// A token's cos, and then its sin, each as wide as a head.
INLINE float *table_of(const struct decoder *d, const struct pass *p, i64 token, i64 rotation) {
  return p->tables + (token * p->rotation_count + rotation) * 2 * d->width;
}

static int embed(const struct decoder *d, const struct pass *p) {
  i64 token = 0;
  for (const struct span *span = p->spans; span < p->spans + p->span_count; span++)
    for (i64 i = 0; i < span->tokens; i++) p->places[token++] = (struct place){span, span->length + i};
  memset(p->residual, 0, 4 * p->tokens * d->hidden);
  memset(p->delta, 0, 4 * p->tokens * d->hidden);
  for (token = 0; token < p->tokens; token++) {
    const i64 row = p->ids[token] - d->first_id;
    if (row >= 0 && row < d->embedding.s.rows) {  // or another rank has it
      if (look_up(&p->tools, &d->embedding, row, p->normed)) return 1;
      add_scaled(p->delta + token * d->hidden, p->normed, d->embedding_scale, d->hidden);
    }
    for (i64 r = 0; r < p->rotation_count; r++) {
      const struct rotation *rotation = p->places[token].span->rotations + r;
      float *table = table_of(d, p, token, r);
      for (i64 pair = 0; pair < rotation->pairs; pair++) {
        const double angle = p->places[token].position * rotation->frequencies[pair];
        table[pair] = cos(angle) * rotation->factor;
        table[d->width + pair] = sin(angle) * rotation->factor;
      }
    }
  }
  return 0;
}

INLINE float *cached_head(const struct stage *s, const struct span *span, i64 head) {
  return span->cache + (2 * s->number * s->d->key_heads + head) * span->capacity * s->d->width;
}

INLINE void turn(float *restrict x, const float *cos, const float *sin, i64 pairs, i64 step, i64 gap) {
  for (i64 i = 0; i < pairs; i++) {
    const float first = x[i * step], second = x[i * step + gap];
    x[i * step] = first * cos[i] - second * sin[i];
    x[i * step + gap] = second * cos[i] + first * sin[i];
  }
}

// Normalises and rotates the queries and keys, and appends the keys and values to their caches.
static int prepare_heads(const void *arguments, i64 start, i64 stop) {
  const struct stage *s = arguments;
  const struct decoder_block *b = s->d->blocks + s->number;
  const i64 width = s->d->width, heads = s->d->heads, all = heads + 2 * s->d->key_heads;
  for (i64 token = start; token < stop; token++) {
    const struct place at = s->p->places[token];
    const float *cos = table_of(s->d, s->p, token, b->rotation), *sin = cos + width;
    const i64 pairs = at.span->rotations[b->rotation].pairs;
    for (i64 head = 0; head < all; head++) {
      float *x = s->p->wide + (token * all + head) * width;
      if (head < heads + s->d->key_heads) {
        const struct rms_norm *norm = head < heads ? &b->query_norm : &b->key_norm;
        if (norm->weight) normalise(norm, x, x, width);
        if (b->interleaved)
          turn(x, cos, sin, pairs, 2, 1);
        else
          turn(x, cos, sin, pairs, 1, pairs);
      }
      if (head >= heads)
        memcpy(cached_head(s, at.span, head - heads) + at.position * width, x, 4 * width);
    }
  }
  return 0;
}

// A text's few new tokens attend one by one, together with those of the other texts.
static int attend(const struct stage *s) {
  const struct decoder *d = s->d;
  const struct decoder_block *b = d->blocks + s->number;
  const i64 width = d->width, row = (d->heads + 2 * d->key_heads) * width;
  struct lone_query lone[s->p->tokens];
  i64 count = 0;
  for (i64 token = 0; token < s->p->tokens;) {
    const struct place at = s->p->places[token];
    const i64 queries = at.span->tokens, head = at.span->capacity * width;
    const float *query = s->p->wide + token * row, *keys = cached_head(s, at.span, 0);
    const float *values = cached_head(s, at.span, d->key_heads);
    float *out = s->p->inner + token * d->heads * width;
    if (queries <= FEW_TOKENS) {
      const i64 oldest = b->window ? MAX(0, at.position + 1 - b->window) : 0;
      lone[count++] = (struct lone_query){query, keys + oldest * width, values + oldest * width, out,
                                          at.position + 1 - oldest, head};
      token++;
      continue;
    }
    const struct geometry g = {.batch = 1, .queries = queries, .keys = at.position + queries,
                               .heads = d->heads, .key_heads = d->key_heads, .width = width,
                               .value_width = width, .causal = 1, .query = {0, row, width},
                               .key = {0, width, head}, .value = {0, width, head}, .window = b->window};
    if (THIS_BUILD(attend_forward)(query, keys, values, NULL, out, NULL, &g, 0, 0, b->scale)) return 1;
    token += queries;
  }
  return attend_to_caches((struct cached_attention){lone, d->heads, d->key_heads, width, 0, b->scale}, count);
}

static int self_attention(struct stage s) {
  const struct pass *p = s.p;
  const struct decoder_block *b = s.d->blocks + s.number;
  s.of_delta = s.number ? &b[-1].mlp_output_norm : NULL, s.norm = &b->attention_norm;
  parallel_for(add_and_normalise, &s, p->tokens, rows_per_task(s.d->hidden));
  if (apply_map(&p->tools, &b->qkv, 0, p->normed, p->wide, p->tokens)) return 1;
  parallel_for(prepare_heads, &s, p->tokens, rows_per_task(outputs_of(&b->qkv)));
  if (attend(&s)) return 1;
  return apply_map(&p->tools, &b->output, 0, p->inner, p->delta, p->tokens);
}

struct gating {
  const float *fused;
  float *out;
  i64 width, approximate;
};

static int gelu_gate_rows(const void *arguments, i64 start, i64 stop) {
  const struct gating *a = arguments;
  for (i64 row = start; row < stop; row++) {
    const float *gate = a->fused + 2 * row * a->width, *up = gate + a->width;
    float *out = a->out + row * a->width;
    gelu_run(&(struct gelu){gate, NULL, out, a->approximate}, 0, a->width);
    EACH_VECTOR(i, n, a->width) store(out + i, load(out + i, n) * load(up + i, n), n);
  }
  return 0;
}

// `out` may be `x`.
static int gated_mlp(const struct pass *p, const struct mlp *mlp, i64 expert, const float *x,
                     float *out, i64 tokens) {
  const i64 width = inputs_of(&mlp->down);
  if (apply_map(&p->tools, &mlp->gate_up, expert, x, p->wide, tokens)) return 1;
  const struct gating gating = {p->wide, p->inner, width, mlp->activation == GELU_TANH};
  if (mlp->activation == SILU)
    THIS_BUILD(swiglu_forward)(p->wide, p->wide + width, p->inner, tokens, width, 2 * width, 0);
  else
    parallel_for(gelu_gate_rows, &gating, tokens, rows_per_task(width));
  return apply_map(&p->tools, &mlp->down, expert, p->inner, out, tokens);
}

// Turns a token's scores into the weights of the experts that it chooses, and -1 for the others.
static void choose_experts(float *scores, i64 experts, i64 top_k, i64 normalize, i64 *chosen) {
  float weights[top_k], total = 0, kept = 0, peak = -INFINITY;
  for (i64 e = 0; e < experts; e++) peak = MAX(peak, scores[e]);
  for (i64 e = 0; e < experts; e++) total += expf(scores[e] - peak);
  for (i64 k = 0; k < top_k; k++) {
    i64 best = 0;
    for (i64 e = 1; e < experts; e++) best = scores[e] > scores[best] ? e : best;
    kept += weights[k] = expf(scores[best] - peak) / total;
    chosen[k] = best, scores[best] = -INFINITY;
  }
  for (i64 e = 0; e < experts; e++) scores[e] = -1;
  for (i64 k = top_k; k--;) scores[chosen[k]] = normalize ? weights[k] / kept : weights[k];
}

static int mix_experts(const struct stage *s, const struct decoder_block *b, i64 tokens) {
  const struct pass *p = s->p;
  const i64 hidden = s->d->hidden, experts = outputs_of(&b->router);
  memset(p->delta, 0, 4 * tokens * hidden);
  if (b->shared.down.codes) {
    if (gated_mlp(p, &b->shared, 0, p->normed, p->gathered, tokens)) return 1;
    const int is_gated = b->shared_gate.codes != NULL;
    if (is_gated && apply_map(&p->tools, &b->shared_gate, 0, p->normed, p->scores, tokens)) return 1;
    for (i64 t = 0; t < tokens; t++)
      add_scaled(p->delta + t * hidden, p->gathered + t * hidden,
                 is_gated ? sigmoid(splat(p->scores[t]))[0] : 1, hidden);
  }
  if (apply_map(&p->tools, &b->router, 0, p->normed, p->scores, tokens)) return 1;
  for (i64 t = 0; t < tokens; t++)
    choose_experts(p->scores + t * experts, experts, b->top_k, b->normalize, p->chosen);
  for (i64 e = 0; e < experts; e++) {
    i64 count = 0;
    for (i64 t = 0; t < tokens; t++)
      if (p->scores[t * experts + e] != -1) {
        memcpy(p->gathered + count * hidden, p->normed + t * hidden, 4 * hidden);
        p->chosen[count++] = t;
      }
    if (count && gated_mlp(p, &b->mlp, e, p->gathered, p->gathered, count)) return 1;
    for (i64 i = 0; i < count; i++)
      add_scaled(p->delta + p->chosen[i] * hidden, p->gathered + i * hidden,
                 p->scores[p->chosen[i] * experts + e], hidden);
  }
  return 0;
}

// Nothing after the last attention needs any other token.
static void keep_last_tokens(const struct decoder *d, const struct pass *p) {
  for (i64 span = 0, end = 0; span < p->finished; span++) {
    end += p->spans[span].tokens;
    memmove(p->residual + span * d->hidden, p->residual + (end - 1) * d->hidden, 4 * d->hidden);
    memmove(p->delta + span * d->hidden, p->delta + (end - 1) * d->hidden, 4 * d->hidden);
  }
}

static int feed_forward(struct stage s) {
  const struct decoder_block *b = s.d->blocks + s.number;
  i64 tokens = s.p->tokens;
  if (s.number == s.d->block_count - 1) keep_last_tokens(s.d, s.p), tokens = s.p->finished;
  if (!tokens) return 0;
  s.of_delta = &b->attention_output_norm, s.norm = &b->mlp_norm;
  parallel_for(add_and_normalise, &s, tokens, rows_per_task(s.d->hidden));
  if (b->top_k) return mix_experts(&s, b, tokens);
  return gated_mlp(s.p, &b->mlp, 0, s.p->normed, s.p->delta, tokens);
}

static int cap_logits(const void *arguments, i64 start, i64 stop) {
  const struct stage *s = arguments;
  const float cap = s->d->logit_cap;
  for (i64 i = start; i < stop; i++) s->p->logits[i] = tanhf(s->p->logits[i] / cap) * cap;
  return 0;
}

static int output_head(struct stage s) {
  const struct decoder *d = s.d;
  const i64 rows = s.p->finished;
  if (!rows) return 0;
  s.of_delta = &d->blocks[d->block_count - 1].mlp_output_norm, s.norm = &d->norm;
  parallel_for(add_and_normalise, &s, rows, rows_per_task(d->hidden));
  if (apply_map(&s.p->tools, &d->head, 0, s.p->normed, s.p->logits, rows)) return 1;
  return d->logit_cap ? parallel_for(cap_logits, &s, rows * outputs_of(&d->head), 4096) : 0;
}

KERNEL(decoder_stages)(const struct decoder *d, const struct pass *p, i64 first, i64 stop) {
  for (i64 stage = first; stage < stop; stage++) {
    const struct stage s = {d, p, (stage - 1) / 2};
    if (stage == 0                     ? embed(d, p)
        : stage > 2 * d->block_count   ? output_head(s)
        : stage % 2                    ? self_attention(s)
                                       : feed_forward(s))
      return 1;
  }
  return 0;
}
