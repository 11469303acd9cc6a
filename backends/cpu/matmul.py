"""Matmuls on tensors' own memory."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.backends.cpu.libraries import Kernels, OneDnn
from vendor_layers.backends.cpu.memory import array_at, empty, refuse_unless_float32
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.tensors import contiguous

# Up to here a product is bound by reading the weight, which oneDNN would first repack.
FEW_ROWS = 16
_UNROUNDED_ROWS = 4  # the layers round for more, and a direct call must give what they do
_LETTERS = (b"N", b"T")
_NO_BFLOAT16 = Refusal(
    "oneDNN finds no bfloat16 instructions on this processor, so the matmul runs in float32",
    "Use a processor with AVX512-BF16 or AMX, or leave matmul_precision at float32.",
)


def _operand(x: Tensor, transposed: bool) -> tuple[Tensor, bool, int]:
    """A tensor with the same values, whether its memory is transposed, and its row stride."""
    rows, columns = x.shape
    if x.is_contiguous():
        return x, transposed, columns
    row_stride, column_stride = x.get_strides()
    if column_stride == 1 and row_stride >= columns:
        return x, transposed, row_stride
    if row_stride == 1 and column_stride >= rows:
        return x, not transposed, column_stride
    return contiguous(x), transposed, columns


class Matmul:
    def __init__(self, onednn: OneDnn, kernels: Kernels | None) -> None:
        self._onednn = onednn
        self._kernels = kernels

    def refusal(self, precision: str) -> Refusal | None:
        usable = precision == "float32" or self._onednn.gemm_bfloat16 is not None
        return None if usable else _NO_BFLOAT16

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        transpose_a: bool,
        transpose_b: bool,
        bias: Tensor | None,
        precision: str,
        total: Tensor | None = None,
    ) -> Tensor | Refusal:
        """With `total`, the product is added to that."""
        rounds = precision == "bfloat16" and self._onednn.gemm_bfloat16 is not None
        wide = [x for x in (a, b) if x.dtype != paddle.bfloat16] if rounds else [a, b]
        if refusal := refuse_unless_float32(*wide, bias, total):
            return refusal
        m, k = a.shape[::-1] if transpose_a else a.shape
        inner, n = b.shape[::-1] if transpose_b else b.shape
        if inner != k or (bias is not None and list(bias.shape) != [n]):
            bias_shape = "" if bias is None else f" and add {list(bias.shape)}"
            raise UsageError(f"Cannot multiply {[m, k]} by {[inner, n]}{bias_shape}.")
        a, transpose_a, stride_a = _operand(a, transpose_a)
        b, transpose_b, stride_b = _operand(b, transpose_b)
        bias = None if bias is None else contiguous(bias)
        out = empty([m, n]) if total is None else total
        is_few = m <= (_UNROUNDED_ROWS if rounds else FEW_ROWS)
        is_streamed = is_few and not transpose_a and len(wide) == 2 and total is None
        if is_streamed and self._kernels is not None:
            pointers = a.data_ptr(), b.data_ptr(), None if bias is None else bias.data_ptr()
            self._kernels.few_rows_matmul(
                *pointers, out.data_ptr(), m, n, k, stride_a, stride_b, transpose_b
            )
            return out
        gemm = self._onednn.gemm
        if rounds and self._onednn.gemm_bfloat16 is not None:
            gemm = self._onednn.gemm_bfloat16
            a, stride_a = self._rounded(a, *((k, m) if transpose_a else (m, k)), stride_a)
            b, stride_b = self._rounded(b, *((n, k) if transpose_b else (k, n)), stride_b)
        if bias is not None:
            rows = array_at(out.data_ptr(), 4 * m * n, np.float32).reshape(m, n)
            rows[:] = array_at(bias.data_ptr(), 4 * n, np.float32)
        letters = _LETTERS[transpose_a], _LETTERS[transpose_b]
        operands = a.data_ptr(), stride_a, b.data_ptr(), stride_b
        kept = float(bias is not None or total is not None)
        status = gemm(*letters, m, n, k, 1.0, *operands, kept, out.data_ptr(), n)
        if status:
            raise BackendError(
                f"oneDNN failed with status {status} on {[m, k]} by {[k, n]}. "
                "Set VENDOR_LAYERS_BACKEND=native to go on without it."
            )
        return out

    def operand(self, x: Tensor) -> Tensor:
        rows, columns = x.shape
        x, is_turned, stride = _operand(x, False)
        if is_turned:
            return self._rounded(x, columns, rows, stride)[0].t()
        return self._rounded(x, rows, columns, stride)[0]

    def _rounded(self, x: Tensor, rows: int, columns: int, stride: int) -> tuple[Tensor, int]:
        """The memory of `x`, which holds `rows` by `columns`, in bfloat16, and its row stride."""
        if x.dtype == paddle.bfloat16:
            return x, stride
        if self._kernels is None:
            upright = x.is_contiguous() or x.get_strides() == [stride, 1]
            return contiguous(x if upright else x.t()).astype(paddle.bfloat16), columns
        out = empty([rows, columns], paddle.bfloat16)
        self._kernels.to_bfloat16(x.data_ptr(), out.data_ptr(), rows, columns, stride)
        return out, columns
