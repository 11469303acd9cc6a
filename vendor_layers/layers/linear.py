"""The dense, column-parallel and row-parallel linear layers. Weights are `[in, out]`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.layers.base import ParallelLayer, takes_paddles_operator
from vendor_layers.mesh import collectives
from vendor_layers.mesh.initialization import weight_attributes
from vendor_layers.mesh.random import weight_stream
from vendor_layers.mesh.records import has_partial_gradient, leaves_heads_to_reducer, shard_of
from vendor_layers.paddle_internals import layers as paddle_layers
from vendor_layers.paddle_internals.fleet import tensor_option
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.binding import Binding
from vendor_layers.parallel.tensor.functional import bind_column, bind_local, bind_row, is_even
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import require_local


class Linear(nn.Linear):
    """`paddle.nn.Linear` on the backend's matmul. Static graphs get Paddle's own operators."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
    ) -> None:
        dispatcher = resolve()  # first, since it may move Paddle to another device
        weight_attr = weight_attributes(weight_attr)
        with weight_stream():
            super().__init__(in_features, out_features, weight_attr, bias_attr, name)
        self._dispatcher, self._binding = dispatcher, Binding()

    def forward(self, input: Tensor) -> Tensor:
        if takes_paddles_operator(self):
            return nn.functional.linear(input, self.weight, self.bias)
        return self._binding.run(bind_local, self._dispatcher, input, self.weight, self.bias, self)


class _SplitLinear(ParallelLayer):
    def _build(self, layout: Layout, weight_attr: Any, has_bias: Any, fuse_bias: bool) -> None:
        self.in_features, self.out_features = layout.shape
        self._shard = shard = Shard(layout, self.world_size, self.rank)
        if layout.kv_heads and (0 in shard.sizes or (layout.axis == 0 and shard.has_replicas)):
            raise UsageError(
                f"{self.world_size} ranks are too many for kv_heads={layout.kv_heads} with these "
                "sizes: some rank would have no query head of its own. Use a lower degree."
            )
        self._even, self._binding = is_even(shard), Binding()
        self._weight_attr = weight_attr
        self.weight = self._new_parameter(layout, weight_attr)
        self.bias = None
        if has_bias:
            bias = Layout(layout.shape[1:])
            if layout.axis == 1:
                bias = Layout(bias.shape, 0, layout.parts, layout.granularity, layout.kv_heads)
            self.bias = self._new_parameter(bias, nn.initializer.Constant(0.0), is_bias=True)
        self.linear = nn.functional.linear
        self.fuse_matmul_bias = fuse_bias
        # Backward always overlaps its collective and there is no identity operator to skip, so
        # the first two are satisfied whatever they say.
        self.mp_async_allreduce = self.is_mp and tensor_option("mp_async_allreduce")
        self.mp_skip_c_identity = self.mp_async_allreduce and tensor_option("mp_skip_c_identity")
        self.mp_fused_linear_param_grad_add = self.mp_async_allreduce and tensor_option(
            "mp_fused_linear_param_grad_add"
        )

    def _dense(self, x: Tensor, expects_shards: bool) -> Tensor:
        if takes_paddles_operator(self):
            return nn.functional.linear(x, self.weight, self.bias)
        self._check_alone(expects_shards)
        return self._binding.run(
            bind_local,
            self._peers.dispatcher,
            x,
            self.weight,
            self.bias,
            fuse_bias=self.fuse_matmul_bias,
            layer=self,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self.rank}/{self.world_size}, backend={self._peers.dispatcher.backend.name}"
        )


def weight_shape(in_features: int, out_features: int) -> tuple[int, int]:
    return whole_number("in_features", in_features), whole_number("out_features", out_features)


