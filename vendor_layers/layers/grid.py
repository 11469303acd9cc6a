"""MindSpeed's 2-D layers, on a tensor group of `tp_x` by `tp_y` ranks. Axis 0 is the sequence.

Between blocks a rank has `[sequence / x, ..., hidden / y]`. Between a column layer and a row layer
it has `[sequence / y, ..., features / x]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.layers.linear import weight_shape
from vendor_layers.layers.mesh_layer import MeshLayer
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import TENSOR_X, TENSOR_Y
from vendor_layers.mesh.initialization import create_split_parameter, split_over
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import Split, leaves_heads_to_reducer, record_of
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.grid.functional import grid_linear, grid_normalised
from vendor_layers.parallel.tensor.functional import is_even
from vendor_layers.tensors.dtypes import cast, require_local, widened


def _filled_split(axis: str, layout: Layout, may_repeat: bool = False) -> Split:
    """One that leaves every rank features of its own."""

    def fits(shard: Shard) -> bool:
        return 0 not in shard.sizes and (may_repeat or not shard.has_replicas)

    split = split_over(axis, layout)
    if not fits(split.shard):
        most = max(n for n in range(1, split.shard.degree) if fits(Shard(layout, n)))
        name = "tp_x" if axis == TENSOR_X else "tp_y"
        raise UsageError(
            f"{name}={split.shard.degree} would leave a rank none of these {sum(layout.parts)} "
            f"features, or no query head of its own. Use a {name} of at most {most}."
        )
    return split


class _Linear2D(MeshLayer):
    has_linear_weight = True

    def _build(self, inputs: Split, outputs: Split, weight_attr: Any, has_bias: bool) -> None:
        layout = outputs.shard.layout
        self.in_features, self.out_features = layout.shape
        self._gather = ParallelGroup(axis=outputs.axis)
        self._scatter = ParallelGroup(axis=inputs.axis)
        self._even = is_even(inputs.shard) and is_even(outputs.shard)
        self._has_replicas = outputs.shard.has_replicas
        self.weight = create_split_parameter(self, [inputs, outputs], weight_attr)
        self.bias = None
        if has_bias:
            split = split_over(outputs.axis, replace(layout, shape=layout.shape[1:], axis=0))
            self.bias = create_split_parameter(self, [split], nn.initializer.Constant(0.0))

    @untraced
    def forward(self, x: Tensor) -> Tensor:
        self._refuse_if_built_early()
        weight, bias = self._completed(self.weight), self._completed(self.bias)
        groups = self._gather, self._scatter
        return grid_linear(*groups, x, weight, bias, even=self._even, layer=self)

    def _completed(self, parameter: Any) -> Any:
        """Sum the gradients of replicated heads here, unless a GradientReducer will."""
        if parameter is None or not self._has_replicas or leaves_heads_to_reducer(parameter):
            return parameter
        shard = record_of(parameter).splits[-1].shard
        return collectives.copy_to_replicas(parameter, self._gather.comm, shard)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class ColumnParallelLinear2D(_Linear2D):
    """`[sequence / x, ..., in / y]` in, `[sequence / y, ..., out / x]` out.

    The keywords say how x splits the output, as those of `ColumnParallelLinear` do.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = False,
        *,
        granularity: int = 1,
        output_sizes: Sequence[int] | None = None,
        kv_heads: int | None = None,
    ) -> None:
        super().__init__()
        shape, parts = weight_shape(in_features, out_features), tuple(output_sizes or ())
        outputs = _filled_split(TENSOR_X, Layout(shape, 1, parts, granularity, kv_heads), True)
        self._build(_filled_split(TENSOR_Y, Layout(shape, 0)), outputs, weight_attr, has_bias)
        self.output_sizes_per_partition = tuple(b - a for a, b in outputs.shard.ranges)


class RowParallelLinear2D(_Linear2D):
    """`[sequence / y, ..., in / x]` in, `[sequence / x, ..., out / y]` out.

    `granularity` and `kv_heads` must match those of the column layer before it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = False,
        *,
        granularity: int = 1,
        kv_heads: int | None = None,
    ) -> None:
        super().__init__()
        shape = weight_shape(in_features, out_features)
        inputs = _filled_split(TENSOR_X, Layout(shape, 0, (), granularity, kv_heads))
        self._build(inputs, _filled_split(TENSOR_Y, Layout(shape, 1)), weight_attr, has_bias)


class _Norm2D(MeshLayer):
    def __init__(self, hidden_size: int, epsilon: float, has_bias: bool) -> None:
        super().__init__()
        if not epsilon >= 0:
            raise UsageError(f"epsilon must be 0 or more, not {epsilon!r}.")
        self.hidden_size, self.epsilon = whole_number("hidden_size", hidden_size), epsilon
        self._peers = ParallelGroup(axis=TENSOR_Y)
        self.weight = self._vector(1.0)
        self.bias = self._vector(0.0) if has_bias else None

    def _vector(self, value: float) -> Tensor:
        split = _filled_split(TENSOR_Y, Layout((self.hidden_size,), 0))
        return create_split_parameter(self, [split], nn.initializer.Constant(value), [TENSOR_X])

    @untraced
    def _split_norm(self, x: Tensor, centre: bool) -> Tensor:
        require_floats(type(self).__name__, x=x)
        require_local(type(self).__name__, x)
        if list(x.shape[-1:]) != list(self.weight.shape):
            raise UsageError(
                f"This rank normalises {self.weight.shape[0]} of {self.hidden_size} features, but "
                f"the input is {list(x.shape)}. Split it with mpu.scatter_to_2d_parallel_region."
            )
        if 0 in x.shape:
            return zeros_from(x.shape, x, self.weight, self.bias)
        unit = grid_normalised(self._peers, widened(x), self.hidden_size, self.epsilon, centre)
        out = unit * cast(self.weight, unit.dtype)
        return cast(out if self.bias is None else out + cast(self.bias, unit.dtype), x.dtype)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, epsilon={self.epsilon}"


class RMSNorm2D(_Norm2D):
    """Of `[sequence / x, ..., hidden / y]`. The weight's gradient is summed over x at the step."""

    def __init__(self, hidden_size: int, epsilon: float = 1e-6) -> None:
        super().__init__(hidden_size, epsilon, has_bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self._peers.degree == 1:
            self._refuse_if_built_early()
            return ops.rms_norm(x, self.weight, self.epsilon)
        return self._split_norm(x, centre=False)


class LayerNorm2D(_Norm2D):
    """Of `[sequence / x, ..., hidden / y]`. Its gradients are summed over x at the step."""

    def __init__(self, hidden_size: int, epsilon: float = 1e-5, has_bias: bool = True) -> None:
        super().__init__(hidden_size, epsilon, has_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self._peers.degree == 1:
            self._refuse_if_built_early()
            return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
        return self._split_norm(x, centre=True)
