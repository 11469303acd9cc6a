// What the kernels of every instruction set share.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// Wider instruction sets are compiled with GCC's target pragma; other compilers get the baseline.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define HAS_X86_VARIANTS 1
#endif

typedef int64_t i64;

// Handles the items from `start` up to `stop`. Returns non-zero if it is out of memory.
typedef int (*task)(const void *arguments, i64 start, i64 stop);

// Runs `task` over `count` items in pieces of `grain`, on Paddle's threads. The pieces do not
// depend on the number of threads, so neither do the results.
int parallel_for(task run, const void *arguments, i64 count, i64 grain);

// How many rows of `width` values are worth handing to a thread.
static inline i64 rows_per_task(i64 width) { return MAX(1, 32768 / width); }
