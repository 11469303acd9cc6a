// Threads, and the choice of instruction set. Python loads this library through ctypes.
#include "runtime.h"

typedef void (*openmp_entry)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
static openmp_entry start_threads;

EXPORT void use_threads(openmp_entry entry) { start_threads = entry; }

struct job {
  task run;
  const void *arguments;
  i64 count, grain, next;
  int failed;
};

static void work(void *data) {
  struct job *job = data;
  i64 start;
  while ((start = __atomic_fetch_add(&job->next, job->grain, __ATOMIC_RELAXED)) < job->count)
    if (job->run(job->arguments, start, MIN(start + job->grain, job->count)))
      __atomic_store_n(&job->failed, 1, __ATOMIC_RELAXED);
}

int parallel_for(task run, const void *arguments, i64 count, i64 grain) {
  struct job job = {run, arguments, count, grain, 0, 0};
  if (start_threads && count > grain)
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
