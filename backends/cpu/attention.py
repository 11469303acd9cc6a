"""Blocked attention. It keeps two numbers for each query in place of the score matrix."""

from __future__ import annotations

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
    with_dense_rows,
)
from vendor_layers.backends.cpu.libraries import Kernels
from vendor_layers.backends.cpu.memory import FLOAT32, empty
from vendor_layers.tensors import Saved, widened


class Attention(Kernel):
    label = "ops.attention"
    remembers_strides = True

    def __init__(self, kernels: Kernels, options: AttentionOptions) -> None:
        self.kernels = kernels
        # Not the mask, which is an input, so that it is saved and freed like one.
        self.causal, self.scale = options.causal, options.scale
        self.documents, self.window = options.documents, options.window
        self.dropout = min(round(options.dropout * 2**32), 2**32 - 1), options.seed

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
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
        query, key, value = map(with_dense_rows, inputs[:3])
        mask = inputs[3]
        is_boolean = mask is not None and mask.dtype == paddle.bool
        if mask is not None:
            mask = (mask if is_boolean or mask.dtype == FLOAT32 else mask.astype(FLOAT32)).cpu()
        batch, queries, heads, width = query.shape
        _, keys, key_heads, value_width = value.shape
        # In the order of `struct geometry` in kernels/attention.h.
        geometry = [batch, queries, keys, heads, key_heads, width, value_width]
        geometry += [self.causal, is_boolean]
        for tensor in (query, key, value):
            geometry += tensor.get_strides()[:3]
        geometry += [0] * 4 if mask is None else broadcast_strides(mask)
        offsets = [] if self.documents is None else self.documents.offsets.tolist()
        geometry += [self.window or 0, len(offsets[1:]), *offsets]
        self.geometry = integers(geometry)
        return query, key, value, mask

    def _attend(self, inputs: Sequence[Any], with_statistics: bool) -> tuple[Tensor, Any]:
        query, key, value, mask = inputs
        out = empty([*query.shape[:3], value.shape[3]])
        statistics = empty([*query.shape[:3], 2]) if with_statistics else None
        pointers = map(address, (query, key, value, mask, out, statistics))
        self.kernels.attend_forward(*pointers, self.geometry, *self.dropout, self.scale)
        if statistics is None:
            return out, ()
        return out, (query, key, value, mask, out.detach(), statistics)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        grad = dense(grads[0])
        results = [empty(tensor.shape) for tensor in saved[:3]]
        pointers = map(address, (*saved, grad, *results))
        self.kernels.attend_backward(*pointers, self.geometry, *self.dropout, self.scale)
        return *results, None
