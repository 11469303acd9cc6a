"""A quantised weight. The parameter holds codes, and carries the `Encoding` that reads them.

So whatever multiplies by it, such as a tied head, needs no layer. Its record keeps the layout of
the values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.core import quant_formats
from vendor_layers.core.layout import Range, Shard
from vendor_layers.mesh.records import ENCODING
from vendor_layers.ops.quantized import dequantize, quantized_matmul
from vendor_layers.paddle_internals.lazy import initialize_later, is_lazy, replace_values
from vendor_layers.paddle_internals.operators import kernel_dtypes, sent_to_device
from vendor_layers.paddle_internals.storage import has_value, host_array, note_change
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, dtype_name

Lines = Callable[[int, int], np.ndarray]  # whole rows of the `[out, in]` matrix, in float32


@dataclass(eq=False)
class Encoding:
    """How this rank's shard of a weight is held.

    Attributes:
        shard, dtype: Those of the values.
        is_transposed: The codes are `[out, in]` while the values are `[in, out]`.
        scales: A frozen parameter. Where the input features are split, every rank has them all.
    """

    kind: str
    shard: Shard
    dtype: Any
    is_transposed: bool
    scales: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # no cache

    @cached_property
    def rows_shard(self) -> Shard:
        return self.shard.transposed if self.is_transposed else self.shard

    @cached_property
    def width(self) -> int:
        return self.rows_shard.shape[-1]

    @property
    def codes_shape(self) -> tuple[int, ...]:
        is_packed = self.kind == quant_formats.NF4
        return *self.rows_shard.shape[:-1], (self.width + 1) // 2 if is_packed else self.width

    @property
    def scales_shape(self) -> tuple[int, ...]:
        *_, width = self.rows_shard.layout.shape
        return *self.rows_shard.shape[:-1], quant_formats.scales_in_a_row(self.kind, width)

    def spans(self, axis: int) -> tuple[Range, ...]:
        """This rank's rows or columns of the whole `[out, in]` matrix."""
        layout = self.rows_shard.layout
        return self.rows_shard.ranges if layout.axis == axis else ((0, layout.shape[axis]),)

    @cached_property
    def starts(self) -> Tensor | None:
        if self.kind != quant_formats.NF4:
            return None
        rows = np.concatenate([np.arange(*span) for span in self.spans(0)])
        starts = quant_formats.phases(rows, self.rows_shard.layout.shape[1]) + self.spans(1)[0][0]
        return sent_to_device(starts, "int32") if starts.any() else None

    def encode(self, lines: Lines) -> tuple[np.ndarray, np.ndarray]:
        """This rank's codes and scales, which are slices of those of the whole matrix."""
        held = np.empty(self.codes_shape, quant_formats.DTYPES[self.kind])
        scales, done = np.empty(self.scales_shape, np.float32), 0
        for start, stop in self.spans(0):
            for first, end in quant_formats.runs(
                self.kind, start, stop, *self.rows_shard.layout.shape
            ):
                mine = slice(max(first, start) - first, min(end, stop) - first)
                found, peaks = (
                    array[mine] for array in quant_formats.encode(self.kind, lines(first, end))
                )
                found = found[:, slice(*self.spans(1)[0])]
                place = slice(done, done := done + len(found))
                held[place] = (
                    quant_formats.pack(found, 1) if self.kind == quant_formats.NF4 else found
                )
                scales[place] = peaks
        return held, scales

    def assign(self, weight: Tensor, *arrays: np.ndarray) -> None:
        for parameter, array in zip((weight, self.scales), arrays, strict=True):
            if is_lazy(parameter):
                initialize_later(parameter, lambda *_: None)
            is_alike = has_value(parameter) and dtype_name(parameter.dtype) == array.dtype.name
            if (
                is_alike
                and parameter.place.is_cpu_place()
                and tuple(parameter.shape) == array.shape
            ):
                host_array(parameter, array.dtype, writable=True)[...] = array
                note_change(parameter)
            else:
                replace_values(parameter, paddle.to_tensor(array))

    def decode(self, weight: Tensor) -> Tensor:
        """The values, lying as the codes do."""
        if self.scales is None:
            return weight
        return dequantize(weight, self.scales, width=self.width, starts=self.starts)

    def values(self, weight: Tensor, dtype: Any) -> Tensor:
        decoded = cast(self.decode(weight), dtype)
        return decoded.transpose([1, 0]) if self.is_transposed else decoded

    def look_up(self, weight: Tensor, ids: Tensor) -> Tensor:
        """`values[ids]`, for which only those rows are decoded."""
        flat = ids.flatten()
        if self.is_transposed:
            rows = paddle.gather(self.values(weight, paddle.float32), flat)
        elif self.scales is None:
            rows = _gather(weight, flat)
        else:
            starts = None if self.starts is None else paddle.gather(self.starts, flat)
            scales = paddle.gather(self.scales, flat)
            rows = dequantize(_gather(weight, flat), scales, width=self.width, starts=starts)
        return cast(rows, self.dtype).reshape([*ids.shape, self.shard.shape[1]])


def _gather(table: Tensor, ids: Tensor) -> Tensor:
    if _can_gather(dtype_name(table.dtype), resolve().device):
        return paddle.gather(table, ids)
    return paddle.gather(table.astype("float32"), ids).astype(table.dtype)


@functools.cache
def _can_gather(dtype: str, device: str) -> bool:
    """Ascend cannot gather bytes."""
    return dtype in kernel_dtypes("gather", device)


def encoding_of(weight: Tensor) -> Encoding | None:
    return getattr(weight, ENCODING, None)


class QuantizedMatmuls(Matmuls):
    """The weight is frozen, so it is the second operand of every product."""

    def __init__(self, plain: Matmuls, encoding: Encoding) -> None:
        vars(self).update(vars(plain))
        self._encoding = encoding

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: Tensor | None = None,
    ) -> Tensor:
        encoding = self._encoding
        transpose = transpose_b != encoding.is_transposed
        bias = cast(bias, a.dtype)
        if self.precision != "float32":
            out = super().matmul(a, cast(encoding.decode(b), a.dtype), False, transpose, bias)
            self.forget_operands()  # or the decoded weight would live until backward
            return out
        out = quantized_matmul(
            a, b, encoding.scales, transpose=transpose, width=encoding.width, starts=encoding.starts
        )
        return out if bias is None or 0 in out.shape else out + bias

    def _fused(self, operation: str, x: Tensor, weight: Tensor, transpose: bool) -> Tensor | None:
        if self.dispatcher.implementations[operation] is None:
            return None
        decoded = cast(self._encoding.decode(weight), x.dtype)
        return super()._fused(operation, x, decoded, transpose != self._encoding.is_transposed)
