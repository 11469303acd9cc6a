// Attention in blocks of BLOCK queries by BLOCK keys, with a running softmax.
//
// A block of scores is held as [key, query], so that the softmax of a query runs down one vector
// lane. The statistics keep each query's peak and sum apart: added together, a peak
// from a mask of -1e38 would swallow the sum.
//
// Each document of a packed row is a sequence of its own, so no block spans two of them.
#include "tile.h"

#define BLOCK 64
#define BLOCK_VECTORS (BLOCK / LANES)
#define FEW_QUERIES 4

struct geometry {
  i64 batch, queries, keys, heads, key_heads, width, value_width, causal, mask_is_boolean;
  i64 query[3], key[3], value[3];  // strides of batch, position and head
  i64 mask[4];                     // strides of batch, head, query and key
  i64 window, documents;           // 0 for none. The documents' offsets follow the struct
};

struct attention {
  const float *query, *key, *value;
  const void *mask;
  float *out, *statistics;
  const float *dout;
  float *dquery, *dkey, *dvalue;
  struct geometry g;
  float scale;
  i64 dropped;  // a weight is dropped if its 32 random bits are below this
  uint64_t seed;
  const i64 *offsets;
  i64 mask_start;
};

// SplitMix64's finaliser.
INLINE uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

INLINE i64 count_sequences(const struct geometry *g) {
  return g->documents ? g->documents : g->batch;
}

// The same call for one row of the batch, or for one document.
static struct attention find_sequence(const struct attention *all, i64 number) {
  struct attention a = *all;
  struct geometry *g = &a.g;
  const i64 token = g->documents ? a.offsets[number] : number * g->queries;
  const i64 row = token / g->queries, start = token % g->queries;
  const i64 queries_before = token * g->heads, keys_before = (row * g->keys + start) * g->key_heads;
  a.query += row * g->query[0] + start * g->query[1];
  a.key += row * g->key[0] + start * g->key[1];
  a.value += row * g->value[0] + start * g->value[1];
  a.mask_start = row * g->mask[0] + start * (g->mask[2] + g->mask[3]);
  a.out += queries_before * g->value_width;
  if (a.statistics) a.statistics += queries_before * 2;
  if (a.dout) {
    a.dout += queries_before * g->value_width;
    a.dquery += queries_before * g->width;
    a.dkey += keys_before * g->width;
    a.dvalue += keys_before * g->value_width;
  }
  a.seed = mixed(mixed(a.seed) + number);
  if (g->documents) g->queries = g->keys = a.offsets[number + 1] - token;
  return a;
}

// One head of one sequence.
struct head {
  const float *query, *key, *value;
  i64 mask, out, statistics;  // offsets
  uint64_t seed;
};

INLINE struct head find_head(const struct attention *a, i64 head) {
  const struct geometry *g = &a->g;
  const i64 key_head = head / (g->heads / g->key_heads);
  return (struct head){a->query + head * g->query[2],
                       a->key + key_head * g->key[2],
                       a->value + key_head * g->value[2],
                       a->mask_start + head * g->mask[1],
                       head * g->value_width,
                       head * 2,
                       mixed(a->seed + head)};
}

// The first key in a query's window.
INLINE i64 first_key(const struct geometry *g, i64 query) {
  return g->window ? MAX(0, query + g->keys - g->queries + 1 - g->window) : 0;
}

// The end of the keys that the queries before `stop` can see.
INLINE i64 visible_keys(const struct geometry *g, i64 stop) {
  return g->causal ? MAX(0, stop + g->keys - g->queries) : g->keys;
}

INLINE float mask_at(const struct attention *a, const struct head *h, i64 query, i64 key) {
  const i64 at = h->mask + query * a->g.mask[2] + key * a->g.mask[3];
  if (a->g.mask_is_boolean) return ((const uint8_t *)a->mask)[at] ? 0 : -INFINITY;
  return ((const float *)a->mask)[at];
}

static void copy_rows(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows,
                      i64 width, float scale) {
  for (i64 row = 0; row < rows; row++) {
    EACH_VECTOR(i, n, width) {
      store(to + row * to_stride + i, load(from + row * from_stride + i, n) * scale, n);
    }
  }
}

