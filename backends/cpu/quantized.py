"""Products with quantised weights. At most a panel of one is ever held in float32."""

from __future__ import annotations

import functools

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.backends.cpu.functions import address, dense, integers
from vendor_layers.backends.cpu.libraries import Kernels, OneDnn, note_gemm
from vendor_layers.backends.cpu.matmul import FEW_ROWS
from vendor_layers.backends.cpu.memory import NOT_ON_HOST, empty, is_on_host, refuse_unless_float32
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.tensors import Mapping
from vendor_layers.toolkit import NF4_LEVELS

KINDS, FLOAT32_KIND = {paddle.bfloat16: 0, paddle.int8: 1, paddle.uint8: 2}, 3
_LEVELS = NF4_LEVELS.tobytes()


def panel_values(rows: int, width: int) -> int:
    """How many `coded_panels` in kernels/quantized.h decodes at a time."""
    return width * min(rows, max(256, (1 << 21) // width))


def refuse_weight(codes: Tensor, scales: Tensor | None, starts: Tensor | None) -> Refusal | None:
    if not has_value(codes):
        raise UsageError("A quantised weight has no values yet. Load or initialise the model.")
    if not (is_on_host(codes) and (starts is None or is_on_host(starts))):
        return NOT_ON_HOST
    return refuse_unless_float32(scales)


class QuantizedOperand:
    def __init__(
        self,
        kernels: Kernels,
        codes: Tensor,
        scales: Tensor | None,
        width: int,
        starts: Tensor | None,
    ) -> None:
        self._kernels = kernels
        self._tensors = codes, scales, starts = dense(codes), dense(scales), dense(starts)
        self._rows, held = codes.shape
        self._width, self._is_half = width, scales is None
        blocks = 0 if scales is None else scales.shape[1]
        # In the order of `struct coded_shape` in kernels/quantized.h.
        shape = integers([KINDS[codes.dtype], self._rows, width, held << self._is_half, blocks])
        self._arguments = codes.data_ptr(), address(scales), _LEVELS, address(starts), shape

    def decoded(self) -> Tensor:
        out = empty([self._rows, self._width])
        self._kernels.decode(*self._arguments, out.data_ptr(), 0, self._rows)
        return out

    def times(self, onednn: OneDnn, transpose: bool, x: Tensor) -> Tensor:
        there = functools.partial(self._product, onednn, transpose)
        if x.stop_gradient or not paddle.is_grad_enabled():
            return there(x)
        return Mapping(there, functools.partial(self._product, onednn, not transpose))(x)

    def _product(self, onednn: OneDnn, transpose: bool, x: Tensor) -> Tensor:
        x, tokens = dense(x), x.shape[0]
        out = empty([tokens, self._rows if transpose else self._width])
        if tokens > FEW_ROWS or not (transpose or self._is_half):
            self._by_panels(onednn, transpose, x, out)
        elif transpose:
            self._kernels.coded_dot(*self._arguments, x.data_ptr(), out.data_ptr(), tokens)
        else:
            codes, *_, shape = self._arguments
            self._kernels.half_rows_matmul(codes, shape, x.data_ptr(), out.data_ptr(), tokens)
        return out

    def _by_panels(self, onednn: OneDnn, transpose: bool, x: Tensor, out: Tensor) -> None:
        panel = empty([panel_values(self._rows, self._width)])
        note_gemm()
        operands = x.data_ptr(), out.data_ptr(), x.shape[0], transpose, panel.data_ptr()
        self._kernels.coded_panels(*self._arguments, *operands, onednn.gemm_address)
