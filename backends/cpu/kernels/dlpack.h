// How memory of ours becomes a tensor of Paddle's.
#pragma once

#include "runtime.h"

#define MOST_AXES 9

// A DLManagedTensor, and after it what that points at.
struct tensor {
  char *data;
  int32_t device_type, device_index, axes;
  uint8_t type_code, bits;
  uint16_t lanes;
  i64 *shape, *strides;
  uint64_t offset;
  void *context;  // without one, Paddle never calls the deleter
  void (*deleter)(struct tensor *);
  i64 own_shape[MOST_AXES], own_strides[MOST_AXES];
};

static inline i64 bytes_in(const i64 *shape, i64 axes, i64 bits) {
  i64 bytes = bits / 8;
  for (i64 axis = 0; axis < axes; axis++) bytes *= shape[axis];
  return bytes;
}

// Makes it a contiguous CPU tensor on its `data`.
static inline void describe(struct tensor *x, const i64 *shape, i64 axes, i64 type_code, i64 bits,
                            void (*deleter)(struct tensor *)) {
  *x = (struct tensor){x->data, 1, 0, axes, type_code, bits, 1, x->own_shape, x->own_strides, 0, x, deleter};
  for (i64 axis = axes - 1, stride = 1; axis >= 0; stride *= shape[axis--])
    x->shape[axis] = shape[axis], x->strides[axis] = stride;
}