// to[width, BLOCK], with zeros for the rows that are not there.
static void transpose_block(float *to, const float *from, i64 stride, i64 rows, i64 width,
                            float scale) {
  if (rows < BLOCK) memset(to, 0, 4 * width * BLOCK);
  for (i64 row = 0; row < rows; row++)
    for (i64 i = 0; i < width; i++) to[i * BLOCK + row] = from[row * stride + i] * scale;
}

struct block {
  i64 query, queries, key, keys;  // where it starts, and its size
};

// Fills `scores`. Returns 0 instead if the mask leaves the block no weight, given `peaks`.
static int score_block(float *scores, const struct attention *a, const struct head *h,
                       struct block b, const float *keys, const float *queries,
                       const float *peaks) {
  float bias[BLOCK * BLOCK];
  if (a->mask) {
    int matters = 0;
    if (b.queries < BLOCK) memset(bias, 0, sizeof bias);
    for (i64 q = 0; q < b.queries; q++) {
      const float negligible = peaks[q] > -1e20f ? -1e30f : -INFINITY;
      for (i64 k = 0; k < b.keys; k++)
        matters |= !((bias[k * BLOCK + q] = mask_at(a, h, b.query + q, b.key + k)) <= negligible);
    }
    if (!matters) return 0;
  }
  const i64 width = a->g.width;
  struct strided left = {keys + b.key * width, width, 1};
  multiply(scores, left, queries, b.keys, BLOCK, width, 0);
  if (a->mask) add_scaled(scores, bias, 1, b.keys * BLOCK);
  const i64 seen_by_all = visible_keys(&a->g, b.query + 1);
  for (i64 k = MAX(0, seen_by_all - b.key); k < b.keys; k++) {
    const int32_t first_viewer = b.key + k - (a->g.keys - a->g.queries) - b.query;
    for (int32_t q = 0; q < BLOCK; q += LANES) {
      vec *row = (vec *)(scores + k * BLOCK + q);
      *row = choose(lane_numbers() + q < first_viewer, splat(-INFINITY), *row);
    }
  }
  const i64 too_old_for_some = first_key(&a->g, b.query + b.queries - 1);
  for (i64 k = 0; k < MIN(b.keys, too_old_for_some - b.key); k++) {
    const int32_t viewers = b.key + k + a->g.window - (a->g.keys - a->g.queries) - b.query;
    for (int32_t q = 0; q < BLOCK; q += LANES) {
      vec *row = (vec *)(scores + k * BLOCK + q);
      *row = choose(lane_numbers() + q < viewers, *row, splat(-INFINITY));
    }
  }
  return 1;
}

typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

// What dropout multiplies each weight of a block by. It is a hash of the weight's place, so
// backward finds it again, and no mask is kept.
static void draw_dropout(vec *kept, const struct attention *a, const struct head *h,
                         struct block b) {
  const vec factor = splat(4294967296.0 / (4294967296.0 - a->dropped));
  uvec of_queries[BLOCK_VECTORS];
  for (int q = 0; q < BLOCK; q++)
    of_queries[q / LANES][q % LANES] = mixed(h->seed + 2 * (b.query + q));
  for (i64 k = 0; k < b.keys; k++) {
    const uint32_t of_key = mixed(h->seed + 2 * (b.key + k) + 1);
    for (int j = 0; j < BLOCK_VECTORS; j++) {
      uvec bits = of_queries[j] ^ of_key;
      bits = (bits ^ bits >> 16) * 0x85ebca6bu;  // MurmurHash3's finaliser
      bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
      bits ^= bits >> 16;
      kept[k * BLOCK_VECTORS + j] = choose(bits < (uint32_t)a->dropped, splat(0), factor);
    }
  }
}

INLINE void drop(float *block, const vec *kept, i64 keys) {
  for (i64 at = 0; at < keys * BLOCK_VECTORS; at++) ((vec *)block)[at] *= kept[at];
}

INLINE vec finite_or_zero(vec peak) { return choose(peak == -INFINITY, splat(0), peak); }

// Turns scores into weights, and rescales what earlier blocks gave to the new peaks.
static void update_softmax(vec *scores, i64 keys, vec *peaks, vec *sums, vec *out, i64 width) {
  for (int j = 0; j < BLOCK_VECTORS; j++) {
    vec peak = peaks[j], other = peak, sum = {0};
    for (i64 k = 0; k < keys; k += 2) {
      peak = larger(peak, scores[k * BLOCK_VECTORS + j]);
      other = larger(other, scores[MIN(k + 1, keys - 1) * BLOCK_VECTORS + j]);
    }
    peak = larger(peak, other);
    const vec base = finite_or_zero(peak), rescale = exp_negative(peaks[j] - base);
    for (i64 k = 0; k < keys; k++)
      sum += scores[k * BLOCK_VECTORS + j] = exp_negative(scores[k * BLOCK_VECTORS + j] - base);
    for (i64 i = 0; i < width; i++) out[i * BLOCK_VECTORS + j] *= rescale;
    peaks[j] = peak;
    sums[j] = sums[j] * rescale + sum;
  }
}

