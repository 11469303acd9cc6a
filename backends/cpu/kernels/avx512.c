#include "runtime.h"

#ifdef HAS_X86_VARIANTS
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma")
#define LANES 16
#define TILE_VECTORS 4
#define THIS_BUILD(name) name##_avx512
#include "kernels.h"
#endif
