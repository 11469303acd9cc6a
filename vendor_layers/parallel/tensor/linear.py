"""The forward and backward of every linear layer, written once for all backends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.records import has_partial_gradient
from vendor_layers.ops.arguments import require_floats
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import autocast_dtype
from vendor_layers.paddle_internals.autograd import is_recording
from vendor_layers.parallel.tensor.accumulation import Accumulator
from vendor_layers.parallel.tensor.matmuls import Matmuls, require_dtype
from vendor_layers.parallel.tensor.quantized_weight import QuantizedMatmuls, encoding_of
from vendor_layers.resolver import origins
from vendor_layers.tensors.dtypes import cast, dtype_name, require_local
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.rematerialize import RECIPE, recipe_of
from vendor_layers.tensors.views import as_matrix, filled, hollow_view, reshape, take_rows


class LocalLinear(Function):
    """`x @ weight + bias` with no communication. Subclasses add it.

    The constructor checks `x` and `weight`, and settles all that holds for tensors like them. A
    `Binding` then calls a copy for each input.

    Args:
        transposed: The weight is `[out, in]`, as an embedding table is.
        accumulate: Whether fleet's option asks for the weight's gradient to be added in place.
        lengths: Each rank's share of axis 0, under sequence parallel.
    """

    label = "A vendor_layers linear layer"
    twice = True
    layer_name = ""
    checks_order = False
    accumulator: Accumulator | None = None
    hollow_input: Tensor | None = None

    def __init__(
        self,
        matmuls: Matmuls,
        x: Tensor,
        weight: Tensor,
        *,
        transposed: bool = False,
        accumulate: bool = False,
        lengths: Sequence[int] = (),
    ) -> None:
        require_local("A linear layer", x, weight)
        self.encoding = encoding = encoding_of(weight)
        self.matmuls = matmuls if encoding is None else QuantizedMatmuls(matmuls, encoding)
        self.transposed, self.lengths = transposed, lengths
        self._is_on_cpu = matmuls.dispatcher.device == "cpu"
        self.rounds = matmuls.precision != "float32"
        weight_shape = (weight if encoding is None else encoding.shard).shape
        features, width = weight_shape[transposed], weight_shape[not transposed]
        self.input_shape = shape = x.shape
        if not shape or shape[-1] != features:
            raise UsageError(
                f"This rank's weight takes {features} input features, but the input has shape "
                f"{list(shape)}. Check the layer's sizes, and that input_is_parallel says "
                "whether the input is already split."
            )
        self.casts, self.output_dtype = self._dtypes(x, weight)
        self.flattens = len(shape) != 2 and matmuls.needs_matrices
        leading = self.leading_output_shape()
        self.output_shape = [*leading, width]
        self.matrix_shapes = [math.prod(shape[:-1]), features], [math.prod(leading), width]
        # Under sequence parallel, the weight's gradient takes every rank's rows.
        is_empty = 0 in (sum(lengths) if lengths else shape[0], *shape[1:], width)
        if is_recording() and not (weight.stop_gradient or is_empty):
            self.accumulator = Accumulator(matmuls, list(weight_shape), accumulate)
        self.reshape = reshape if 0 in (*shape, *self.output_shape) else operators.reshape

    def _dtypes(self, x: Tensor, weight: Tensor) -> tuple[tuple[Any, ...], Any]:
        """What the input, weight and bias are cast to, and then the output. None is no cast."""
        on_host, wide = self.matmuls.dispatcher.device == "cpu", paddle.float32
        amp_dtype = None if on_host else autocast_dtype()
        if not on_host:
            require_dtype(self.matmuls.dispatcher, amp_dtype or x.dtype)
        if self.encoding is not None:
            require_floats("A linear layer", x=x)
            if not weight.stop_gradient:
                raise UsageError("A quantised weight cannot be trained. Use lora.attach on it.")
            if on_host and x.element_size() == 2:
                return (wide, None, wide), x.dtype
            return () if amp_dtype is None else (amp_dtype, None, None), None
        if amp_dtype is not None and weight.dtype != paddle.float64:
            return (amp_dtype, amp_dtype, None), None
        if x.dtype != weight.dtype:
            raise UsageError(
                f"The input is {dtype_name(x.dtype)} but the weight is {dtype_name(weight.dtype)}. "
                "Cast one of them, or use paddle.amp.auto_cast on an accelerator."
            )
        if on_host and weight.element_size() == 2:  # Paddle has no such CPU kernels
            return (wide, wide, wide), weight.dtype
        return (), None

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        """It saves the input, the weight, the operand of the weight's gradient if that is another
        tensor than the input, and the sources from which to make the input again."""
        x, weight, bias = inputs
        self.bias, self.dtype = bias, x.dtype
        matrix = self.reshape(x, self.matrix_shapes[0]) if self.flattens else x
        rounded = None
        try:
            out, kept = self.product(matrix, weight, bias)
            if self.rounds:
                rounded = self.matmuls.known_operand(matrix if kept is None else kept)
        finally:
            if self.rounds:  # the weight's too: rounding it again costs little beside its memory
                self.matmuls.forget_operands()
        if self.flattens:
            out = self.reshape(out, self.output_shape)
        if not self.needs[1]:  # the input is kept only for the weight's gradient
            return out, (None, weight, None)
        self.leaf = weight if weight.is_leaf else None  # hooks on saved tensors give back a copy
        if hasattr(x, RECIPE) and (kept is None or rounded is None) and (recipe := recipe_of(x)):
            self.make_input = recipe.make
            return out, (None, weight, kept, *recipe.sources)
        if rounded is None:
            return out, (x, weight, kept)
        if self.needs[0]:  # a second-order gradient reaches the input through the weight's
            self.hollow_input = hollow_view(x)
        return out, (None, weight, rounded)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        x, weight, kept, *sources = saved
        # `in` tries identity first, which is far quicker than comparing dtypes.
        grad = grads[0] if grads[0].dtype in (self.dtype,) else cast(grads[0], self.dtype)
        if is_recording():
            if x is None and self.needs[1]:
                x = self.make_input(*sources) if sources else self._widened_input(kept)
            weight = weight if self.encoding is None else self.encoding.values(weight, self.dtype)
            dx, dw, db = self.recorded_gradients(x, weight, grad)
        else:
            if kept is None and self.needs[1]:
                kept = self.make_input(*sources) if sources else x
                kept = self.reshape(kept, self.matrix_shapes[0]) if self.flattens else kept
            if self.flattens:
                grad = self.reshape(grad, self.matrix_shapes[1])
            outer = origins.in_backward_of.set(self.layer_name)
            try:
                dx, dw, db = self.gradients(kept, weight, grad)
            finally:
                origins.in_backward_of.reset(outer)
                if self.rounds:
                    self.matmuls.forget_operands()
            if dx is not None and self.flattens:
                dx = self.reshape(dx, self.input_shape)
        is_ready = db is None or db.dtype in (self.bias.dtype,)
        return dx, dw, db if is_ready else cast(db, self.bias.dtype)

    def _widened_input(self, rounded: Tensor) -> Tensor:
        x = reshape(cast(self.own_rows(rounded), self.dtype), self.input_shape)
        return x if self.hollow_input is None else filled(self.hollow_input, x)

    def own_rows(self, kept: Tensor) -> Tensor:
        """Those that are this rank's input."""
        return kept

    def leading_output_shape(self) -> Sequence[int]:
        return self.input_shape[:-1]

    def product(self, x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor | None]:
        """The output, and what `gradients` wants in place of the input, if anything."""
        return self.matmuls.matmul(x, weight, False, self.transposed, bias), None

    def gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        dx = None
        if self.needs[0]:
            dx = self.matmuls.matmul(grad, weight, False, not self.transposed)
        return dx, *self.parameter_gradients(x, grad)

    def parameter_gradients(self, x: Any, grad: Tensor) -> Saved:
        dw = None
        if self.needs[1]:
            left, right = (grad, x) if self.transposed else (x, grad)
            accumulator, leaf = self.accumulator, self.leaf
            if accumulator is None or leaf is None or not accumulator.add(leaf, left, right):
                dw = self.matmuls.matmul(as_matrix(left), as_matrix(right), True)
        return dw, self.matmuls.column_sums(grad) if self.needs[2] else None

    # Under create_graph=True the gradients are built again from differentiable steps.

    def recorded_gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        dx = dw = db = None
        if self.needs[0]:
            dx = paddle.matmul(grad, weight, transpose_y=not self.transposed)
        if self.needs[1]:
            left, right = (grad, x) if self.transposed else (x, grad)
            dw = paddle.matmul(as_matrix(left), as_matrix(right), transpose_x=True)
        if self.needs[2]:
            db = as_matrix(grad).sum(axis=0)
        return dx, dw, db