class ColumnLayer(_SplitLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool | None = None,
        gather_output: bool = True,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        granularity: int = 1,
        output_sizes: Sequence[int] | None = None,
        kv_heads: int | None = None,
    ) -> None:
        self._join(mp_group, name)
        if not isinstance(output_sizes, Iterable | None):
            raise UsageError(f"output_sizes must be a sequence of sizes, not {output_sizes!r}.")
        parts = () if output_sizes is None else tuple(output_sizes)
        layout = Layout(weight_shape(in_features, out_features), 1, parts, granularity, kv_heads)
        self._build(layout, weight_attr, has_bias, fuse_matmul_bias)
        self.gather_output = gather_output
        self.output_size_per_partition = self._shard.shape[1]
        self.output_sizes_per_partition = tuple(stop - start for start, stop in self._shard.ranges)

    def _column(self, x: Tensor, lengths: tuple[int, ...] = (), regather: bool = False) -> Tensor:
        weight, bias = self.weight, self.bias
        if self._shard.has_replicas:
            weight, bias = self._completed(weight), self._completed(bias)
        out = self._binding.run(
            bind_column,
            self._peers.dispatcher,
            x,
            weight,
            bias,
            peers=self._peers,
            lengths=lengths,
            even=self._even,
            fuse_bias=self.fuse_matmul_bias,
            accumulate=self.mp_fused_linear_param_grad_add,
            regather=regather,
            layer=self,
        )
        if self.gather_output:
            return collectives.gather_features(out, self._peers.comm, self._shard)
        return out

    _untraced_column = untraced(_column)

    def _completed(self, parameter: Any) -> Any:
        """Sum the gradients of replicated heads here, unless a GradientReducer will."""
        if parameter is None or parameter.stop_gradient or leaves_heads_to_reducer(parameter):
            return parameter
        return collectives.copy_to_replicas(parameter, self._peers.comm, shard_of(parameter))


class RowLayer(_SplitLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        input_is_parallel: bool = False,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        granularity: int = 1,
        kv_heads: int | None = None,
    ) -> None:
        self._join(mp_group, name)
        layout = Layout(weight_shape(in_features, out_features), 0, (), granularity, kv_heads)
        self._build(layout, weight_attr, has_bias, fuse_matmul_bias)
        self.input_is_parallel = input_is_parallel
        self.input_size_per_partition = self._shard.shape[0]

    @untraced
    def _row(self, x: Tensor, sequence_parallel: bool) -> Tensor:
        if not self.input_is_parallel:
            require_local("A linear layer", x)
            if x.ndim == 0 or x.shape[-1] != self.in_features:
                raise UsageError(
                    f"The layer takes {self.in_features} input features, but the input has shape "
                    f"{list(x.shape)}. If it is already split, pass input_is_parallel=True."
                )
            x = collectives.scatter_features(x, self._peers.comm, self._shard)
        weight, bias = self.weight, self.bias
        return self._binding.run(
            bind_row,
            self._peers.dispatcher,
            x,
            weight,
            bias,
            peers=self._peers,
            is_bias_marked=sequence_parallel and bias is not None and has_partial_gradient(bias),
            sequence_parallel=sequence_parallel,
            even=self._even,
            fuse_bias=self.fuse_matmul_bias,
            layer=self,
        )


class ColumnParallelLinear(ColumnLayer, paddle_layers.ColumnParallelLinear):
    """A linear layer whose output features are split over the tensor group.

    The input is replicated. The output is replicated if `gather_output`, else this rank's features.

    Args:
        granularity: Split in whole units of this many features, such as a head's width.
        output_sizes: The sizes of a fused weight's parts, each split on its own. The attribute
            `output_sizes_per_partition` gives this rank's.
        kv_heads: Keep query heads with their key-value head, and replicate that head where there
            are more ranks than heads. Set `granularity` to the head width.
    """

    def forward(self, x: Tensor) -> Tensor:
        return self._untraced_column(x) if self.is_mp else self._dense(x, not self.gather_output)


class RowParallelLinear(RowLayer, paddle_layers.RowParallelLinear):
    """A linear layer whose input features are split over the tensor group.

    The input is this rank's features if `input_is_parallel`, else replicated. The output is
    replicated. `granularity` and `kv_heads` must match those of the column layer before it.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.is_mp:
            return self._row(x, sequence_parallel=False)
        return self._dense(x, self.input_is_parallel)
