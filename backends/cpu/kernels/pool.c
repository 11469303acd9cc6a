// Memory for large tensors, which is used again instead of being faulted in afresh at every step.
//
// Blocks are cut from slabs, lowest address first, and merge with their neighbours when they are
// freed. Paddle gets each as a DLPack tensor, whose deleter brings it back. The process's own
// allocator is left as it is.
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

#include "runtime.h"

#define SLAB_BYTES (256L << 20)
#define HUGE_PAGE (2L << 20)
#define IDLE_SECONDS 30  // after which an empty slab is given back for good
#define MOST_AXES 9

struct block {
  struct {  // a DLManagedTensor
    char *data;
    int32_t device_type, device_index, axes;
    uint8_t type_code, bits;
    uint16_t lanes;
    i64 *shape, *strides;
    uint64_t offset;
    void *context;  // without one, Paddle never calls the deleter
    void (*deleter)(struct block *);
  } tensor;
  i64 shape[MOST_AXES], strides[MOST_AXES], bytes;
  struct block *before, *after;
  struct block *next_free, **link_to_it;  // the free blocks, in no order: there are few
  char *slab;
  i64 slab_number;
  int is_free;
  time_t freed_at;
};

static struct block ends = {.before = &ends, .after = &ends};
static struct block *first_free;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void mark_free(struct block *b) {
  b->is_free = 1, b->next_free = first_free, b->link_to_it = &first_free;
  if (first_free) first_free->link_to_it = &b->next_free;
  first_free = b;
}

static void mark_used(struct block *b) {
  b->is_free = 0, *b->link_to_it = b->next_free;
  if (b->next_free) b->next_free->link_to_it = b->link_to_it;
}

static struct block *insert_after(struct block *before, char *slab, char *data, i64 bytes) {
  struct block *new = malloc(sizeof *new);
  if (!new) return NULL;
  *new = (struct block){.tensor.data = data, .bytes = bytes, .slab = slab,
                        .slab_number = before->slab_number + (slab != before->slab),
                        .before = before, .after = before->after};
  mark_free(new);
  return before->after = new->after->before = new;
}

static int comes_before(const struct block *a, const struct block *b) {
  return a->slab == b->slab ? a->tensor.data < b->tensor.data : a->slab_number < b->slab_number;
}

static void drop(struct block *old) {
  mark_used(old);
  old->before->after = old->after, old->after->before = old->before;
  free(old);
}

static int is_empty_slab(const struct block *b) {
  return b->is_free && b->before->slab != b->slab && b->after->slab != b->slab;
}

// Returns how many bytes of the pool are left, in use or not.
EXPORT i64 pool_release(i64 idle_seconds) {
  const time_t now = time(NULL);
  i64 left = 0;
  lock();
  for (struct block *b = ends.after, *next; next = b->after, b != &ends; b = next) {
    if (is_empty_slab(b) && now - b->freed_at >= idle_seconds)
      munmap(b->slab, b->bytes), drop(b);
    else
      left += b->bytes;
  }
  unlock();
  return left;
}

static void give_back(struct block *b) {
  lock();
  mark_free(b);
  if (b->after->is_free && b->after->slab == b->slab) b->bytes += b->after->bytes, drop(b->after);
  if (b->before->is_free && b->before->slab == b->slab)
    b = b->before, b->bytes += b->after->bytes, drop(b->after);
  b->freed_at = time(NULL);
  unlock();
}

static struct block *new_slab(i64 bytes) {
  bytes = MAX(SLAB_BYTES, CEIL_DIV(bytes, HUGE_PAGE) * HUGE_PAGE);
  char *slab = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (slab == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
  madvise(slab, bytes, MADV_HUGEPAGE);  // only advice, so it may well be declined
#endif
  struct block *b = insert_after(ends.before, slab, slab, bytes);
  if (!b) munmap(slab, bytes);
  return b;
}

// A contiguous CPU tensor with DLPack's type code, or NULL if there is no memory.
EXPORT struct block *pool_take(const i64 *shape, i64 axes, i64 type_code, i64 bits) {
  static time_t tidied_at;
  if (axes > MOST_AXES) return NULL;
  if (time(NULL) != tidied_at) tidied_at = time(NULL), pool_release(IDLE_SECONDS);
  i64 bytes = bits / 8;
  for (i64 axis = 0; axis < axes; axis++) bytes *= shape[axis];
  bytes = CEIL_DIV(bytes, 64) * 64;
  lock();
  struct block *b = NULL;
  for (struct block *other = first_free; other; other = other->next_free)
    if (other->bytes >= bytes && (!b || comes_before(other, b))) b = other;
  if (!b) b = new_slab(bytes);
  if (b) {
    if (b->bytes > bytes && insert_after(b, b->slab, b->tensor.data + bytes, b->bytes - bytes))
      b->bytes = bytes;
    mark_used(b);
    b->tensor = (typeof(b->tensor)){b->tensor.data, 1, 0, axes, type_code, bits, 1, b->shape,
                                    b->strides, 0, b, give_back};
    for (i64 axis = axes - 1, stride = 1; axis >= 0; stride *= shape[axis--])
      b->shape[axis] = shape[axis], b->strides[axis] = stride;
  }
  unlock();
  return b;
}