class ColumnLinear(LocalLinear):
    """Replicated input; output split along its features."""

    def gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        if not self.needs[0]:
            return None, *self.parameter_gradients(x, grad)
        dx = self.matmuls.start_matmul_reduce(grad, weight, not self.transposed)
        dw, db = self.parameter_gradients(x, grad)
        return dx if isinstance(dx, Tensor) else dx(), dw, db

    def recorded_gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        comm = self.matmuls.comm
        x = None if x is None else collectives.copy_to(x, comm)
        dx, dw, db = super().recorded_gradients(x, weight, grad)
        return None if dx is None else collectives.reduce_from(dx, comm), dw, db


class RowLinear(LocalLinear):
    """Input split along its features; replicated output."""

    def product(self, x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, None]:
        return self.matmuls.matmul_reduce(x, weight, bias), None

    def recorded_gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        shared = collectives.copy_to(grad, self.matmuls.comm)
        dx, dw, _ = super().recorded_gradients(x, weight, shared)
        return dx, dw, as_matrix(grad).sum(axis=0) if self.needs[2] else None


class ColumnSequenceLinear(ColumnLinear):
    """Input split along axis 0 into `lengths`; output whole there, and split along its features."""

    regather = False

    def leading_output_shape(self) -> Sequence[int]:
        return [sum(self.lengths), *self.input_shape[1:-1]]

    def product(self, x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor | None]:
        out, gathered = self.matmuls.all_gather_matmul(x, weight, self.transposed, bias)
        return out, None if self.regather else gathered

    def gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        if self.needs[1] and self.regather:
            x = self.matmuls.comm.all_gather(x, self.matmuls.rows)
        return super().gradients(x, weight, grad)

    def own_rows(self, kept: Tensor) -> Tensor:
        rows, rank = self.matmuls.rows, self.matmuls.comm.rank
        return take_rows(kept, sum(rows[:rank]), sum(rows[: rank + 1]))

    def recorded_gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        comm = self.matmuls.comm
        x = None if x is None else collectives.all_gather_rows(x, comm, self.lengths)
        dx, dw, db = LocalLinear.recorded_gradients(self, x, weight, grad)
        dx = None if dx is None else collectives.reduce_scatter_rows(dx, comm, self.lengths)
        return dx, dw, db


