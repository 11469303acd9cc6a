// Makes a recorded list of kernel calls again, with no Python between them.
#include "runtime.h"

// Every kernel takes integers and pointers, and then at most one float. The 64-bit calling
// conventions pass the float apart from those and ignore surplus arguments, so one type fits all.
typedef int (*kernel)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, float);

struct call {
  kernel function;
  i64 words[12];
  double number;
};

EXPORT int run_calls(const struct call *calls, i64 count) {
  for (const struct call *call = calls; call < calls + count; call++) {
    const i64 *w = call->words;
    if (call->function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                       call->number))
      return 1;
  }
  return 0;
}
