"""What a step does with gradients, on contiguous float32 tensors."""

from __future__ import annotations

import math
import struct

from paddle import Tensor

from vendor_layers.backend import AdamWStep, Refusal
from vendor_layers.backends.cpu.functions import address, dense
from vendor_layers.backends.cpu.libraries import Kernels
from vendor_layers.backends.cpu.memory import empty, refuse_unless_float32

NOT_CONTIGUOUS = Refusal("a tensor to change in place is not contiguous", "Make it contiguous.")


def sum_of_squares(kernels: Kernels, x: Tensor) -> Tensor:
    x, out = dense(x), empty([1])
    kernels.sum_of_squares(x.data_ptr(), out.data_ptr(), math.prod(x.shape))
    return out


def embedding_gradient(kernels: Kernels, ids: Tensor, grad: Tensor, rows: int) -> Tensor:
    ids, grad = dense(ids.cpu()), dense(grad)
    tokens, width = grad.shape
    out = empty([rows, width])
    kernels.embedding_gradient(*map(address, (ids, grad, out)), tokens, rows, width)
    return out


def adamw(kernels: Kernels, tensors: tuple[Tensor, ...], step: AdamWStep) -> Tensor | Refusal:
    if refusal := refuse_unless_float32(*tensors):
        return refusal
    if not all(tensor.is_contiguous() for tensor in tensors):
        return NOT_CONTIGUOUS
    root = math.sqrt(1 - step.beta2_power)
    # In the order of `struct adamw_factors` in kernels/update.h.
    factors = step.scale, step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2
    rate = step.rate * root / (1 - step.beta1_power)
    packed = struct.pack("8f", *factors, 1 - step.rate * step.decay, rate, step.epsilon * root)
    kernels.adamw(*map(address, tensors), packed, math.prod(tensors[0].shape))
    return tensors[0]
