// The kernels for any processor: SSE2 on x86-64, NEON on Arm.
#include "runtime.h"

#define LANES 4
#define TILE_VECTORS 2
#define THIS_BUILD(name) name##_baseline
#include "kernels.h"
