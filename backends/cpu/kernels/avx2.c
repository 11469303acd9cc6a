#include "runtime.h"

#ifdef HAS_X86_VARIANTS
#pragma GCC target("avx2,fma")
#define LANES 8
#define TILE_VECTORS 2
#define THIS_BUILD(name) name##_avx2
#include "kernels.h"
#endif
