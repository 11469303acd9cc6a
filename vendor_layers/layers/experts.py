"""A mixture of SwiGLU experts. Its parameters have the names of Hugging Face's."""

from __future__ import annotations

import math
import numbers
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.layers.expert_parts import Router, SharedExpert, StackedExperts
from vendor_layers.layers.mesh_layer import MeshLayer
from vendor_layers.mesh.axes import EXPERT, TENSOR_X, TENSOR_Y
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.expert import regions
from vendor_layers.parallel.expert.dispatch import DISPATCHERS, through_experts
from vendor_layers.parallel.expert.routing import Routes, balance_loss, route
from vendor_layers.tensors.dtypes import cast, dtype_name, require_local, widened

_MASKS = ("bool", "uint8", "int8", "int16", "int32", "int64")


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
        dispatcher: How tokens reach their experts' ranks: "all_to_all" or "all_gather". By default
            it is the first, unless the device's collective library has no all-to-all.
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
        dispatcher: str | None = None,
        sequence_parallel: bool = False,
        tp_2d: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden = whole_number("hidden_size", hidden_size)
        self.num_experts = whole_number("num_experts", num_experts)
        self.top_k = whole_number("top_k", top_k)
        self.normalize, self.capacity_factor = normalize, capacity_factor
        self.dispatcher = dispatcher
        inner = whole_number("intermediate_size", intermediate_size)
        shared = whole_number("shared_intermediate_size", shared_intermediate_size, 0)
        self._peers, self._expert_peers = ParallelGroup(), ParallelGroup(axis=EXPERT)
        self._row_peers = (
            ParallelGroup(axis=TENSOR_X) if tp_2d else self._peers if sequence_parallel else None
        )
        self._feature_peers = ParallelGroup(axis=TENSOR_Y) if tp_2d else ParallelGroup.alone()
        self._check(min(inner, shared or inner), gate_shared and not shared)
        self.gate = Router(hidden, self.num_experts, weight_attr)
        self.experts = StackedExperts(self.num_experts, hidden, inner, weight_attr)
        self.shared_expert = SharedExpert(hidden, shared, weight_attr) if shared else None
        self.shared_expert_gate = Router(hidden, 1, weight_attr) if gate_shared else None

    def _check(self, narrowest: int, lacks_shared: bool) -> None:
        factor = self.capacity_factor
        if self.top_k > self.num_experts:
            raise UsageError(f"top_k is {self.top_k}, but there are {self.num_experts} experts.")
        if factor is not None and not (isinstance(factor, numbers.Real) and 0 < factor < math.inf):
            raise UsageError(f"capacity_factor must be None or a number above 0, not {factor!r}.")
        if self.dispatcher not in (None, *DISPATCHERS):
            raise UsageError(
                f"dispatcher must be None or one of {', '.join(DISPATCHERS)}, not "
                f"{self.dispatcher!r}."
            )
        if lacks_shared:
            raise UsageError("gate_shared needs a shared expert. Give shared_intermediate_size.")
        if narrowest < self._peers.degree:
            raise UsageError(
                f"Experts of width {narrowest} cannot be split over {self._peers.degree} ranks. "
                f"Use a tensor degree of at most {narrowest}."
            )

    @untraced
    def forward(self, x: Tensor, token_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the balancing loss.

        Args:
            token_mask: Of the shape of `x` without its last axis: true or 1 for a real token, and
                false or 0 for padding. Padding goes to no expert, uses no capacity and has no part
                in the balancing loss. Its output and its gradient are 0.
        """
        self._refuse_if_built_early()
        self._check_input(x)
        real = None if token_mask is None else _as_numbers(token_mask, x)
        if self._row_peers is None:
            whole, leave_rows = regions.enter_replicated(x, self._peers)
        else:
            whole, real, leave_rows = regions.enter_from_rows(x, real, self._row_peers)
        whole, leave_features = regions.enter_from_features(
            whole, self._feature_peers, self.hidden_size
        )
        tokens, real, leave_tokens = regions.enter_as_tokens(whole, real)
        logits = self.gate(tokens)
        with without_autocast():
            routes = route(logits, self.top_k, self.normalize, self.capacity_factor, real)
            loss = self._balance(routes)
        halves = None if self.shared_expert is None else self.shared_expert.halves
        out, shared = through_experts(
            tokens, routes, self._expert_peers, self.dispatcher, self.experts, halves
        )
        if shared is not None:
            shared = widened(shared)
            if self.shared_expert_gate is not None:
                shared = shared * nn.functional.sigmoid(self.shared_expert_gate(tokens))
            out = cast(widened(out) + shared, out.dtype)
        return leave_rows(leave_features(leave_tokens(out))), loss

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


def _as_numbers(mask: Any, x: Tensor) -> Tensor:
    """1 and 0 in float32. Floats are refused, since an additive mask has 0 for a real token."""
    is_tensor, shape = isinstance(mask, Tensor), list(x.shape[:-1])
    if not (is_tensor and dtype_name(mask.dtype) in _MASKS and list(mask.shape) == shape):
        found = f"{dtype_name(mask.dtype)} {list(mask.shape)}" if is_tensor else type(mask).__name__
        raise UsageError(
            f"token_mask must be a tensor of bools or integers, of shape {shape}, not "
            f"{found}. It is true for a real token, and split over the ranks as the input is."
        )
    require_local("MixtureOfExperts", mask)
    if 0 in mask.shape:
        return paddle.zeros(mask.shape, "float32")
    return (mask.detach().astype("float32") != 0).astype("float32")
