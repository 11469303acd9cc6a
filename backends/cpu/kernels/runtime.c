// Threads, and the choice of instruction set. Python loads this library through ctypes.
#include "runtime.h"

typedef void (*openmp_entry)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
static openmp_entry start_threads;
static int (*count_threads)(void);

EXPORT void use_threads(openmp_entry entry, int (*count)(void)) {
  start_threads = entry, count_threads = count;
}

// A run of pieces. Each thread begins with its own, so that it reads memory in order, and then
// helps with the others.
struct share {
  _Alignas(64) i64 next;
  i64 stop;
};

struct job {
  task run;
  const void *arguments;
  i64 grain;
  struct share *shares;
  int threads, arrived, failed;
};

static void work(void *data) {
  struct job *job = data;
  const int own = __atomic_fetch_add(&job->arrived, 1, __ATOMIC_RELAXED), threads = job->threads;
  const i64 grain = job->grain;
  for (int turn = 0; turn < threads; turn++) {
    struct share *share = job->shares + (own + turn) % threads;
    i64 start;
    while ((start = __atomic_fetch_add(&share->next, grain, __ATOMIC_RELAXED)) < share->stop)
      if (job->run(job->arguments, start, MIN(start + grain, share->stop)))
        __atomic_store_n(&job->failed, 1, __ATOMIC_RELAXED);
  }
}

int parallel_for(task run, const void *arguments, i64 count, i64 grain) {
  const i64 pieces = CEIL_DIV(count, grain);
  const int threads = start_threads && pieces > 1 ? MIN(pieces, count_threads()) : 1;
  struct share shares[threads];
  for (int t = 0; t < threads; t++)
    shares[t] = (struct share){pieces * t / threads * grain,
                               MIN(count, pieces * (t + 1) / threads * grain)};
  struct job job = {run, arguments, grain, shares, threads, 0, 0};
  if (threads > 1)
    start_threads(work, &job, 0, 0);
  else
    work(&job);
  return job.failed;
}

EXPORT const char *best_instruction_set(void) {
#ifdef HAS_X86_VARIANTS
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    return "avx512";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}