// They are [batch, queries, heads, 2]: the peak, and the sum.
INLINE float *statistics_of(const struct attention *a, const struct head *h, i64 query) {
  return a->statistics + h->statistics + 2 * query * a->g.heads;
}

INLINE float reciprocal_or_zero(float sum) { return sum == 0 ? 0 : 1 / sum; }

static int attend_in_blocks(const void *arguments, i64 task, i64 stop) {
  const struct attention *all = arguments;
  const struct attention sequence = find_sequence(all, task / all->g.heads), *a = &sequence;
  const struct geometry g = a->g;
  const struct head h = find_head(a, task % g.heads);
  const i64 widths = g.width + g.value_width;
  float *scores = allocate(BLOCK * (BLOCK + 2 + widths) + g.keys * widths);
  if (!scores) return 1;
  float *peaks = scores + BLOCK * BLOCK, *sums = peaks + BLOCK, *queries = sums + BLOCK;
  float *out = queries + g.width * BLOCK, *keys = out + g.value_width * BLOCK;
  float *values = keys + g.keys * g.width;
  vec kept[BLOCK * BLOCK_VECTORS];
  copy_rows(keys, g.width, h.key, g.key[1], g.keys, g.width, 1);
  copy_rows(values, g.value_width, h.value, g.value[1], g.keys, g.value_width, 1);
  for (struct block b = {0}; b.query < g.queries; b.query += BLOCK) {
    b.queries = MIN(BLOCK, g.queries - b.query);
    const float *first = h.query + b.query * g.query[1];
    transpose_block(queries, first, g.query[1], b.queries, g.width, a->scale);
    memset(out, 0, 4 * g.value_width * BLOCK);
    for (int q = 0; q < BLOCK; q++) peaks[q] = -INFINITY, sums[q] = 0;
    const i64 visible = visible_keys(&g, b.query + b.queries);
    for (b.key = first_key(&g, b.query); b.key < visible; b.key += BLOCK) {
      b.keys = MIN(BLOCK, visible - b.key);
      if (!score_block(scores, a, &h, b, keys, queries, peaks)) continue;
      update_softmax((vec *)scores, b.keys, (vec *)peaks, (vec *)sums, (vec *)out, g.value_width);
      if (a->dropped) draw_dropout(kept, a, &h, b), drop(scores, kept, b.keys);
      struct strided left = {values + b.key * g.value_width, 1, g.value_width};
      multiply(out, left, scores, g.value_width, BLOCK, b.keys, 1);
    }
    for (i64 q = 0; q < b.queries; q++) {
      const float reciprocal = reciprocal_or_zero(sums[q]);
      float *row = a->out + h.out + (b.query + q) * g.heads * g.value_width;
      for (i64 i = 0; i < g.value_width; i++) row[i] = out[i * BLOCK + q] * reciprocal;
      if (!a->statistics) continue;
      float *statistics = statistics_of(a, &h, b.query + q);
      statistics[0] = peaks[q], statistics[1] = sums[q];
    }
  }
  free(scores);
  return 0;
}

