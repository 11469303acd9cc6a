// Attention in blocks of BLOCK queries by BLOCK keys, with a running softmax.
//
// A block of scores is held as [key, query], so that the softmax of a query runs down one vector
// lane. The statistics keep each query's peak and sum apart: added together, a peak
// from a mask of -1e38 would swallow the sum.
//
// Each document of a packed row is a sequence of its own, so no block spans two of them.
//
// If the call `rounds`, its query, key and value are bfloat16, and so is the `out` that backward
// reads. Every product then takes pairs of bfloat16, and sums in float32.
#include "checksum.h"
#include "elementwise.h"
#include "tile.h"

#define BLOCK 64
#define BLOCK_VECTORS (BLOCK / LANES)
#define FEW_QUERIES 4

struct geometry {
  i64 batch, queries, keys, heads, key_heads, width, value_width, causal, mask_is_boolean;
  i64 query[3], key[3], value[3];  // strides of batch, position and head
  i64 mask[4];                     // strides of batch, head, query and key
  i64 window, documents;           // 0 for none. The documents' offsets follow the struct
  i64 rounds;
};

struct attention {
  const void *query, *key, *value, *mask;
  void *out;
  float *statistics;
  const float *dout;
  float *dquery, *dkey, *dvalue;
  struct geometry g;
  float scale;
  i64 dropped;  // a weight is dropped if its 32 random bits are below this
  uint64_t seed;
  const i64 *offsets;
  i64 mask_start, out_start;
  i64 gradient_strides[3];  // from one token to the next, in `dquery`, `dkey` and `dvalue`
  const float *cos, *sin;   // to rotate the queries and keys by as they are read, or NULL
  i64 table_stride;         // from one row of the batch to the next
  i64 interleaved;
};

// Element `i` of the query, the key or the value.
INLINE const void *element(const struct geometry *g, const void *input, i64 i) {
  return (const char *)input + i * (g->rounds ? 2 : 4);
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
  const i64 queries_before = token * g->heads, keys_before = row * g->keys + start;
  a.query = element(g, a.query, row * g->query[0] + start * g->query[1]);
  a.key = element(g, a.key, row * g->key[0] + start * g->key[1]);
  a.value = element(g, a.value, row * g->value[0] + start * g->value[1]);
  a.mask_start = row * g->mask[0] + start * (g->mask[2] + g->mask[3]);
  a.out_start = queries_before * g->value_width;
  if (a.statistics) a.statistics += queries_before * 2;
  if (a.dout) {
    a.dquery += token * a.gradient_strides[0];
    a.dkey += keys_before * a.gradient_strides[1];
    a.dvalue += keys_before * a.gradient_strides[2];
  }
  const i64 tables_before = row * a.table_stride + start * g->width;
  if (a.cos) a.cos += tables_before, a.sin += tables_before;
  a.seed = mixed(mixed(a.seed) + number);
  if (g->documents) g->queries = g->keys = a.offsets[number + 1] - token;
  return a;
}

// One head of one sequence.
struct head {
  const void *query, *key, *value;
  i64 mask, out, statistics;  // offsets
  uint64_t seed;
};

