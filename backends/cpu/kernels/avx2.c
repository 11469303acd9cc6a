#include "runtime.h"

#ifdef HAS_X86_VARIANTS
#pragma GCC target("avx2,fma")
#define LANES 8
#define TILE_VECTORS 2
#define KERNEL(name) EXPORT int name##_avx2
#include "kernels.h"
#endif
