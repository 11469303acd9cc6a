"""The C kernels as differentiable functions of float32 tensors."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backends.cpu.libraries import Kernels
from vendor_layers.backends.cpu.memory import empty, refuse_unless_float32
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.tensors import Function, Saved, contiguous, is_disposable, offer_recipe
from vendor_layers.toolkit import rotate


def dense(x: Tensor | None) -> Any:
    """`x` in contiguous memory. Keep the result in a variable while a kernel uses its address."""
    return x if x is None or x.is_contiguous() else contiguous(x)


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def with_dense_rows(x: Tensor) -> Tensor:
    """`x` with its last axis contiguous. The others may keep any strides."""
    return x if x.is_contiguous() or x.get_strides()[-1] == 1 else contiguous(x)


def broadcast_strides(x: Tensor) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(x.shape, x.get_strides(), strict=True)]


def integers(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


class Kernel(Function):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def require_float32(self, weight: Tensor | None) -> None:
        """In backward. `Layer.to` leaves a parameter's version as it was."""
        if refuse_unless_float32(weight):
            raise UsageError(
                f"{self.label} needs its weight for its gradient, but that has been cast or moved "
                "since forward. Call backward before that."
            )


def rounded(kernels: Kernels, x: Tensor) -> Tensor:
    """A contiguous copy in bfloat16."""
    x, shape = dense(x), x.shape
    out, width = empty(shape, paddle.bfloat16), shape[-1]
    kernels.to_bfloat16(x.data_ptr(), out.data_ptr(), math.prod(shape[:-1]), width, width)
    return out


def is_narrow(x: Tensor) -> bool:
    return x.element_size() == 2


def checksum(kernels: Kernels, x: Tensor) -> int:
    """Of a contiguous tensor. Any change of its values alters it, but by rare chance."""
    total, words = ctypes.c_uint64(), math.prod(x.shape) * x.element_size() // 4
    kernels.checksum(x.data_ptr(), ctypes.byref(total), words)
    return total.value


class Remakable(Kernel):
    """Its first output can be made again from what it keeps, so a linear layer need not keep that.

    Args:
        narrows: Keep the activations in bfloat16. Only the gradients see that rounding.
    """

    _sources: Saved = ()

    def __init__(self, kernels: Kernels, narrows: bool) -> None:
        self.kernels, self.narrows = kernels, narrows

    def kept(self, x: Tensor | None) -> Tensor | None:
        return rounded(self.kernels, x) if x is not None and self.narrows and any(self.needs) else x

    def offer(self, out: Tensor, exactly: Callable[..., Any], *sources: Tensor | None) -> None:
        """After the call. `exactly(*sources)` gives `out` again, with a graph if one is wanted."""
        copies, self._sources = self._sources, ()  # the graph holds this object for long
        if out.element_size() != 4:
            return
        digest = functools.partial(checksum, self.kernels)
        if self.narrows:
            offer_recipe(out, self._from_copies, *copies, checksum=digest)
        elif all(x is None or x.is_contiguous() for x in sources):
            offer_recipe(out, exactly, *sources, checksum=digest)

    def _from_copies(self, *copies: Tensor | None) -> Tensor:
        if paddle.is_grad_enabled():  # they are in no graph
            raise UnsupportedError(
                f'{self.label} has no second-order gradient under matmul_precision("bfloat16"). '
                + self.remedy
            )
        return self.again(*copies)

    def again(self, *saved: Any) -> Tensor:
        raise NotImplementedError


class RmsNorm(Remakable):
    """`(x, None, weight)` gives y; `(x1, x2, weight)` gives y and the sum."""

    label = "ops.rms_norm"

    def __init__(self, kernels: Kernels, epsilon: float, narrows: bool) -> None:
        self.kernels, self.epsilon, self.narrows = kernels, epsilon, narrows

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        x, addend, weight = map(dense, inputs)
        shape = x.shape
        self.sizes = math.prod(shape[:-1]), shape[-1]
        y, self.rstd = empty(shape), empty([*shape[:-1], 1])
        total = None if addend is None else empty(shape)
        pointers = map(address, (x, addend, weight, y, total, self.rstd))
        self.kernels.rms_norm_forward(*pointers, *self.sizes, self.epsilon)
        self._sources = self.kept(x if total is None else total.detach()), weight
        return y if total is None else (y, total), (*self._sources, self.rstd)

    def again(self, *saved: Any) -> Tensor:
        x, weight = saved
        self.require_float32(weight)
        pointers = map(address, (x, weight, self.rstd, y := empty(x.shape)))
        self.kernels.rms_norm_again(*pointers, *self.sizes, is_narrow(x))
        return y

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        x, weight, rstd = saved
        self.require_float32(weight)
        dy, dtotal = dense(grads[0]), dense(grads[1]) if len(grads) > 1 else None
        dx, dweight = empty(x.shape), empty(weight.shape)
        # Paddle accumulates into the tensors that it is given, so two inputs cannot share one.
        copy = empty(x.shape) if self.needs[0] and self.needs[1] else None
        pointers = map(address, (x, weight, rstd, dy, dtotal, dx, copy, dweight, None))
        self.kernels.rms_norm_backward(*pointers, *self.sizes, is_narrow(x))
        return dx, dx if copy is None else copy, dweight


