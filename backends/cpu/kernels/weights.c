// Memory for a model's weights. They lie end to end, so that even small ones are on huge pages,
// from which decoding reads about a tenth faster. Each goes back to the system when it is freed.
#include <sys/mman.h>

#include "dlpack.h"

// Address space, or NULL if there is none.
EXPORT char *weights_reserve(i64 bytes) {
  char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);  // only advice, so it may well be declined
#endif
  return start;
}

static void unmap(struct tensor *x) {
  munmap(x->data, bytes_in(x->shape, x->axes, x->bits));
  free(x);
}

// The tensor that owns the pages of that space from `data` on, or NULL if there is no memory.
EXPORT struct tensor *weights_take(char *data, const i64 *shape, i64 axes, i64 type_code, i64 bits) {
  struct tensor *x = axes > MOST_AXES ? NULL : malloc(sizeof *x);
  if (x) x->data = data, describe(x, shape, axes, type_code, bits, unmap);
  return x;
}
