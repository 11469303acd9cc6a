"""`ops.grouped_matmul`: each group's product is written straight into its place in the result."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backends.cpu.functions import dense
from vendor_layers.backends.cpu.libraries import Kernels, OneDnn, note_gemm
from vendor_layers.backends.cpu.memory import empty
from vendor_layers.errors import BackendError
from vendor_layers.tensors import Function, Saved

_FEW_ROWS = 4  # up to here a product is bound by reading the weight, which oneDNN would repack


def _at(x: Tensor, element: int) -> int:
    return x.data_ptr() + element * x.element_size()


class GroupedMatmul(Function):
    label = "ops.grouped_matmul"

    def __init__(
        self, onednn: OneDnn, kernels: Kernels, sizes: Sequence[int], precision: str
    ) -> None:
        self._kernels = kernels
        self._rounds = precision == "bfloat16" and onednn.gemm_bfloat16 is not None
        self._gemm: Any = onednn.gemm_bfloat16 if self._rounds else onednn.gemm
        self._runs = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x, weight = map(self._operand, inputs)
        self._shape = weight.shape
        saved = x if self.needs[1] else None, weight if self.needs[0] else None
        return self._rows_times_matrices(x, weight, transposed=False), saved

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        (x, weight), grad = saved, self._operand(grads[0])
        return (
            self._rows_times_matrices(grad, weight, transposed=True) if self.needs[0] else None,
            self._weight_gradient(x, grad) if self.needs[1] else None,
        )

    def _operand(self, x: Tensor) -> Tensor:
        x = dense(x)
        if not self._rounds:
            return x
        out, width = empty(x.shape, paddle.bfloat16), x.shape[-1]
        rows = math.prod(x.shape[:-1])
        self._kernels.to_bfloat16(x.data_ptr(), out.data_ptr(), rows, width, width)
        return out

    def _rows_times_matrices(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        _, inner, outer = self._shape
        k, n = (outer, inner) if transposed else (inner, outer)
        out = empty([x.shape[0], n])
        for group, (start, rows) in enumerate(self._runs):
            a, b, c = _at(x, start * k), _at(weight, group * k * n), _at(out, start * n)
            if 0 < rows <= _FEW_ROWS and not self._rounds:
                self._kernels.few_rows_matmul(a, b, None, c, rows, n, k, k, outer, transposed)
            elif rows:
                self._multiply(b"N", b"T" if transposed else b"N", rows, n, k, a, k, b, outer, c)
        return out

    def _weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        _, m, n = self._shape
        out = empty(self._shape)
        for group, (start, rows) in enumerate(self._runs):
            c = _at(out, group * m * n)
            if rows:
                a, b = _at(x, start * m), _at(grad, start * n)
                self._multiply(b"T", b"N", m, n, rows, a, m, b, n, c)
            else:
                ctypes.memset(c, 0, 4 * m * n)
        return out

    def _multiply(self, of_a: bytes, of_b: bytes, m: int, n: int, k: int, *places: int) -> None:
        """`places` are the address and row stride of each operand, and the result's address."""
        note_gemm()
        if status := self._gemm(of_a, of_b, m, n, k, 1.0, *places[:4], 0.0, places[4], n):
            raise BackendError(
                f"oneDNN failed with status {status} on {[m, k]} by {[k, n]}. "
                "Set VENDOR_LAYERS_BACKEND=native to go on without it."
            )
