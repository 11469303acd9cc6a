// Every kernel, written once over vectors of LANES floats. Each instruction set includes this.
#define KERNEL(name) EXPORT int THIS_BUILD(name)

#include "vector.h"

#include "attention.h"
#include "checksum.h"
#include "elementwise.h"
#include "layer_norm.h"
#include "loss.h"
#include "matmul.h"
#include "norm.h"
#include "quantized.h"
#include "routing.h"
#include "update.h"

// These build on the ones above, and each on those before it.
#include "integer_dot.h"
#include "linear_map.h"
#include "cached_attention.h"
#include "decoder.h"
#include "sampling.h"
