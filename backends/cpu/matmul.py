"""Matmuls on tensors' own memory."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import Backend, Refusal
from vendor_layers.backends.cpu.libraries import Kernels, OneDnn, after_kernel, listener, note_gemm
from vendor_layers.backends.cpu.memory import (
    FLOAT32,
    NO_OTHER_DEVICE,
    WRITABLE,
    empty,
    memory_at,
    refuse_unless_float32,
)
from vendor_layers.backends.cpu.update import NOT_CONTIGUOUS
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.tensors import contiguous

# Up to here a product is bound by reading the weight, which oneDNN would first repack.
FEW_ROWS = 16  # FEW_TOKENS in kernels/matmul.h must be no less
_UNROUNDED_ROWS = 4  # the layers round for more, and a direct call must give what they do
_USUAL = (FLOAT32,)  # `in` tries identity first, which is far quicker than comparing dtypes
_LETTERS = (b"N", b"T")
NO_BFLOAT16 = Refusal(
    "oneDNN finds no bfloat16 instructions on this processor, so the matmul runs in float32",
    "Use a processor with AVX512-BF16 or AMX, or leave matmul_precision at float32.",
)


def _strided(x: Tensor, transposed: bool) -> tuple[Tensor, bool, int]:
    """A tensor with the same values, whether its memory is transposed, and its row stride."""
    rows, columns = x.shape
    row_stride, column_stride = x.get_strides()
    if column_stride == 1 and row_stride >= columns:
        return x, transposed, row_stride
    if row_stride == 1 and column_stride >= rows:
        return x, not transposed, column_stride
    return contiguous(x), transposed, columns


class MatmulBackend(Backend):
    """The part of the CPU backend that multiplies. `use` gives it the libraries."""

    def use(self, onednn: OneDnn, kernels: Kernels | None) -> None:
        self._onednn, self._matmul_kernels = onednn, kernels
        self._few_rows = None if kernels is None else kernels.unwatched("few_rows_matmul")

    def matmul(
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
        for x in (*wide, bias, total):
            is_usual = x is None or (x.dtype in _USUAL and NO_OTHER_DEVICE and has_value(x))
            if not is_usual and (refusal := refuse_unless_float32(x)):
                return refusal
        m, k = a.shape[::-1] if transpose_a else a.shape
        inner, n = b.shape[::-1] if transpose_b else b.shape
        if inner != k or (bias is not None and list(bias.shape) != [n]):
            bias_shape = "" if bias is None else f" and add {list(bias.shape)}"
            raise UsageError(f"Cannot multiply {[m, k]} by {[inner, n]}{bias_shape}.")
        stride_a, stride_b = a.shape[1], b.shape[1]
        if not a.is_contiguous():
            a, transpose_a, stride_a = _strided(a, transpose_a)
        if not b.is_contiguous():
            b, transpose_b, stride_b = _strided(b, transpose_b)
        if bias is not None and not bias.is_contiguous():
            bias = contiguous(bias)
        out = empty([m, n]) if total is None else total
        listen = listener.get()
        is_few = m <= (_UNROUNDED_ROWS if rounds else FEW_ROWS)
        if is_few and not transpose_a and len(wide) == 2 and total is None and self._few_rows:
            pointers = a.data_ptr(), b.data_ptr(), None if bias is None else bias.data_ptr()
            arguments = *pointers, out.data_ptr(), m, n, k, stride_a, stride_b, transpose_b
            if (status := self._few_rows(*arguments)) or listen:
                after_kernel("few_rows_matmul", status, self._few_rows, arguments)
            return out
        if listen is not None:
            note_gemm()
        gemm = self._onednn.gemm
        if rounds and self._onednn.gemm_bfloat16 is not None:
            gemm = self._onednn.gemm_bfloat16
            a, stride_a = self._rounded(a, *((k, m) if transpose_a else (m, k)), stride_a)
            b, stride_b = self._rounded(b, *((n, k) if transpose_b else (k, n)), stride_b)
        if bias is not None:
            rows = np.frombuffer(memory_at(out.data_ptr(), 4 * m * n, WRITABLE), np.float32)
            row = np.frombuffer(memory_at(bias.data_ptr(), 4 * n, WRITABLE), np.float32)
            rows.reshape(m, n)[:] = row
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

    def accumulate_weight_gradient(
        self, x: Tensor, grad: Tensor, total: Tensor
    ) -> Tensor | Refusal:
        if not total.is_contiguous() or total.shape != [x.shape[1], grad.shape[1]]:
            return NOT_CONTIGUOUS
        precision = "bfloat16" if grad.dtype == paddle.bfloat16 else "float32"
        if min(total.shape) > 1:
            return MatmulBackend.matmul(self, x, grad, True, False, None, precision, total)
        # oneDNN adds a vector's terms to the total one by one, and each rounds at its size.
        product = MatmulBackend.matmul(self, x, grad, True, False, None, precision)
        if isinstance(product, Refusal):
            return product
        return refuse_unless_float32(total) or total.detach().add_(product)

    def matmul_operand(self, x: Tensor, precision: str) -> Tensor | Refusal:
        if refusal := refuse_unless_float32(x):
            return refusal
        rows, columns = x.shape
        x, is_turned, stride = (x, False, columns) if x.is_contiguous() else _strided(x, False)
        if is_turned:
            return self._rounded(x, columns, rows, stride)[0].t()
        return self._rounded(x, rows, columns, stride)[0]

    def _rounded(self, x: Tensor, rows: int, columns: int, stride: int) -> tuple[Tensor, int]:
        """The memory of `x`, which holds `rows` by `columns`, in bfloat16, and its row stride."""
        if x.dtype == paddle.bfloat16:
            return x, stride
        if self._matmul_kernels is None:
            upright = x.is_contiguous() or x.get_strides() == [stride, 1]
            return contiguous(x if upright else x.t()).astype(paddle.bfloat16), columns
        out = empty([rows, columns], paddle.bfloat16)
        self._matmul_kernels.to_bfloat16(x.data_ptr(), out.data_ptr(), rows, columns, stride)
        return out, columns
