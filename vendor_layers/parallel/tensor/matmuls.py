"""2-D products and their collectives: the backend's if it takes the call, else portable ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.comm import Communicator
from vendor_layers.comm.base import Pending
from vendor_layers.core.precision import current_precision
from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals import operators
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.tensors import dtypes
from vendor_layers.tensors.dtypes import dtype_name, lacks_dtype
from vendor_layers.tensors.views import as_matrix

_FEW_ROWS = 4  # for which rounding a weight would take longer than the product
_UNEVEN = Refusal(
    "the ranks' shards are uneven or empty, and a fused collective needs equal ones",
    "Choose feature counts and sequence lengths that the degree divides.",
)
_NO_BFLOAT16 = Refusal(
    "Paddle has no bfloat16 matmul on the CPU, so it runs in float32",
    "Use the cpu backend, on a processor with bfloat16 instructions.",
)
_NOT_ON_THE_DEVICE = Refusal(
    "this device has no bfloat16 matmul, so it runs in float32", "Use auto_cast in float16."
)
_NO_EPILOGUE = Refusal(
    "this device has no fused matmul and bias, so the bias is added separately",
    "Leave fuse_matmul_bias off here.",
)


def _lacks(dispatcher: Dispatcher, dtype: str) -> bool:
    return lacks_dtype(dtype, dispatcher.device) and "matmul" not in dispatcher.kernels


def require_dtype(dispatcher: Dispatcher, dtype: object) -> None:
    """Paddle would copy every operand to the host, or raise at a later operator."""
    if _lacks(dispatcher, name := dtype_name(dtype)):
        other = "float32" if _lacks(dispatcher, "float16") else "float16 or float32"
        raise UnsupportedError(
            f"This {dispatcher.device} cannot compute in {name}: Paddle has no such matmul for it. "
            f"Use {other}, for the weights and in auto_cast."
        )


def _place_of(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.shape, *x.get_strides()


class Matmuls:
    """A layer's products in forward and backward, at the precision of forward.

    Attributes:
        fusable: Whether every rank has the same, non-empty shapes.
        needs_matrices: Whether operands must be 2-D. Paddle's own matmul takes more axes.
        rows: Each rank's length along axis 0 of a sequence-parallel operand.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        comm: Communicator | None = None,
        fusable: bool = True,
        fuse_bias: bool = False,
        lengths: Sequence[int] = (),
        rows_per_step: int = 1,
    ) -> None:
        self.dispatcher = dispatcher
        self.comm = cast(Communicator, comm)  # None where nothing is communicated
        self.fusable = fusable
        self.fuse_bias = fuse_bias
        self.precision = current_precision()
        self.needs_matrices = dispatcher.has_matmuls or fuse_bias or not fusable
        self.rows = [n * rows_per_step for n in lengths] if self.needs_matrices else lengths
        if self.precision != "float32" and (
            refusal := dispatcher.backend.precision_refusal(self.precision)
            or (_lacks(dispatcher, self.precision) and _NOT_ON_THE_DEVICE)
        ):
            dispatcher.fallbacks.record("matmul_precision", refusal)
            self.precision = "float32"
        self._kernel = dispatcher.kernels.get("matmul")
        self._reduction = "matmul_reduce_scatter" if lengths else "matmul_all_reduce"
        self._fuses_reduction = dispatcher.implementations[self._reduction] is not None
        self._rounded: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def operand(self, x: Tensor) -> Tensor:
        """`x` as the matmul takes it. It is rounded once until `forget_operands`.

        That must end each call: `set_value` leaves no trace, so a longer-lived copy could be stale.
        """
        if self.precision == "float32" or x.dtype != paddle.float32:
            return x
        if (pair := self._rounded.get(key := _place_of(x))) is None:
            if (rounded := self._rounding(x)) is None:
                return x
            self._rounded[key] = pair = x.detach(), rounded  # the first keeps the address
        return pair[1]

    def _rounding(self, x: Tensor) -> Tensor | None:
        if self.dispatcher.implementations["matmul_operand"] is not None:
            return self.dispatcher.attempt("matmul_operand", x, self.precision)
        is_portable = self._kernel is None and not x.place.is_cpu_place()
        return x.astype(self.precision) if is_portable else None

    def known_operand(self, x: Tensor) -> Tensor | None:
        """The rounding of `x`, if a product has made one."""
        pair = self._rounded.get(_place_of(x))
        return None if pair is None else pair[1]

    def forget_operands(self, but: Tensor | None = None) -> None:
        if self._rounded:
            kept = None if but is None else but.data_ptr()
            self._rounded = {key: pair for key, pair in self._rounded.items() if key[0] == kept}

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: Tensor | None = None,
    ) -> Tensor:
        dispatcher = self.dispatcher
        if not self.fusable and (0 in a.shape or 0 in b.shape):
            out = paddle.zeros([a.shape[transpose_a], b.shape[not transpose_b]], a.dtype)
            return out if bias is None or 0 in out.shape else out + bias
        operands = a, b
        if self.precision != "float32" and (transpose_a or a.shape[0] > _FEW_ROWS):
            operands = self.operand(a), self.operand(b)
        if self._kernel is not None:
            out = self._kernel(*operands, transpose_a, transpose_b, bias, self.precision)
            if out is not None and not isinstance(out, Refusal):
                dispatcher.calls["matmul"] += 1
                return out
            dispatcher.refused("matmul", out)
        elif isinstance(missing := dispatcher.implementations["matmul"], Refusal):
            dispatcher.refused("matmul", missing)
        # One of the two may be the rounding that a layer has kept in place of its input.
        if self.precision == "bfloat16" and paddle.float32 in (a.dtype, b.dtype):
            if not a.place.is_cpu_place():
                a, b = (dtypes.cast(x, paddle.bfloat16) for x in operands)
                out = operators.matmul(a, b, transpose_a, transpose_b).astype("float32")
                return out if bias is None else operators.add(out, bias)
            dispatcher.fallbacks.record("matmul_precision", _NO_BFLOAT16)
            a, b = dtypes.widened(a), dtypes.widened(b)
        if bias is not None and self.fuse_bias:
            if dispatcher.implementations["fused_matmul_bias"] is None:
                dispatcher.fallbacks.record("fused_matmul_bias", _NO_EPILOGUE)
            elif (out := dispatcher.attempt("fused_matmul_bias", a, b, bias)) is not None:
                return out
        out = operators.matmul(a, b, transpose_a, transpose_b)
        return out if bias is None else operators.add(out, bias)

    def column_sums(self, x: Tensor) -> Tensor:
        """The sum over all axes but the last."""
        if 0 in (shape := x.shape):
            return paddle.zeros([shape[-1]], x.dtype)
        if self.dispatcher.device == "cpu" and x.dtype in (paddle.float32,):
            # Paddle's CPU sum over rows is many times slower than a product with ones.
            x = x if len(shape) == 2 else as_matrix(x)
            return operators.matmul(paddle.ones([x.shape[0]], x.dtype), x, False, False)
        if len(shape) == 1:
            return x.clone()
        return operators.sum_over(x, list(range(len(shape) - 1)), None, False)

    def _fused(self, operation: str, x: Tensor, weight: Tensor, transpose: bool) -> Tensor | None:
        if self.dispatcher.implementations[operation] is None:
            return None
        if not self.fusable:
            self.dispatcher.decline(operation, _UNEVEN)
            return None
        return self.dispatcher.attempt(operation, x, weight, transpose, self.comm)

    def all_gather_matmul(
        self, x: Tensor, weight: Tensor, transpose: bool, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        fused = self._fused("all_gather_matmul", x, weight, transpose)
        if fused is not None:
            return (fused[0] if bias is None else operators.add(fused[0], bias)), fused[1]
        gathered = self.comm.all_gather(x, self.rows)
        return self.matmul(gathered, weight, False, transpose, bias), gathered

    def matmul_reduce(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The sum of the ranks' products plus one bias; scattered by `rows`, if there are any."""
        out = self._fused(self._reduction, x, weight, False) if self._fuses_reduction else None
        if out is None:
            once = None
            if self.fuse_bias or self.comm.on_host:  # the matmul adds it for next to nothing
                once, bias = (bias if self.comm.rank == 0 else None), None
            partial = self.matmul(x, weight, bias=once)
            if self.rows:
                out = self.comm.reduce_scatter(partial, self.rows)
            else:
                out = self.comm.all_reduce(partial, overwrite=True)
        return out if bias is None or 0 in out.shape else operators.add(out, bias)

    def start_matmul_reduce(self, x: Tensor, weight: Tensor, transpose: bool) -> Tensor | Pending:
        """As `matmul_reduce`, but a device's collective runs while the caller does other work."""
        out = self._fused(self._reduction, x, weight, transpose) if self._fuses_reduction else None
        if out is not None:
            return out
        partial = self.matmul(x, weight, False, transpose)
        if self.rows:
            return self.comm.start_reduce_scatter(partial, self.rows)
        if self.comm.on_host:
            return self.comm.all_reduce(partial, overwrite=True)
        return self.comm.start_all_reduce(partial)
