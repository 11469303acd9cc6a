"""A mixture of SwiGLU experts. Its parameters have the names of Hugging Face's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.core.layout import Layout, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.layers.mesh_layer import MeshLayer
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import EXPERT, TENSOR, TENSOR_X, TENSOR_Y
from vendor_layers.mesh.initialization import create_split_parameter, split_over
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.paddle_internals import parameters
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.expert import regions
from vendor_layers.parallel.expert.dispatch import through_experts
from vendor_layers.parallel.expert.routing import Routes, balance_loss, route
from vendor_layers.parallel.tensor.functional import local_linear
from vendor_layers.tensors.dtypes import cast, require_local, widened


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


class _Gate(MeshLayer):
    """Scores in float32, from a weight that is `[scores, hidden]` and whole on every rank."""

    def __init__(self, hidden: int, scores: int, weight_attr: Any) -> None:
        super().__init__()
        self._peers = ParallelGroup()
        attr, whole = _attributes(weight_attr, hidden, scores), Layout((scores, hidden))
        self.weight = create_split_parameter(self, [split_over(TENSOR, whole)], attr)

    def forward(self, tokens: Tensor) -> Tensor:
        weight = self.weight
        if self._peers.degree > 1:
            weight = collectives.copy_to(weight, self._peers.comm)
        tokens = widened(tokens)
        if tokens.shape[0] == 0:
            return zeros_from([0, weight.shape[0]], tokens, weight)
        with without_autocast():
            return paddle.matmul(tokens, cast(weight, tokens.dtype), transpose_y=True)


class _Experts(MeshLayer):
    """This rank's experts, as stacks of `[in, out]` matrices."""

    def __init__(self, count: int, hidden: int, inner: int, weight_attr: Any) -> None:
        super().__init__()
        self.gate_up_proj = self._stack((count, hidden, 2 * inner), True, weight_attr)
        self.down_proj = self._stack((count, inner, hidden), False, weight_attr)

    def _stack(self, shape: tuple[int, int, int], is_gate_up: bool, weight_attr: Any) -> Tensor:
        by_expert = split_over(EXPERT, Layout(shape, 0))
        splits = by_expert, split_over(TENSOR, _split_inner(shape, is_gate_up))
        return create_split_parameter(self, splits, _attributes(weight_attr, *shape[1:]))

    def forward(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        inner = ops.swiglu(ops.grouped_matmul(rows, self.gate_up_proj, counts))
        return ops.grouped_matmul(inner, self.down_proj, counts)


class _Projection(MeshLayer):
    """A product with this rank's shard, and no communication."""

    has_linear_weight = True

    def __init__(self, shape: tuple[int, int], is_gate_up: bool, weight_attr: Any) -> None:
        super().__init__()
        self._dispatcher = ParallelGroup().dispatcher
        split = split_over(TENSOR, _split_inner(shape, is_gate_up))
        self.weight = create_split_parameter(self, [split], _attributes(weight_attr, *shape))

    def forward(self, x: Tensor) -> Tensor:
        return local_linear(self._dispatcher, x, self.weight, None, layer=self)


class _SharedExpert(MeshLayer):
    def __init__(self, hidden: int, inner: int, weight_attr: Any) -> None:
        super().__init__()
        self.gate_up_proj = _Projection((hidden, 2 * inner), True, weight_attr)
        self.down_proj = _Projection((inner, hidden), False, weight_attr)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_up_proj(tokens)))