class LayerNormKernel(Kernel):
    label = "ops.layer_norm"

    def __init__(self, kernels: Kernels, epsilon: float) -> None:
        self.kernels = kernels
        self.epsilon = epsilon

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x, weight, bias = map(dense, inputs)
        self.sizes = math.prod(x.shape[:-1]), x.shape[-1]
        y, statistics = empty(x.shape), empty([self.sizes[0], 3])
        pointers = map(address, (x, weight, bias, y, statistics))
        self.kernels.layer_norm_forward(*pointers, *self.sizes, self.epsilon)
        return y, (x, weight, statistics)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        self.require_float32(saved[1])
        grad = dense(grads[0])
        results = empty(grad.shape), empty(self.sizes[1:]), empty(self.sizes[1:])
        self.kernels.layer_norm_backward(*map(address, (*saved, grad, *results)), *self.sizes)
        return results


class Gelu(Kernel):
    label = "ops.gelu"

    def __init__(self, kernels: Kernels, approximate: bool) -> None:
        self.kernels = kernels
        self.approximate = approximate

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x = dense(inputs[0])
        return self._run(x, None), (x,)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        return (self._run(saved[0], dense(grads[0])),)

    def _run(self, x: Tensor, grad: Tensor | None) -> Tensor:
        out = empty(x.shape)
        self.kernels.gelu(*map(address, (x, grad, out)), math.prod(x.shape), self.approximate)
        return out


class Rotary(Kernel):
    label = "ops.rotary_mul"

    def __init__(self, kernels: Kernels, mode: str) -> None:
        self.kernels = kernels
        self.mode = mode

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x, cos, sin = inputs
        trains_tables = self.needs[1] or self.needs[2]
        return self._run(x, cos, sin, False), (x if trains_tables else None, cos, sin)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        x, cos, sin = saved
        return (
            self._run(grads[0], cos, sin, True) if self.needs[0] else None,
            _sum_to(grads[0] * x, cos) if self.needs[1] else None,
            _sum_to(grads[0] * rotate(x, self.mode), sin) if self.needs[2] else None,
        )

    def _run(self, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        tensors = [with_dense_rows(tensor) for tensor in (x, cos, sin)]
        shape = x.shape
        out = empty(shape)
        missing = 4 - len(shape)
        geometry = [1] * missing + list(shape)
        for tensor in tensors:
            geometry += [0] * missing + broadcast_strides(tensor)[:-1]
        pointers = map(address, (*tensors, out))
        self.kernels.rotary(*pointers, integers(geometry), self.mode == "interleave", transposed)
        return out


def _sum_to(grad: Tensor, table: Tensor) -> Tensor:
    axes = [axis for axis, size in enumerate(table.shape) if size != grad.shape[axis]]
    return grad.sum(axes, keepdim=True) if axes else grad


class Swiglu(Remakable):
    label = "ops.swiglu"

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x, y = map(dense, inputs)
        *leading, stride = x.shape
        width = stride if y is not None else stride // 2
        self.sizes = math.prod(leading), width, stride
        self._sources = self.kept(x), self.kept(y)
        return self.again(x, y), self._sources

    def again(self, *saved: Any) -> Tensor:
        x, y = saved
        out = empty([*x.shape[:-1], self.sizes[1]])
        self.kernels.swiglu_forward(*self._halves(x, y), out.data_ptr(), *self.sizes, is_narrow(x))
        return out

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        x, y = saved
        grad = dense(grads[0])
        dx, dy = empty(x.shape), None if y is None else empty(x.shape)
        pointers = *self._halves(x, y), grad.data_ptr(), *self._halves(dx, dy)
        self.kernels.swiglu_backward(*pointers, None, *self.sizes, is_narrow(x))
        return dx, dy

    def _halves(self, x: Tensor, y: Tensor | None) -> tuple[int, int]:
        gate = x.data_ptr()
        return gate, gate + x.element_size() * self.sizes[1] if y is None else y.data_ptr()


class LossTerms(Kernel):
    label = "The parallel cross entropy"

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        logits, target = map(dense, inputs)
        self.overwrites = is_disposable(logits)
        rows, width = logits.shape
        terms, statistics = empty([rows, 4]), empty([rows, 2])
        pointers = map(address, (logits, target, terms, statistics))
        self.kernels.cross_entropy_forward(*pointers, rows, width)
        return terms, (logits, target, statistics)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        shape = saved[0].shape
        grad, dlogits = dense(grads[0]), saved[0].detach() if self.overwrites else empty(shape)
        pointers = map(address, (*saved, grad, dlogits))
        self.kernels.cross_entropy_backward(*pointers, *shape)
        return dlogits, None


class CombineRows(Kernel):
    """Row t of the result is the sum over k of `weights[t, k] * rows[index[t, k]]`."""

    label = "ops.moe_token_permute or ops.moe_token_unpermute"

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        rows, index, weights = map(dense, inputs)
        index = index if index.dtype == paddle.int64 else index.astype(paddle.int64)
        self.sizes = *index.shape, *rows.shape
        out = empty([index.shape[0], rows.shape[1]])
        self.kernels.combine_rows(*map(address, (rows, index, weights, out)), *self.sizes)
        return out, (rows if self.needs[2] else None, index, weights)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        grad = dense(grads[0])
        drows = empty(self.sizes[2:]) if self.needs[0] else None
        dweights = empty(self.sizes[:2]) if self.needs[2] else None
        pointers = map(address, (*saved, grad, drows, dweights))
        self.kernels.combine_rows_backward(*pointers, *self.sizes)
        return drows, None, dweights
