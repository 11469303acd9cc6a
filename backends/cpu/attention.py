"""Blocked attention. It keeps two numbers for each query in place of the score matrix."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult
from vendor_layers.backends.cpu.functions import (
    Kernel,
    address,
    broadcast_strides,
    dense,
    integers,
    is_narrow,
    rounded,
    with_dense_rows,
)
from vendor_layers.backends.cpu.libraries import Kernels
from vendor_layers.backends.cpu.memory import FLOAT32, empty
from vendor_layers.errors import UsageError
from vendor_layers.tensors import Saved, widened

_FEW_QUERIES = 4  # as in decoding, where rounding the keys would take longer than the products
_HUGE = 1e18  # from here on, a product of two values may overflow float32


class Attention(Kernel):
    """If it `rounds`, the products take bfloat16, and backward keeps its tensors in that."""

    label = "ops.attention"
    remembers_strides = True

    def __init__(self, kernels: Kernels, options: AttentionOptions, rounds: bool = False) -> None:
        self.kernels, self.rounds = kernels, rounds
        # Not the mask, which is an input, so that it is saved and freed like one.
        self.causal, self.scale = options.causal, options.scale
        self.documents, self.window = options.documents, options.window
        self.dropout = min(round(options.dropout * 2**32), 2**32 - 1), options.seed

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        self.rounds &= inputs[0].shape[1] > _FEW_QUERIES
        return self._attend(self._prepared(inputs), any(self.needs))

    def block(self, *inputs: Any) -> AttentionResult:
        out, saved = self._attend(self._prepared(inputs), with_statistics=True)
        return AttentionResult(out, *paddle.split(saved[-1], 2, -1))

    def block_gradients(self, inputs: Any, whole: AttentionResult, grad: Tensor) -> Sequence[Any]:
        statistics = paddle.concat([whole.peak, whole.total], -1)
        saved = *self._prepared(inputs), dense(widened(whole.out)), statistics
        return self.backward(saved, widened(grad))[:3]

    def _prepared(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The query, key, value and mask as the kernels read them. It sets their geometry."""
        query, key, value = map(self._operand if self.rounds else with_dense_rows, inputs[:3])
        mask = inputs[3]
        is_boolean = mask is not None and mask.dtype == paddle.bool
        if mask is not None:
            mask = (mask if is_boolean or mask.dtype == FLOAT32 else mask.astype(FLOAT32)).cpu()
        strides = [stride for x in (query, key, value) for stride in x.get_strides()[:3]]
        strides += [0] * 4 if mask is None else broadcast_strides(mask)
        self.geometry = self._geometry(query.shape, value.shape, strides, is_boolean)
        return query, key, value, mask

    def _operand(self, x: Tensor) -> Tensor:
        return rounded(self.kernels, x) if self.rounds else dense(x)

    def _geometry(
        self, query: Sequence[int], value: Sequence[int], strides: list[int], is_boolean: bool
    ) -> bytes:
        """`struct geometry` of kernels/attention.h, for a query and a value of these shapes."""
        (batch, queries, heads, width), (_, keys, key_heads, value_width) = query, value
        sizes = batch, queries, keys, heads, key_heads, width, value_width
        offsets = [] if self.documents is None else self.documents.offsets.tolist()
        options = self.window or 0, len(offsets[1:]), self.rounds
        return integers([*sizes, self.causal, is_boolean, *strides, *options, *offsets])

    def _attend(self, inputs: Sequence[Any], with_statistics: bool) -> tuple[Tensor, Any]:
        query, key, value, mask = inputs
        out = empty([*query.shape[:3], value.shape[3]])
        statistics = empty([*query.shape[:3], 2]) if with_statistics else None
        pointers = map(address, (query, key, value, mask, out, statistics))
        self.kernels.attend_forward(*pointers, self.geometry, *self.dropout, self.scale)
        if statistics is None:
            return out, ()
        return out, (query, key, value, mask, self._operand(out.detach()), statistics)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        if is_narrow(saved[0]) != self.rounds:
            raise UsageError(
                "Attention was recomputed at another matmul_precision than it first ran at. Set "
                "the precision inside the recomputed function, or use mpu.checkpoint."
            )
        grad = dense(grads[0])
        results = [empty(tensor.shape) for tensor in saved[:3]]
        pointers = map(address, (*saved, grad, *results))
        self.kernels.attend_backward(*pointers, self.geometry, *self.dropout, self.scale)
        return *results, None


class RotaryAttention(Attention):
    """It rotates each head as it reads it, and writes the three gradients side by side."""

    label = "ops.rotary_attention"
    remembers_strides = False

    def __init__(
        self, kernels: Kernels, options: AttentionOptions, rounds: bool, key_heads: int, mode: str
    ) -> None:
        super().__init__(kernels, options, rounds)
        self.key_heads, self.is_interleaved = key_heads, mode == "interleave"

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        qkv, cos, sin = self._operand(inputs[0]), dense(inputs[1]), dense(inputs[2])
        batch, length, heads, width = qkv.shape
        shape = [batch, length, heads - 2 * self.key_heads, width]
        out, statistics = empty(shape), empty([*shape[:3], 2]) if self.needs[0] else None
        self._run(qkv, cos, sin, out, statistics, None, None)
        if statistics is None:
            return out, ()
        return out, (qkv, cos, sin, self._operand(out.detach()), statistics)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        self.rounds = is_narrow(saved[0])  # Paddle's recompute may run at another precision
        self._run(*saved, dense(grads[0]), dqkv := empty(saved[0].shape))
        return dqkv, None, None

    def _run(self, qkv: Tensor, cos: Tensor, *others: Any) -> None:
        pointers = map(address, (qkv, cos, *others))
        self.kernels.rotary_attention(*pointers, *self.arguments(qkv.shape, cos.shape[0]))

    def arguments(self, shape: Sequence[int], table_rows: int) -> tuple[Any, ...]:
        """Those of the kernel that follow its pointers, for a `qkv` of this shape."""
        batch, length, heads, width = shape
        strides = [length * heads * width, heads * width, width] * 3 + [0] * 4
        query, value = (
            (batch, length, n, width) for n in (heads - 2 * self.key_heads, self.key_heads)
        )
        geometry = self._geometry(query, value, strides, False)
        return geometry, length * width * (table_rows > 1), self.is_interleaved, self.scale


def stay_tame(kernels: Kernels, heads_at: int, values: int, cos: Tensor, sin: Tensor) -> bool:
    """Whether the heads are finite and not huge once they are rotated. All are contiguous."""
    norms, total, size = [], ctypes.c_float(), math.prod(cos.shape)
    for at, count in ((heads_at, values), (cos.data_ptr(), size), (sin.data_ptr(), size)):
        kernels.sum_of_squares(at, ctypes.byref(total), count)
        norms.append(math.sqrt(total.value))
    return norms[0] * (1 + norms[1] + norms[2]) < _HUGE
