// Every kernel, written once over vectors of LANES floats. Each instruction set includes this.
#include "vector.h"

#include "attention.h"
#include "elementwise.h"
#include "layer_norm.h"
#include "loss.h"
#include "matmul.h"
#include "norm.h"
#include "quantized.h"
#include "routing.h"
#include "update.h"
