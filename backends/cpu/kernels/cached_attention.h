// Attention of single tokens to their caches. The query heads of a group read their keys together,
// and a long cache is cut into runs for the threads to share. The runs depend on its length alone.

#define KEY_BLOCK 32  // so many keys and values stay in the first cache for the whole group
#define LEAST_KEY_RUN 64
#define MOST_KEY_RUNS 8

// `keys` and `values` start at the oldest that it sees, and its key heads are `head_stride` apart.
struct lone_query {
  const float *query, *keys, *values;
  float *out;
  i64 visible, head_stride;
};

struct cached_attention {
  const struct lone_query *tokens;
  i64 heads, key_heads, width, runs;
  float scale;
  float *partial;  // for each token, head and run: the weighted values, the peak and the total
};

INLINE i64 key_run(i64 visible) { return MAX(LEAST_KEY_RUN, CEIL_DIV(visible, MOST_KEY_RUNS)); }

INLINE float *partial_of(const struct cached_attention *a, i64 token, i64 head, i64 run) {
  return a->partial + ((token * a->heads + head) * a->runs + run) * (a->width + 2);
}

INLINE void attend_to_block(float *out, const float *query, const float *keys, const float *values,
                            const float *ahead, i64 count, i64 width, float scale) {
  _Alignas(vec) float scores[KEY_BLOCK];
  for (i64 first = 0; first < count; first += 4) {
    vec products[4] = {0};
    const float *four[4];
    for (int k = 0; k < 4; k++) four[k] = keys + MIN(first + k, count - 1) * width;
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) {
      for (int line = 0; line < 4 * LANES; line += 16) __builtin_prefetch(ahead + first * width + 4 * i + line);
      for (int k = 0; k < 4; k++) products[k] += load(query + i, LANES) * load(four[k] + i, LANES);
    }
    for (int k = 0; i < width && k < 4; k++)
      products[k] += load(query + i, width - i) * load(four[k] + i, width - i);
    *(quad *)(scores + first) = sum_lanes_of_four(products) * scale;
  }
  for (i64 k = count; k < KEY_BLOCK; k++) scores[k] = -INFINITY;
  vec *weights = (vec *)scores, peaks = splat(out[width]), sums = {0};
  for (int j = 0; j < KEY_BLOCK / LANES; j++) peaks = larger(peaks, weights[j]);
  const float peak = max_lanes(peaks), rescale = exp_negative(splat(out[width] - peak))[0];
  for (int j = 0; j < KEY_BLOCK / LANES; j++) sums += weights[j] = exp_negative(weights[j] - peak);
  out[width] = peak, out[width + 1] = out[width + 1] * rescale + sum_lanes(sums);
  i64 done = 0;
  for (; done + 4 * LANES <= width; done += 4 * LANES) {
    vec totals[4];
    for (int j = 0; j < 4; j++) totals[j] = load(out + done + j * LANES, LANES) * rescale;
    for (i64 k = 0; k < count; k++)
      for (int j = 0; j < 4; j++) totals[j] += scores[k] * load(values + k * width + done + j * LANES, LANES);
    memcpy(out + done, totals, sizeof totals);
  }
  for (i64 i = done; i < width; i++) out[i] *= rescale;
  for (i64 k = 0; done < width && k < count; k++)
    add_scaled(out + done, values + k * width + done, scores[k], width - done);
}

static int attend_to_runs(const void *arguments, i64 start, i64 stop) {
  const struct cached_attention a = *(const struct cached_attention *)arguments;
  const i64 group = a.heads / a.key_heads, width = a.width;
  for (i64 task = start; task < stop; task++) {
    const i64 run = task % a.runs, key_head = task / a.runs % a.key_heads;
    const i64 token = task / a.runs / a.key_heads, first_head = key_head * group;
    const struct lone_query q = a.tokens[token];
    const i64 first = run * key_run(q.visible), end = MIN(q.visible, first + key_run(q.visible));
    for (i64 head = first_head; head < first_head + group; head++) {
      float *out = memset(partial_of(&a, token, head, run), 0, 4 * (width + 2));
      out[width] = -INFINITY;
    }
    for (i64 key = first; key < end; key += KEY_BLOCK) {
      const i64 at = key_head * q.head_stride + key * width, count = MIN(KEY_BLOCK, end - key);
      for (i64 member = 0; member < group; member++) {
        // The first head asks for this block's values meanwhile, and the others for the next keys.
        const float *ahead = member ? q.keys + at + KEY_BLOCK * width : q.values + at;
        attend_to_block(partial_of(&a, token, first_head + member, run),
                        q.query + (first_head + member) * width, q.keys + at, q.values + at, ahead,
                        count, width, a.scale);
      }
    }
  }
  return 0;
}

static int join_runs(const void *arguments, i64 start, i64 stop) {
  const struct cached_attention a = *(const struct cached_attention *)arguments;
  for (i64 token = start; token < stop; token++)
    for (i64 head = 0; head < a.heads; head++) {
      const i64 width = a.width, stride = width + 2;
      const float *parts = partial_of(&a, token, head, 0);
      float peak = -INFINITY, total = 0, shares[MOST_KEY_RUNS];
      for (i64 run = 0; run < a.runs; run++) peak = MAX(peak, parts[run * stride + width]);
      for (i64 run = 0; run < a.runs; run++) {
        shares[run] = expf(parts[run * stride + width] - peak);
        total += shares[run] * parts[run * stride + width + 1];
      }
      float *out = memset(a.tokens[token].out + head * width, 0, 4 * width);
      for (i64 run = 0; run < a.runs; run++) add_scaled(out, parts + run * stride, shares[run] / total, width);
    }
  return 0;
}

static int attend_to_caches(struct cached_attention a, i64 count) {
  if (!count) return 0;
  for (i64 t = 0; t < count; t++)
    a.runs = MAX(a.runs, CEIL_DIV(a.tokens[t].visible, key_run(a.tokens[t].visible)));
  if (!(a.partial = allocate(count * a.heads * a.runs * (a.width + 2)))) return 1;
  parallel_for(attend_to_runs, &a, count * a.key_heads * a.runs, 1);
  parallel_for(join_runs, &a, count, rows_per_task(4 * a.heads * a.runs * a.width));
  free(a.partial);
  return 0;
}
