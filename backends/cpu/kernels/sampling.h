// The choice of the next token from its logits, by a `TokenRule`.

struct token_rule {
  double temperature, top_p, min_p, repetition_penalty;
  i64 top_k, seen, banned;  // so many ids of each follow the struct
  uint64_t noise_key;
};

struct candidate {
  double weight;
  i64 id;
};

// NaN if any value is.
static float largest_logit(const float *logits, i64 count) {
  vec peaks = splat(-INFINITY);
  ivec nans = {0};
  EACH_VECTOR(i, n, count) {
    const vec x = load_padded(logits + i, n, -INFINITY);
    peaks = larger(peaks, x), nans |= x != x;
  }
  for (int lane = 0; lane < LANES; lane++)
    if (nans[lane]) return NAN;
  return max_lanes(peaks);
}

static i64 first_place_of(float value, const float *logits, i64 count) {
  i64 start = 0;
  for (int found = 0; start + 64 < count; start += 64) {
    for (int i = 0; i < 64; i++) found |= logits[start + i] == value;
    if (found) break;
  }
  while (start < count - 1 && logits[start] != value) start++;
  return start;
}

// `heap` holds the largest so far, with their least at its root.
static float kth_largest(const float *logits, i64 count, i64 k, float *heap) {
  for (i64 i = 0; i < k; i++) heap[i] = -INFINITY;
  for (i64 i = 0; i < count; i++) {
    if (logits[i] <= heap[0]) continue;
    i64 at = 0;
    for (i64 child; (child = 2 * at + 1) < k; at = child) {
      child += child + 1 < k && heap[child + 1] < heap[child];
      if (heap[child] >= logits[i]) break;
      heap[at] = heap[child];
    }
    heap[at] = logits[i];
  }
  return heap[0];
}

static int likeliest_first(const void *first, const void *second) {
  const struct candidate *a = first, *b = second;
  return a->weight != b->weight ? (a->weight > b->weight ? -1 : 1) : a->id < b->id ? -1 : 1;
}

// Keeps the fewest candidates that have `top_p` of the weight, and returns their number.
static i64 keep_nucleus(struct candidate *all, i64 count, double top_p) {
  double total = 0, sum = 0;
  for (i64 i = 0; i < count; i++) total += all[i].weight;
  // Those below this have too little between them to be in it, and need no sorting.
  const double negligible = 0.5 * (1 - top_p) * total / count;
  i64 sorted = 0, kept = 0;
  for (i64 i = 0; i < count; i++)
    if (all[i].weight >= negligible) all[sorted++] = all[i];
  qsort(all, sorted, sizeof *all, likeliest_first);
  do sum += all[kept++].weight;
  while (kept < sorted && sum < top_p * total);
  return kept;
}

static int draw_token(const float *logits, i64 vocabulary, float peak, const struct token_rule *rule,
                      i64 *token) {
  struct candidate *all = malloc(vocabulary * sizeof *all);
  if (!all) return 1;
  const int is_limited = rule->top_k && rule->top_k < vocabulary;
  const float least = is_limited ? kth_largest(logits, vocabulary, rule->top_k, (float *)all) : -INFINITY;
  i64 count = 0;
  for (i64 id = 0; id < vocabulary; id++)
    if (logits[id] >= least)
      all[count++] = (struct candidate){exp(((double)logits[id] - peak) / rule->temperature), id};
  if (rule->top_p < 1) count = keep_nucleus(all, count, rule->top_p);
  double best = -1;
  for (const struct candidate *c = all; c < all + count; c++) {
    const double uniform = ((mixed(rule->noise_key + c->id) >> 12) + 0.5) * 0x1p-52;
    // The noise is at least 1 - uniform, which rules most out without a logarithm.
    if (c->weight < rule->min_p || c->weight < best * (1 - uniform)) continue;
    const double score = c->weight / -log(uniform);
    if (score > best) best = score, *token = c->id;
  }
  free(all);
  return 0;
}

// It changes the logits. The token is -1 if their largest is not finite.
KERNEL(choose_token)(float *logits, i64 vocabulary, const struct token_rule *rule, i64 *token) {
  float peak = largest_logit(logits, vocabulary);
  *token = -1;
  if (!isfinite(peak)) return 0;
  const i64 *seen = (const i64 *)(rule + 1), *banned = seen + rule->seen;
  const float penalty = rule->repetition_penalty;
  for (const i64 *id = seen; id < banned; id++)
    logits[*id] = logits[*id] < 0 ? logits[*id] * penalty : logits[*id] / penalty;
  for (i64 i = 0; i < rule->banned; i++) logits[banned[i]] = -INFINITY;
  if (rule->seen || rule->banned) peak = largest_logit(logits, vocabulary);
  if (rule->temperature && isfinite(peak)) return draw_token(logits, vocabulary, peak, rule, token);
  *token = first_place_of(peak, logits, vocabulary);
  return 0;
}