// For decoding, where a block would be almost empty and the cache is read in place.
static int attend_by_rows(const void *arguments, i64 start, i64 stop) {
  const struct attention *all = arguments;
  float *scores = allocate(all->g.keys);
  if (!scores) return 1;
  for (i64 task = start; task < stop; task++) {
    const struct attention sequence = find_sequence(all, task / all->g.heads), *a = &sequence;
    const struct geometry g = a->g;
    for (i64 q = 0; q < g.queries; q++) {
      struct head h = find_head(a, task % g.heads);
      const i64 oldest = first_key(&g, q), visible = visible_keys(&g, q + 1) - oldest;
      h.key += oldest * g.key[1], h.value += oldest * g.value[1], h.mask += oldest * g.mask[3];
      float peak = -INFINITY, *out = a->out + h.out + q * g.heads * g.value_width;
      for (i64 first = 0; first < visible; first += 4) {
        vec products[4] = {0};
        EACH_VECTOR(i, n, g.width) {
          const vec query = load(h.query + q * g.query[1] + i, n);
          for (int k = 0; k < 4; k++)
            products[k] += query * load(h.key + MIN(first + k, visible - 1) * g.key[1] + i, n);
        }
        const quad found = sum_lanes_of_four(products) * a->scale;
        for (i64 k = first; k < MIN(first + 4, visible); k++) {
          scores[k] = a->mask ? found[k - first] + mask_at(a, &h, q, k) : found[k - first];
          peak = MAX(scores[k], peak);
        }
      }
      vec sums = {0}, base = finite_or_zero(splat(peak));
      EACH_VECTOR(k, n, visible) {
        vec weights = exp_negative(load_padded(scores + k, n, -INFINITY) - base);
        store(scores + k, weights, n);
        sums += weights;
      }
      const float sum = sum_lanes(sums), reciprocal = reciprocal_or_zero(sum);
      i64 done = 0;
      for (; done + 4 * LANES <= g.value_width; done += 4 * LANES) {
        vec totals[4] = {0};
        for (i64 k = 0; k < visible; k++)
          for (i64 j = 0, at = k * g.value[1] + done; j < 4; j++, at += LANES)
            totals[j] += scores[k] * reciprocal * load(h.value + at, LANES);
        memcpy(out + done, totals, sizeof totals);
      }
      const i64 rest = g.value_width - done;
      memset(out + done, 0, 4 * rest);
      for (i64 k = 0; rest && k < visible; k++)
        add_scaled(out + done, h.value + k * g.value[1] + done, scores[k] * reciprocal, rest);
    }
  }
  free(scores);
  return 0;
}

KERNEL(attend_forward)(const float *query, const float *key, const float *value,
                       const void *mask, float *out, float *statistics,
                       const struct geometry *g, i64 dropped, i64 seed, float scale) {
  struct attention a = {query, key, value, mask, out, statistics, .g = *g, scale, dropped, seed};
  a.offsets = (const i64 *)(g + 1);
  const i64 heads = count_sequences(g) * g->heads;
  // Backward recomputes the scores in blocks, and they must round as those of forward did.
  if (g->queries > FEW_QUERIES || statistics || dropped)
    return parallel_for(attend_in_blocks, &a, heads, 1);
  return parallel_for(attend_by_rows, &a, heads, rows_per_task(8 * g->keys * g->width));
}

// In: scores, and the gradient of the weights. Out: the weights, and the gradient of the scores.
static void differentiate_softmax(vec *scores, vec *dscores, i64 keys, const vec *peaks,
                                  const vec *reciprocals, const vec *means) {
  for (int j = 0; j < BLOCK_VECTORS; j++) {
    const vec base = finite_or_zero(peaks[j]), reciprocal = reciprocals[j], mean = means[j];
    for (i64 at = j; at < keys * BLOCK_VECTORS; at += BLOCK_VECTORS) {
      scores[at] = exp_negative(scores[at] - base) * reciprocal;
      dscores[at] = scores[at] * (dscores[at] - mean);
    }
  }
}