INLINE struct head find_head(const struct attention *a, i64 head) {
  const struct geometry *g = &a->g;
  const i64 key_head = head / (g->heads / g->key_heads);
  return (struct head){element(g, a->query, head * g->query[2]),
                       element(g, a->key, key_head * g->key[2]),
                       element(g, a->value, key_head * g->value[2]),
                       a->mask_start + head * g->mask[1],
                       a->out_start + head * g->value_width,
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

// Rotates the query or key of this position. Its gradient takes the `transposed` rotation.
static void rotate_head(float *to, const float *from, const struct attention *a, i64 position,
                        int transposed) {
  const i64 half = a->g.width / 2, at = position * a->g.width;
  if (a->interleaved)
    rotate_pairs(to, from, a->cos + at, a->sin + at, half, 2, 1, transposed);
  else
    rotate_pairs(to, from, a->cos + at, a->sin + at, half, 1, half, transposed);
}

// The rows of one head at some positions.
struct rows {
  i64 first, count, width, are_rotated;
  float scale;
};

#define ROWS_AHEAD 8  // the rows of a head lie too far apart for the processor to foresee them

// Into `to`, from its start. `from` is the row of position 0.
static void read_rows(float *to, i64 to_stride, const void *from, i64 stride, int is_narrow,
                      const struct attention *a, struct rows r) {
  float unrotated[r.are_rotated ? r.width : 1];
  for (i64 row = 0; row < r.count; row++, to += to_stride) {
    EACH_VECTOR(i, n, r.width) {
      const i64 at = (r.first + row) * stride + i;
      __builtin_prefetch((const char *)from + (at + ROWS_AHEAD * stride) * (is_narrow ? 2 : 4));
      store((r.are_rotated ? unrotated : to) + i, load_either(from, at, n, is_narrow) * r.scale, n);
    }
    if (r.are_rotated) rotate_head(to, unrotated, a, r.first + row, 0);
  }
}

// The reverse, for gradients. `to` is the row of position 0, and `from` is overwritten.
static void write_rows(float *to, i64 stride, float *from, i64 from_stride,
                       const struct attention *a, struct rows r) {
  to += r.first * stride;
  for (i64 row = 0; row < r.count; row++, to += stride, from += from_stride) {
    EACH_VECTOR(i, n, r.width) {
      __builtin_prefetch(to + ROWS_AHEAD * stride + i, 1);
      store((r.are_rotated ? from : to) + i, load(from + i, n) * r.scale, n);
    }
    if (r.are_rotated) rotate_head(to, from, a, r.first + row, 1);
  }
}

struct block {
  i64 query, queries, key, keys;  // where it starts, and its size
};

INLINE struct rows query_rows_of(const struct attention *a, struct block b) {
  return (struct rows){b.query, b.queries, a->g.width, a->cos != NULL, a->scale};
}

INLINE struct rows key_rows_of(const struct attention *a) {
  return (struct rows){0, a->g.keys, a->g.width, a->cos != NULL, 1};
}

INLINE struct rows value_rows_of(const struct attention *a) {
  return (struct rows){0, a->g.keys, a->g.value_width, 0, 1};
}

// to[width, BLOCK], with zeros for the rows that are not there.
static void transpose_block(float *to, const float *from, i64 stride, i64 rows, i64 width) {
  if (rows < BLOCK) memset(to, 0, 4 * width * BLOCK);
  transpose(to, BLOCK, from, stride, rows, width);
}

// An operand is floats, or if the call rounds, pairs along the axis that its product sums over.

INLINE i64 words(const struct geometry *g, i64 values) {
  return g->rounds ? CEIL_DIV(values, 2) : values;
}

// `x` as an operand that is summed along each row. If it must be paired, it is in `spare`.
INLINE const float *across(const struct geometry *g, float *spare, const float *x, i64 rows,
                           i64 width) {
  return g->rounds ? pair_columns(spare, x, rows, width), spare : x;
}

// Likewise, down each column. `spare` may be `x`.
INLINE const float *down(const struct geometry *g, float *spare, const float *x, i64 rows,
                         i64 width) {
  return g->rounds ? pair_rows(spare, x, rows, width), spare : x;
}

INLINE void multiply_operands(const struct geometry *g, struct small_product p) {
  (g->rounds ? multiply_pairs : multiply)(&p);
}

// Where the first block of keys begins. It must not split a pair.
INLINE i64 first_block(const struct geometry *g, i64 query) {
  return first_key(g, query) & (g->rounds ? ~1 : ~0);
}

// How many of a block's keys the strip of TILE_WIDTH queries around query `q` may see. The
// products leave the others out, which saves much of a block on the causal diagonal.
INLINE i64 keys_of_strip(const struct geometry *g, struct block b, i64 q) {
  const i64 start = q / TILE_WIDTH * TILE_WIDTH;
  const i64 visible = visible_keys(g, b.query + start + TILE_WIDTH) - b.key;
  return start < b.queries ? MAX(0, MIN(b.keys, visible)) : 0;
}

// scores[key, query] = by_key[key, width] @ by_query[width, query]
static void multiply_into_block(float *scores, const struct geometry *g, struct block b,
                                const float *by_key, const float *by_query, i64 width) {
  const i64 depth = words(g, width);
  const struct strided left = {by_key + b.key * depth, depth, 1};
  for (i64 q = 0; q < b.queries; q += TILE_WIDTH)
    multiply_operands(g, (struct small_product){scores + q, left, by_query + q, BLOCK,
                                                keys_of_strip(g, b, q), TILE_WIDTH, depth, 0});
}

// by_query[width, query] += by_key[key, width].T @ weights[key, query]. It may change `weights`.
static void sum_over_keys(float *by_query, const struct geometry *g, struct block b,
                          const float *by_key, float *weights, i64 width) {
  const struct strided left = {by_key + words(g, b.key) * width, 1, width};
  const float *right = down(g, weights, weights, b.keys, BLOCK);
  for (i64 q = 0; q < b.queries; q += TILE_WIDTH)
    multiply_operands(g, (struct small_product){by_query + q, left, right + q, BLOCK, width,
                                                TILE_WIDTH, words(g, keys_of_strip(g, b, q)), 1});
}

// by_key[key, wide] += weights[key, query] @ by_query[query, wide]
static void sum_over_queries(float *by_key, const struct geometry *g, struct block b,
                             const float *weights, const float *by_query, i64 wide) {
  _Alignas(64) float spare[BLOCK * BLOCK / 2];
  const i64 row = words(g, BLOCK), first_viewer = b.key - (g->keys - g->queries) - b.query;
  const i64 step = g->causal && first_viewer + b.keys > 1 ? 2 * TILE_ROWS : BLOCK;
  weights = across(g, spare, weights, b.keys, BLOCK);
  for (i64 k = 0; k < b.keys; k += step) {
    const i64 skipped = g->causal ? words(g, MAX(0, first_viewer + k) & ~1) : 0;
    const struct strided left = {weights + k * row + skipped, row, 1};
    multiply_operands(g, (struct small_product){by_key + (b.key + k) * wide, left,
                                                by_query + skipped * wide, wide,
                                                MIN(step, b.keys - k), wide,
                                                words(g, b.queries) - skipped, 1});
  }
}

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
  multiply_into_block(scores, &a->g, b, keys, queries, a->g.width);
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
static void update_softmax(vec *scores, const struct geometry *g, struct block b, vec *peaks,
                           vec *sums, vec *out) {
  for (int j = 0; j < BLOCK_VECTORS; j++) {
    const i64 keys = keys_of_strip(g, b, j * LANES), width = g->value_width;
    vec peak = peaks[j], other = peak, sum = {0};
    for (i64 k = 0; k < keys; k += 2) {
      peak = larger(peak, scores[k * BLOCK_VECTORS + j]);
      other = larger(other, scores[MIN(k + 1, keys - 1) * BLOCK_VECTORS + j]);
    }
    peak = larger(peak, other);
    const vec base = finite_or_zero(peak), rescale = exp_negative(peaks[j] - base);
    for (i64 k = 0; k < keys; k++)
      sum += scores[k * BLOCK_VECTORS + j] = exp_negative(scores[k * BLOCK_VECTORS + j] - base);
    for (i64 k = keys; k < b.keys; k++) scores[k * BLOCK_VECTORS + j] = splat(0);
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

// Cuts `count` aligned arrays of these sizes from one allocation, which begins with the first.
static int allocate_arrays(float **arrays[], const i64 sizes[], int count) {
  i64 starts[count], total = 0;
  for (int i = 0; i < count; i++) starts[i] = total, total += (sizes[i] / 16 + 2) * 16;
  float *memory = allocate(total);
  for (int i = 0; memory && i < count; i++) *arrays[i] = memory + starts[i];
  return memory != NULL;
}

static int attend_in_blocks(const void *arguments, i64 task, i64 stop) {
  const struct attention *all = arguments;
  const struct attention sequence = find_sequence(all, task / all->g.heads), *a = &sequence;
  const struct geometry g = a->g;
  const struct head h = find_head(a, task % g.heads);
  float *query_rows, *queries, *out, *key_rows, *key_pairs, *values;
  const i64 sizes[] = {BLOCK * g.width,  BLOCK * g.width, BLOCK * g.value_width,
                       g.keys * g.width, g.rounds * g.keys * words(&g, g.width),
                       g.keys * g.value_width};
  float **arrays[] = {&query_rows, &queries, &out, &key_rows, &key_pairs, &values};
  if (!allocate_arrays(arrays, sizes, 6)) return 1;
  _Alignas(64) float scores[BLOCK * BLOCK] = {0}, peaks[BLOCK], sums[BLOCK], reciprocals[BLOCK];
  vec kept[BLOCK * BLOCK_VECTORS];
  read_rows(key_rows, g.width, h.key, g.key[1], g.rounds, a, key_rows_of(a));
  read_rows(values, g.value_width, h.value, g.value[1], g.rounds, a, value_rows_of(a));
  const float *keys = across(&g, key_pairs, key_rows, g.keys, g.width);
  down(&g, values, values, g.keys, g.value_width);
  for (struct block b = {0}; b.query < g.queries; b.query += BLOCK) {
    b.queries = MIN(BLOCK, g.queries - b.query);
    read_rows(query_rows, g.width, h.query, g.query[1], g.rounds, a, query_rows_of(a, b));
    transpose_block(queries, query_rows, g.width, b.queries, g.width);
    down(&g, queries, queries, g.width, BLOCK);
    memset(out, 0, 4 * g.value_width * BLOCK);
    for (int q = 0; q < BLOCK; q++) peaks[q] = -INFINITY, sums[q] = 0;
    const i64 visible = visible_keys(&g, b.query + b.queries), out_stride = g.heads * g.value_width;
    float *first_out = (float *)a->out + h.out + b.query * out_stride;
    for (b.key = first_block(&g, b.query); b.key < visible; b.key += BLOCK) {
      b.keys = MIN(BLOCK, visible - b.key);
      if (!score_block(scores, a, &h, b, keys, queries, peaks)) continue;
      update_softmax((vec *)scores, &g, b, (vec *)peaks, (vec *)sums, (vec *)out);
      if (a->dropped) draw_dropout(kept, a, &h, b), drop(scores, kept, b.keys);
      sum_over_keys(out, &g, b, values, scores, g.value_width);
    }
    for (int q = 0; q < BLOCK; q++) reciprocals[q] = reciprocal_or_zero(sums[q]);
    for (i64 at = 0; at < g.value_width * BLOCK_VECTORS; at++)
      ((vec *)out)[at] *= ((vec *)reciprocals)[at % BLOCK_VECTORS];
    for (i64 q = 0; q < b.queries; q += 4)
      transpose(first_out + q * out_stride, out_stride, out + q, BLOCK, g.value_width,
                MIN(4, b.queries - q));
    for (i64 q = 0; a->statistics && q < b.queries; q++) {
      float *statistics = statistics_of(a, &h, b.query + q);
      statistics[0] = peaks[q], statistics[1] = sums[q];
    }
  }
  free(query_rows);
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
      const float *queries = h.query, *keys = element(&g, h.key, oldest * g.key[1]);
      const float *values = element(&g, h.value, oldest * g.value[1]);
      h.mask += oldest * g.mask[3];
      float peak = -INFINITY, *out = (float *)a->out + h.out + q * g.heads * g.value_width;
      for (i64 first = 0; first < visible; first += 4) {
        vec products[4] = {0};
        EACH_VECTOR(i, n, g.width) {
          const vec query = load(queries + q * g.query[1] + i, n);
          for (int k = 0; k < 4; k++)
            products[k] += query * load(keys + MIN(first + k, visible - 1) * g.key[1] + i, n);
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
            totals[j] += scores[k] * reciprocal * load(values + at, LANES);
        memcpy(out + done, totals, sizeof totals);
      }
      const i64 rest = g.value_width - done;
      memset(out + done, 0, 4 * rest);
      for (i64 k = 0; rest && k < visible; k++)
        add_scaled(out + done, values + k * g.value[1] + done, scores[k] * reciprocal, rest);
    }
  }
  free(scores);
  return 0;
}

KERNEL(attend_forward)(const void *query, const void *key, const void *value, const void *mask,
                       float *out, float *statistics, const struct geometry *g, i64 dropped,
                       i64 seed, float scale) {
  struct attention a = {query, key, value, mask, out, statistics, .g = *g, scale, dropped, seed};
  a.offsets = (const i64 *)(g + 1);
  const i64 heads = count_sequences(g) * g->heads;
  // Backward recomputes the scores in blocks, and they must round as those of forward did.
  if (g->queries > FEW_QUERIES || statistics || dropped || g->rounds)
    return parallel_for(attend_in_blocks, &a, heads, 1);
  return parallel_for(attend_by_rows, &a, heads, rows_per_task(8 * g->keys * g->width));
}

// In: scores, and the gradient of the weights. Out: the weights, and the gradient of the scores.
static void differentiate_softmax(vec *scores, vec *dscores, const struct geometry *g,
                                  struct block b, const vec *peaks, const vec *reciprocals,
                                  const vec *means) {
  for (int j = 0; j < BLOCK_VECTORS; j++) {
    const vec base = finite_or_zero(peaks[j]), reciprocal = reciprocals[j], mean = means[j];
    i64 at = j;
    for (i64 stop = keys_of_strip(g, b, j * LANES) * BLOCK_VECTORS; at < stop; at += BLOCK_VECTORS) {
      scores[at] = exp_negative(scores[at] - base) * reciprocal;
      dscores[at] = scores[at] * (dscores[at] - mean);
    }
    for (; at < b.keys * BLOCK_VECTORS; at += BLOCK_VECTORS) scores[at] = dscores[at] = splat(0);
  }
}

// A task is one key head with all the query heads that share it, so no two write one gradient.
static int attention_gradients(const void *arguments, i64 task, i64 stop) {
  const struct attention *all = arguments;
  const struct attention sequence = find_sequence(all, task / all->g.key_heads), *a = &sequence;
  const struct geometry g = a->g;
  const i64 key_head = task % g.key_heads, *strides = a->gradient_strides;
  const i64 group = g.heads / g.key_heads, out_stride = g.heads * g.value_width;
  const i64 wide = CEIL_DIV(g.width, TILE_WIDTH) * TILE_WIDTH;
  const i64 value_wide = CEIL_DIV(g.value_width, TILE_WIDTH) * TILE_WIDTH;
  float *query_rows, *dout_rows, *dkeys, *dvalues, *queries, *dqueries, *douts, *out_rows;
  float *key_rows, *value_rows, *key_pairs, *value_pairs;
  const i64 sizes[] = {BLOCK * wide,          BLOCK * value_wide,
                       g.keys * wide,         g.keys * value_wide,
                       BLOCK * g.width,       BLOCK * g.width,
                       BLOCK * g.value_width, BLOCK * g.value_width,
                       g.keys * g.width,      g.keys * g.value_width,
                       g.rounds * g.keys * words(&g, g.width),
                       g.rounds * g.keys * words(&g, g.value_width)};
  float **arrays[] = {&query_rows, &dout_rows, &dkeys,    &dvalues,    &queries,   &dqueries,
                      &douts,      &out_rows,  &key_rows, &value_rows, &key_pairs, &value_pairs};
  if (!allocate_arrays(arrays, sizes, 12)) return 1;
  memset(query_rows, 0, 4 * (queries - query_rows));  // the padding of two, and two sums
  _Alignas(64) float scores[BLOCK * BLOCK] = {0}, dscores[BLOCK * BLOCK] = {0};
  _Alignas(64) float peaks[BLOCK], reciprocals[BLOCK], means[BLOCK];
  vec kept[BLOCK * BLOCK_VECTORS];
  struct head h = find_head(a, key_head * group);
  read_rows(key_rows, g.width, h.key, g.key[1], g.rounds, a, key_rows_of(a));
  read_rows(value_rows, g.value_width, h.value, g.value[1], g.rounds, a, value_rows_of(a));
  const float *keys = across(&g, key_pairs, key_rows, g.keys, g.width);
  const float *values = across(&g, value_pairs, value_rows, g.keys, g.value_width);
  down(&g, key_rows, key_rows, g.keys, g.width);
  for (i64 head = key_head * group; head < (key_head + 1) * group; head++) {
    h = find_head(a, head);
    for (struct block b = {0}; b.query < g.queries; b.query += BLOCK) {
      b.queries = MIN(BLOCK, g.queries - b.query);
      const struct rows results = {b.query, b.queries, g.value_width, 0, 1};
      read_rows(query_rows, wide, h.query, g.query[1], g.rounds, a, query_rows_of(a, b));
      read_rows(dout_rows, value_wide, a->dout + h.out, out_stride, 0, a, results);
      read_rows(out_rows, g.value_width, element(&g, a->out, h.out), out_stride, g.rounds, a,
                results);
      for (i64 q = 0; q < b.queries; q++) {
        const float *statistics = statistics_of(a, &h, b.query + q);
        peaks[q] = statistics[0], reciprocals[q] = reciprocal_or_zero(statistics[1]);
        means[q] = dot(dout_rows + q * value_wide, out_rows + q * g.value_width, g.value_width);
      }
      for (i64 q = b.queries; q < BLOCK; q++) peaks[q] = INFINITY, reciprocals[q] = means[q] = 0;
      transpose_block(queries, query_rows, wide, b.queries, g.width);
      transpose_block(douts, dout_rows, value_wide, b.queries, g.value_width);
      down(&g, queries, queries, g.width, BLOCK), down(&g, douts, douts, g.value_width, BLOCK);
      down(&g, query_rows, query_rows, b.queries, wide);
      down(&g, dout_rows, dout_rows, b.queries, value_wide);
      memset(dqueries, 0, 4 * g.width * BLOCK);
      const i64 visible = visible_keys(&g, b.query + b.queries);
      for (b.key = first_block(&g, b.query); b.key < visible; b.key += BLOCK) {
        b.keys = MIN(BLOCK, visible - b.key);
        if (!score_block(scores, a, &h, b, keys, queries, peaks)) continue;
        multiply_into_block(dscores, &g, b, values, douts, g.value_width);
        if (a->dropped) draw_dropout(kept, a, &h, b), drop(dscores, kept, b.keys);
        differentiate_softmax((vec *)scores, (vec *)dscores, &g, b, (vec *)peaks,
                              (vec *)reciprocals, (vec *)means);
        if (a->dropped) drop(scores, kept, b.keys);
        sum_over_queries(dvalues, &g, b, scores, dout_rows, value_wide);
        sum_over_queries(dkeys, &g, b, dscores, query_rows, wide);
        sum_over_keys(dqueries, &g, b, key_rows, dscores, g.width);
      }
      transpose(query_rows, wide, dqueries, BLOCK, g.width, b.queries);
      write_rows(a->dquery + head * g.width, strides[0], query_rows, wide, a, query_rows_of(a, b));
    }
  }
  write_rows(a->dkey + key_head * g.width, strides[1], dkeys, wide, a, key_rows_of(a));
  write_rows(a->dvalue + key_head * g.value_width, strides[2], dvalues, value_wide, a,
             value_rows_of(a));
  free(query_rows);
  return 0;
}

KERNEL(attend_backward)(const void *query, const void *key, const void *value, const void *mask,
                        void *out, float *statistics, const float *dout, float *dquery,
                        float *dkey, float *dvalue, const struct geometry *g, i64 dropped,
                        i64 seed, float scale) {
  struct attention a = {query, key,  value,  mask, out,   statistics, dout,
                        dquery, dkey, dvalue, *g,   scale, dropped,    seed,
                        .gradient_strides = {g->heads * g->width, g->key_heads * g->width,
                                             g->key_heads * g->value_width}};
  a.offsets = (const i64 *)(g + 1);
  return parallel_for(attention_gradients, &a, count_sequences(g) * g->key_heads, 1);
}

// `qkv` has each token's query, key and value heads in a row, not yet rotated. With `dout`, the
// result is its gradient.
KERNEL(rotary_attention)(const void *qkv, const float *cos, const float *sin, void *out,
                         float *statistics, const float *dout, float *dqkv,
                         const struct geometry *g, i64 table_stride, i64 interleaved,
                         float scale) {
  const i64 key = g->heads * g->width, value = key + g->key_heads * g->width, token = g->query[1];
  struct attention a = {qkv, element(g, qkv, key), element(g, qkv, value), NULL, out, statistics,
                        dout, .g = *g, .scale = scale, .offsets = (const i64 *)(g + 1),
                        .gradient_strides = {token, token, token}, cos, sin, table_stride,
                        interleaved};
  if (!dout) return parallel_for(attend_in_blocks, &a, count_sequences(g) * g->heads, 1);
  a.dquery = dqkv, a.dkey = dqkv + key, a.dvalue = dqkv + value;
  return parallel_for(attention_gradients, &a, count_sequences(g) * g->key_heads, 1);
}
