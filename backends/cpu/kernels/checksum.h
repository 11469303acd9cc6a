// A digest of memory, to tell whether a tensor has changed.
#pragma once

#include "bfloat16.h"

#define CHECKED_RUN 32768  // words to a task

// SplitMix64's finaliser.
INLINE uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

struct checksum {
  const float *words;
  uint64_t *total;
};

// Each step can be undone, so a change of one word always shows. Several that fall into one lane
// cancel by a chance of about 2^-32.
INLINE uvec digest(uvec state, vec words) {
  state = (state ^ (uvec)words) * 0x85ebca6bu;
  state = (state ^ state >> 15) * 0xc2b2ae35u;
  return state ^ state >> 16;
}

static int digest_run(const void *arguments, i64 start, i64 stop) {
  const struct checksum a = *(const struct checksum *)arguments;
  uvec states[8] = {0};
  uint64_t result = mixed(start + 1);
  i64 i = start;
  for (; i + 8 * LANES <= stop; i += 8 * LANES)
    for (int j = 0; j < 8; j++) states[j] = digest(states[j], load(a.words + i + j * LANES, LANES));
  for (; i < stop; i++) result = mixed(result ^ ((const uint32_t *)a.words)[i]);
  for (int j = 0; j < 8 * LANES; j++) result = mixed(result ^ ((const uint32_t *)states)[j]);
  __atomic_fetch_add(a.total, result, __ATOMIC_RELAXED);
  return 0;
}

KERNEL(checksum)(const float *words, uint64_t *total, i64 count) {
  *total = 0;
  return parallel_for(digest_run, &(struct checksum){words, total}, count, CHECKED_RUN);
}