class MixtureOfExperts(MeshLayer):
    """Each token goes through the `top_k` experts that a router likes best.

    The expert group shares out the experts, and the tensor group splits each one. A call returns
    the output, split as the input is, and the loss that balances the experts. Add a small multiple
    of that to yours. It is 0 in `eval()` mode, where the data ranks do not pool their counts.

    Args:
        normalize: Scale a token's chosen probabilities to add up to 1, as Mixtral does.
        capacity_factor: Let an expert take only this many times its even share of a rank's tokens.
            It drops the later ones. By default none is dropped.
        shared_intermediate_size: The width of an expert that every token goes through. Several
            shared experts are the same as one of their total width.
        gate_shared: Weigh that one by a learnt sigmoid, as Qwen2-MoE does.
        sequence_parallel: The input is this rank's share of axis 0, not replicated.
        tp_2d: The input is split as between 2-D blocks.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int = 2,
        weight_attr: Any = None,
        *,
        normalize: bool = True,
        capacity_factor: float | None = None,
        shared_intermediate_size: int = 0,
        gate_shared: bool = False,
        sequence_parallel: bool = False,
        tp_2d: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden = whole_number("hidden_size", hidden_size)
        self.num_experts = whole_number("num_experts", num_experts)
        self.top_k = whole_number("top_k", top_k)
        self.normalize, self.capacity_factor = normalize, capacity_factor
        inner = whole_number("intermediate_size", intermediate_size)
        shared = whole_number("shared_intermediate_size", shared_intermediate_size, 0)
        self._peers, self._expert_peers = ParallelGroup(), ParallelGroup(axis=EXPERT)
        self._row_peers = (
            ParallelGroup(axis=TENSOR_X) if tp_2d else self._peers if sequence_parallel else None
        )
        self._feature_peers = ParallelGroup(axis=TENSOR_Y) if tp_2d else ParallelGroup.alone()
        self._check(min(inner, shared or inner), gate_shared and not shared)
        self.gate = _Gate(hidden, self.num_experts, weight_attr)
        self.experts = _Experts(self.num_experts, hidden, inner, weight_attr)
        self.shared_expert = _SharedExpert(hidden, shared, weight_attr) if shared else None
        self.shared_expert_gate = _Gate(hidden, 1, weight_attr) if gate_shared else None

    def _check(self, narrowest: int, lacks_shared: bool) -> None:
        factor = self.capacity_factor
        if self.top_k > self.num_experts:
            raise UsageError(f"top_k is {self.top_k}, but there are {self.num_experts} experts.")
        if factor is not None and not (isinstance(factor, numbers.Real) and 0 < factor < math.inf):
            raise UsageError(f"capacity_factor must be None or a number above 0, not {factor!r}.")
        if lacks_shared:
            raise UsageError("gate_shared needs a shared expert. Give shared_intermediate_size.")
        if narrowest < self._peers.degree:
            raise UsageError(
                f"Experts of width {narrowest} cannot be split over {self._peers.degree} ranks. "
                f"Use a tensor degree of at most {narrowest}."
            )

    @untraced
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self._refuse_if_built_early()
        self._check_input(x)
        if self._row_peers is None:
            whole, leave_rows = regions.enter_replicated(x, self._peers)
        else:
            whole, leave_rows = regions.enter_from_rows(x, self._row_peers)
        whole, leave_features = regions.enter_from_features(
            whole, self._feature_peers, self.hidden_size
        )
        tokens = _reshaped(whole, [math.prod(whole.shape[:-1]), self.hidden_size])
        logits = self.gate(tokens)
        with without_autocast():
            routes = route(logits, self.top_k, self.normalize, self.capacity_factor)
            loss = self._balance(routes)
        out = through_experts(tokens, routes, self._expert_peers, self.experts)
        if self.shared_expert is not None:
            shared = widened(self.shared_expert(tokens))
            if self.shared_expert_gate is not None:
                shared = shared * nn.functional.sigmoid(self.shared_expert_gate(tokens))
            out = cast(widened(out) + shared, out.dtype)
        return leave_rows(leave_features(_reshaped(out, whole.shape))), loss

    def _balance(self, routes: Routes) -> Tensor:
        return balance_loss(routes) if self.training else paddle.zeros([], routes.weights.dtype)

    def _check_input(self, x: Tensor) -> None:
        require_floats("MixtureOfExperts", x=x)
        require_local("MixtureOfExperts", x)
        features = self._feature_peers
        (width,) = Layout((self.hidden_size,), 0).local_shape(features.degree, features.rank)
        if x.ndim < 2 or x.shape[-1] != width:
            raise UsageError(
                f"This rank's experts take [tokens, ..., {width}], not {list(x.shape)}. Check "
                "hidden_size, and that tp_2d says whether the features are split."
            )

    def extra_repr(self) -> str:
        held = self.experts.down_proj.shape[0]
        return f"top_k={self.top_k}, num_experts={self.num_experts} ({held} on this rank)"


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor stays in the graph, so that this rank joins the others' backward."""
    return zeros_from(list(shape), x) if 0 in shape else x.reshape(shape)
