"""The layers that hold the weights of a mixture of experts, with their adapters and codes.

Their input is all the tensor group's tokens, and results and gradients among them are partial sums.
So they communicate only to sum the gradient of a parameter that is whole on every tensor rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.layers.mesh_layer import MeshLayer
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import EXPERT, TENSOR
from vendor_layers.mesh.initialization import create_split_parameter, split_over
from vendor_layers.mesh.records import splits_of
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.paddle_internals import parameters
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.parallel.expert.quantized_stack import StackEncoding
from vendor_layers.parallel.expert.steps import as_one_step
from vendor_layers.parallel.tensor import adapters
from vendor_layers.parallel.tensor.adapters import Adapter, adapters_of, weight_shard
from vendor_layers.parallel.tensor.functional import local_linear
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Map

GATE_UP, DOWN = STACKS = ("gate_up_proj", "down_proj")


def _attributes(weight_attr: Any, inputs: int, outputs: int) -> Any:
    """For one of several weights. Paddle would take a stack of matrices for a convolution's."""
    attr = parameters.own_attributes(weight_attr)
    if attr:
        attr.name = None
        attr.initializer = attr.initializer or parameters.default_weight_initializer(
            inputs, outputs
        )
    return attr


def _split_inner(shape: tuple[int, ...], is_gate_up: bool) -> Layout:
    if is_gate_up:
        return Layout(shape, len(shape) - 1, (shape[-1] // 2,) * 2)
    return Layout(shape, len(shape) - 2)


class ExpertPart(MeshLayer):
    applies_adapters = True

    @property
    def model_parallel_group(self) -> Any:
        return self._tensor_peers.group

    def _whole(self, parameter: Tensor) -> Tensor:
        peers = self._tensor_peers
        return collectives.copy_to(parameter, peers.comm) if peers.degree > 1 else parameter

    def _factors(self, down: Tensor, up: Tensor, is_gate_up: bool) -> tuple[Tensor, Tensor]:
        """The one on the side of the inner features is split as the weight is."""
        return (self._whole(down), up) if is_gate_up else (down, self._whole(up))

    def _dropped(self, x: Tensor) -> Tensor:
        return adapters.dropped(self, x, is_split=self._tensor_peers.degree > 1)


class Router(ExpertPart):
    """Scores in float32, from a weight that is `[scores, hidden]` and whole on every rank."""

    def __init__(self, hidden: int, scores: int, weight_attr: Any) -> None:
        super().__init__()
        attr, whole = _attributes(weight_attr, hidden, scores), Layout((scores, hidden))
        self.weight = create_split_parameter(self, [split_over(TENSOR, whole)], attr)

    def forward(self, tokens: Tensor) -> Tensor:
        weight, tokens = self._whole(self.weight), widened(tokens)
        with without_autocast():
            scores = paddle.matmul(tokens, cast(weight, tokens.dtype), transpose_y=True)
            if adapters_of(self):
                factors = adapters.factors(self, weight_shard(self))
                down, up = (cast(self._whole(factor), tokens.dtype) for factor in factors)
                # With no dropout, since all the tensor ranks must choose the same experts.
                scores = scores + tokens @ down @ up
        return scores


class StackedExperts(ExpertPart):
    """This rank's experts, as stacks of `[in, out]` matrices."""

    def __init__(self, count: int, hidden: int, inner: int, weight_attr: Any) -> None:
        super().__init__()
        self.gate_up_proj = self._stack((count, hidden, 2 * inner), True, weight_attr)
        self.down_proj = self._stack((count, inner, hidden), False, weight_attr)

    def _stack(self, shape: tuple[int, int, int], is_gate_up: bool, weight_attr: Any) -> Tensor:
        by_expert = split_over(EXPERT, Layout(shape, 0))
        splits = by_expert, split_over(TENSOR, _split_inner(shape, is_gate_up))
        return create_split_parameter(self, splits, _attributes(weight_attr, *shape[1:]))

    def shard_of(self, stack: str) -> Shard:
        splits = splits_of(getattr(self, stack))
        by_expert, by_feature = (replace(split.shard, over=split.axis) for split in splits)
        return replace(by_expert, further=(by_feature,))

    def forward(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        def both(rows: Tensor, *operands: Any) -> Tensor:
            inner = ops.swiglu(self._product(GATE_UP, rows, counts, *operands[:3]))
            return self._product(DOWN, inner, counts, *operands[3:])

        return as_one_step(both, rows, *self._operands(GATE_UP), *self._operands(DOWN))

    def _adapter(self, stack: str) -> Adapter | None:
        return next((adapter for adapter in adapters_of(self) if adapter.stack == stack), None)

    def _operands(self, stack: str) -> tuple[Tensor | None, ...]:
        """The weight, and the two factors."""
        if (adapter := self._adapter(stack)) is None:
            return getattr(self, stack), None, None
        down, up = getattr(self, adapter.down), getattr(self, adapter.up)
        return getattr(self, stack), *self._factors(down, up, stack == GATE_UP)

    def _product(self, stack: str, x: Tensor, counts: Sequence[int], *operands: Any) -> Tensor:
        weight, down, up = operands
        if isinstance(encoding := encoding_of(getattr(self, stack)), StackEncoding):
            out = encoding.product(x, getattr(self, stack), counts)
        else:
            out = ops.grouped_matmul(x, weight, counts)
        if (adapter := self._adapter(stack)) is None:
            return out
        if not any(counts):
            return zeros_from(out.shape, out, down, up)
        narrow = ops.grouped_matmul(cast(self._dropped(x), down.dtype), down, counts)
        narrow = cast(widened(narrow) * adapter.scale, up.dtype)
        return adapters.with_change(out, ops.grouped_matmul(narrow, up, counts))


class ExpertLinear(ExpertPart):
    """A product with this rank's shard of one matrix."""

    has_linear_weight = True

    def __init__(self, shape: tuple[int, int], is_gate_up: bool, weight_attr: Any) -> None:
        super().__init__()
        self._is_gate_up, split = is_gate_up, split_over(TENSOR, _split_inner(shape, is_gate_up))
        self.weight = create_split_parameter(self, [split], _attributes(weight_attr, *shape))

    def forward(self, x: Tensor) -> Tensor:
        out = local_linear(self._tensor_peers.dispatcher, x, self.weight, None, layer=self)
        if not adapters_of(self):
            return out
        down, up = self._factors(*adapters.factors(self, weight_shard(self)), self._is_gate_up)
        return adapters.with_change(out, adapters.through_factors(self._dropped(x), down, up))


class SharedExpert(MeshLayer):
    """It runs in two `halves`: while the tokens travel to their experts, and while they return."""

    def __init__(self, hidden: int, inner: int, weight_attr: Any) -> None:
        super().__init__()
        self.gate_up_proj = ExpertLinear((hidden, 2 * inner), True, weight_attr)
        self.down_proj = ExpertLinear((inner, hidden), False, weight_attr)

    @property
    def halves(self) -> tuple[Map, Map]:
        return lambda tokens: ops.swiglu(self.gate_up_proj(tokens)), self.down_proj