class RowSequenceLinear(RowLinear):
    """Input split along its features; output split along axis 0 into `lengths`.

    Backward gathers the whole output gradient, so the bias gradient comes out complete. Only a
    bias that the user marks `sequence_parallel` gets this rank's part, for hooks to sum.
    """

    def leading_output_shape(self) -> Sequence[int]:
        return [self.lengths[self.matmuls.comm.rank], *self.input_shape[1:-1]]

    def gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        matmuls, dx = self.matmuls, None
        if self.needs[0]:
            dx, whole = matmuls.all_gather_matmul(grad, weight, True)
        else:
            whole = matmuls.comm.all_gather(grad, matmuls.rows)
        dw, db = self.parameter_gradients(x, whole)
        if db is not None and has_partial_gradient(self.bias):
            db = matmuls.column_sums(grad)
        return dx, dw, db

    def recorded_gradients(self, x: Any, weight: Tensor, grad: Tensor) -> Saved:
        comm = self.matmuls.comm
        whole = collectives.all_gather_rows(grad, comm, self.lengths)
        dx, dw, _ = LocalLinear.recorded_gradients(self, x, weight, whole)
        db = as_matrix(grad).sum(axis=0) if self.needs[2] else None
        if db is not None and not has_partial_gradient(self.bias):
            db = collectives.reduce_from(db, comm)
        return dx, dw, db
