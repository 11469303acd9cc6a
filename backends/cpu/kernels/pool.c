// Memory for large tensors, which is used again instead of being faulted in afresh at every step.
//
// Blocks are cut from slabs, lowest address first, and merge with their neighbours when they are
// freed. Paddle gets each as a DLPack tensor, whose deleter brings it back. The process's own
// allocator is left as it is.
//
// A slab is address space, and only the pages that blocks have covered are resident. Free pages
// go back to the system when the pool outgrows the most that was live at once, or when they idle.
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "dlpack.h"

#define PAGE (2L << 20)  // the unit of account, which is a huge page
#define SLAB_BYTES (1L << 30)
#define SPARE_BYTES (32L << 20)  // may be resident besides the peak and a quarter of it
#define IDLE_SECONDS 10

struct slab {
  char *mapping, *start;  // the second is aligned to a page
  i64 bytes, number;
  time_t used_at[];  // by page; 0 if it is not resident
};

struct block {
  struct tensor tensor;
  i64 bytes;
  struct block *before, *after;
  struct block *next_free, **link_to_it;  // the free blocks, in no order: there are few
  struct slab *slab;
  int is_free;
};

static struct block ends = {.before = &ends, .after = &ends};
static struct block *first_free;
static i64 live_bytes, peak_bytes, resident_bytes;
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

static struct block *insert_after(struct block *before, struct slab *slab, char *data, i64 bytes) {
  struct block *new = malloc(sizeof *new);
  if (!new) return NULL;
  *new = (struct block){.tensor.data = data, .bytes = bytes, .slab = slab,
                        .before = before, .after = before->after};
  mark_free(new);
  return before->after = new->after->before = new;
}

static int comes_before(const struct block *a, const struct block *b) {
  return a->slab == b->slab ? a->tensor.data < b->tensor.data : a->slab->number < b->slab->number;
}

static void drop(struct block *old) {
  mark_used(old);
  old->before->after = old->after, old->after->before = old->before;
  free(old);
}

static i64 offset_of(const struct block *b) { return b->tensor.data - b->slab->start; }

// Seconds of the pool's use. A pause of any length counts as one: a program that has waited for
// data, or saved a checkpoint, will next want the same memory again.
static time_t seconds_of_use(void) {
  static time_t seconds, latest;
  const time_t now = time(NULL);
  seconds += now != latest, latest = now;
  return seconds;
}

static void note_use(const struct block *b) {
  const time_t now = seconds_of_use();
  for (i64 page = offset_of(b) / PAGE; page * PAGE < offset_of(b) + b->bytes; page++) {
    resident_bytes += b->slab->used_at[page] ? 0 : PAGE;
    b->slab->used_at[page] = now;
  }
}

// Gives back free pages that have idled, and others until `most` bytes are resident. It begins
// with the last, which a new block is least likely to cover.
static void trim(i64 most) {
  const time_t idle_since = seconds_of_use() - IDLE_SECONDS;
  for (struct block *b = ends.before, *next; next = b->before, b != &ends; b = next) {
    if (!b->is_free) continue;
    struct slab *slab = b->slab;
    int keeps_any = 0;
    for (i64 page = (offset_of(b) + b->bytes) / PAGE; page-- > CEIL_DIV(offset_of(b), PAGE);) {
      if (slab->used_at[page] && (resident_bytes > most || slab->used_at[page] < idle_since)) {
        madvise(slab->start + page * PAGE, PAGE, MADV_DONTNEED);
        slab->used_at[page] = 0, resident_bytes -= PAGE;
      }
      keeps_any |= slab->used_at[page] != 0;
    }
    if (b->bytes == slab->bytes && !keeps_any)
      munmap(slab->mapping, slab->bytes + PAGE), free(slab), drop(b);
  }
  peak_bytes = MIN(peak_bytes, resident_bytes);
}

// Gives back all that is free, even where it shares a page with a tensor.
EXPORT void pool_release(void) {
  const i64 small_page = sysconf(_SC_PAGESIZE);
  lock();
  trim(0);
  for (struct block *b = first_free; b; b = b->next_free) {
    const i64 start = CEIL_DIV(offset_of(b), small_page) * small_page;
    const i64 stop = (offset_of(b) + b->bytes) / small_page * small_page;
    if (start < stop) madvise(b->slab->start + start, stop - start, MADV_DONTNEED);
  }
  peak_bytes = live_bytes;
  unlock();
}

static void give_back(struct tensor *tensor) {
  struct block *b = (struct block *)tensor;
  lock();
  note_use(b);
  live_bytes -= b->bytes;
  mark_free(b);
  if (b->after->is_free && b->after->slab == b->slab) b->bytes += b->after->bytes, drop(b->after);
  if (b->before->is_free && b->before->slab == b->slab)
    b = b->before, b->bytes += b->after->bytes, drop(b->after);
  unlock();
}

static struct block *new_slab(i64 bytes) {
  static i64 slabs_made;
  bytes = CEIL_DIV(bytes, PAGE) * PAGE;
  char *mapping =
      mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return NULL;
  char *start = mapping + (-(uintptr_t)mapping & (PAGE - 1));
  struct slab *slab = calloc(1, sizeof *slab + bytes / PAGE * sizeof(time_t));
  struct block *b = slab ? insert_after(ends.before, slab, start, bytes) : NULL;
  if (!b) {
    munmap(mapping, bytes + PAGE), free(slab);
    return NULL;
  }
  *slab = (struct slab){mapping, start, bytes, slabs_made++};
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);  // only advice, so it may well be declined
#endif
  return b;
}

// A contiguous CPU tensor with DLPack's type code, or NULL if there is no memory.
EXPORT struct block *pool_take(const i64 *shape, i64 axes, i64 type_code, i64 bits) {
  static time_t trimmed_at;
  if (axes > MOST_AXES) return NULL;
  const i64 bytes = CEIL_DIV(bytes_in(shape, axes, bits), 64) * 64;
  lock();
  struct block *b = NULL;
  for (struct block *other = first_free; other; other = other->next_free)
    if (other->bytes >= bytes && (!b || comes_before(other, b))) b = other;
  if (!b) b = new_slab(MAX(SLAB_BYTES, 2 * bytes));  // with room for batches that grow
  if (!b) trim(0), b = new_slab(bytes);
  if (b) {
    if (b->bytes > bytes && insert_after(b, b->slab, b->tensor.data + bytes, b->bytes - bytes))
      b->bytes = bytes;
    mark_used(b);
    describe(&b->tensor, shape, axes, type_code, bits, give_back);
    const i64 was_resident = resident_bytes;
    note_use(b);
    live_bytes += b->bytes, peak_bytes = MAX(peak_bytes, live_bytes);
    const i64 most = peak_bytes + peak_bytes / 4 + SPARE_BYTES;
    if (resident_bytes > MAX(most, was_resident) || seconds_of_use() != trimmed_at)
      trimmed_at = seconds_of_use(), trim(most);
  }
  unlock();
  return b;
}