// A task is one key head with all the query heads that share it, so no two write one gradient.
static int attention_gradients(const void *arguments, i64 task, i64 stop) {
  const struct attention *all = arguments;
  const struct attention sequence = find_sequence(all, task / all->g.key_heads), *a = &sequence;
  const struct geometry g = a->g;
  const i64 key_head = task % g.key_heads;
  const i64 group = g.heads / g.key_heads, out_stride = g.heads * g.value_width;
  const i64 wide = CEIL_DIV(g.width, TILE_WIDTH) * TILE_WIDTH;
  const i64 value_wide = CEIL_DIV(g.value_width, TILE_WIDTH) * TILE_WIDTH;
  const i64 widths = g.width + g.value_width + wide + value_wide;
  const i64 floats = BLOCK * (2 * BLOCK + 3 + widths + g.width) + g.keys * widths;
  float *scores = allocate(floats);
  if (!scores) return 1;
  memset(scores, 0, 4 * floats);
  float *dscores = scores + BLOCK * BLOCK, *peaks = dscores + BLOCK * BLOCK;
  float *reciprocals = peaks + BLOCK, *means = reciprocals + BLOCK, *queries = means + BLOCK;
  float *dqueries = queries + g.width * BLOCK, *douts = dqueries + g.width * BLOCK;
  float *query_rows = douts + g.value_width * BLOCK, *dout_rows = query_rows + BLOCK * wide;
  float *dkeys = dout_rows + BLOCK * value_wide, *dvalues = dkeys + g.keys * wide;
  float *keys = dvalues + g.keys * value_wide, *values = keys + g.keys * g.width;
  vec kept[BLOCK * BLOCK_VECTORS];
  struct head h = find_head(a, key_head * group);
  copy_rows(keys, g.width, h.key, g.key[1], g.keys, g.width, 1);
  copy_rows(values, g.value_width, h.value, g.value[1], g.keys, g.value_width, 1);
  for (i64 head = key_head * group; head < (key_head + 1) * group; head++) {
    h = find_head(a, head);
    for (struct block b = {0}; b.query < g.queries; b.query += BLOCK) {
      b.queries = MIN(BLOCK, g.queries - b.query);
      const i64 at = h.out + b.query * out_stride;
      copy_rows(query_rows, wide, h.query + b.query * g.query[1], g.query[1], b.queries, g.width,
                a->scale);
      copy_rows(dout_rows, value_wide, a->dout + at, out_stride, b.queries, g.value_width, 1);
      transpose_block(queries, query_rows, wide, b.queries, g.width, 1);
      transpose_block(douts, dout_rows, value_wide, b.queries, g.value_width, 1);
      for (i64 q = 0; q < b.queries; q++) {
        const float *statistics = statistics_of(a, &h, b.query + q);
        peaks[q] = statistics[0], reciprocals[q] = reciprocal_or_zero(statistics[1]);
        means[q] = dot(dout_rows + q * value_wide, a->out + at + q * out_stride, g.value_width);
      }
      memset(dqueries, 0, 4 * g.width * BLOCK);
      const i64 visible = visible_keys(&g, b.query + b.queries);
      for (b.key = first_key(&g, b.query); b.key < visible; b.key += BLOCK) {
        b.keys = MIN(BLOCK, visible - b.key);
        if (!score_block(scores, a, &h, b, keys, queries, peaks)) continue;
        struct strided by_value = {values + b.key * g.value_width, g.value_width, 1};
        multiply(dscores, by_value, douts, b.keys, BLOCK, g.value_width, 0);
        if (a->dropped) draw_dropout(kept, a, &h, b), drop(dscores, kept, b.keys);
        differentiate_softmax((vec *)scores, (vec *)dscores, b.keys, (vec *)peaks,
                              (vec *)reciprocals, (vec *)means);
        if (a->dropped) drop(scores, kept, b.keys);
        struct strided by_weight = {scores, BLOCK, 1}, by_dscore = {dscores, BLOCK, 1};
        struct strided by_key = {keys + b.key * g.width, 1, g.width};
        multiply(dvalues + b.key * value_wide, by_weight, dout_rows, b.keys, value_wide, b.queries,
                 1);
        multiply(dkeys + b.key * wide, by_dscore, query_rows, b.keys, wide, b.queries, 1);
        multiply(dqueries, by_key, dscores, g.width, BLOCK, b.keys, 1);
      }
      for (i64 q = 0; q < b.queries; q++) {
        float *row = a->dquery + ((b.query + q) * g.heads + head) * g.width;
        for (i64 i = 0; i < g.width; i++) row[i] = dqueries[i * BLOCK + q] * a->scale;
      }
    }
  }
  copy_rows(a->dkey + key_head * g.width, g.key_heads * g.width, dkeys, wide, g.keys, g.width, 1);
  copy_rows(a->dvalue + key_head * g.value_width, g.key_heads * g.value_width, dvalues, value_wide,
            g.keys, g.value_width, 1);
  free(scores);
  return 0;
}

KERNEL(attend_backward)(const float *query, const float *key, const float *value,
                        const void *mask, float *out, float *statistics, const float *dout,
                        float *dquery, float *dkey, float *dvalue, const struct geometry *g,
                        i64 dropped, i64 seed, float scale) {
  struct attention a = {query, key,  value,  mask, out,   statistics, dout,
                        dquery, dkey, dvalue, *g,   scale, dropped,    seed};
  a.offsets = (const i64 *)(g + 1);
  return parallel_for(attention_gradients, &a, count_sequences(g) * g->key_heads, 1);
}
