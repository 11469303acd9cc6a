"""Reads from Paddle's graph whether a tensor, or a parameter's gradient, is split over a group.

Placements change only at collectives, and each of ours states its `Boundary`. Between them, a
value's placement spreads forwards from the boundaries before it, and a gradient's spreads
backwards from those after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from vendor_layers.mesh.axes import TENSOR, TENSOR_X, TENSOR_Y, current_mesh
from vendor_layers.mesh.checksums import differ_beyond_rounding
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.autograd import LEAF, Node, graph_behind, node_of
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.tensors.function import Mapping as LinearMap
from vendor_layers.tensors.function import node_boundaries
from vendor_layers.tensors.placement import (
    FEATURES,
    OPAQUE,
    TOKENS,
    UNKNOWN,
    WHOLE,
    Boundary,
    Placement,
)
from vendor_layers.tensors.views import view

Graph = Mapping[int, Node]
# Fleet's own collectives, by the name of their PyLayer or node. They run over the tensor group.
_FLEETS = {
    "c_identity_eager": (WHOLE, FEATURES),
    "c_split_eager": (WHOLE, FEATURES),
    "mp_allreduce_eager": (FEATURES, WHOLE),
    "CConcatGradNode": (FEATURES, WHOLE),
    "CSoftmaxWithCrossEntropyGradNode": (FEATURES, WHOLE),
    "ScatterOp": (WHOLE, TOKENS),
    "GatherOp": (TOKENS, WHOLE),
    "AllGatherOp": (TOKENS, FEATURES),
    "ReduceScatterOp": (FEATURES, TOKENS),
}
# With these a loop adds up and scales its losses.
_ARITHMETIC = {
    f"{name}GradNode"
    for name in ("Add", "AddN", "Subtract", "Multiply", "Divide", "Scale", "DivScale", "Cast")
}


def tensor_groups() -> list[ParallelGroup]:
    """The groups over which activations may be split although their ranks have one batch."""
    mesh = current_mesh()
    axes = (TENSOR_X, TENSOR_Y) if mesh.size(TENSOR_Y) > 1 else (TENSOR,)
    groups = [ParallelGroup(axis=axis) for axis in axes if mesh.is_running(axis)]
    return groups or [ParallelGroup(group) for group in dict.fromkeys(mesh.own_groups.values())]


def _boundary(node: Node, ranks: Collection[int]) -> Boundary | None:
    name = node.pylayer or node.name
    if name in _FLEETS:
        before, after = _FLEETS[name]
        boundary: Boundary | None = Boundary(current_mesh().groups.get(TENSOR), (before,), after)
    else:
        boundary = node_boundaries.get(name, OPAQUE) if node.pylayer else None
    if boundary is None or boundary.group is None:
        return boundary
    return boundary if all(rank in boundary.group.ranks for rank in ranks) else None


def _value_placements(
    graph: Graph, boundaries: Mapping[int, Boundary | None], leaves: Mapping[int, Placement]
) -> dict[int, Placement]:
    found: dict[int, Placement] = {}
    for address, node in graph.items():
        if (boundary := boundaries[address]) is not None:
            found[address] = boundary.output
        elif node.name == LEAF:
            found[address] = leaves.get(address, WHOLE)
        else:
            found[address] = max((found[x] for x in node.inputs if x), default=UNKNOWN)
    return found


def placement_of(x: Tensor, peers: ParallelGroup) -> Placement:
    """As far as the graph behind `x` tells."""
    ranks = peers.ranks
    graph = graph_behind([x], lambda node: _boundary(node, ranks) is not None)
    boundaries = {address: _boundary(node, ranks) for address, node in graph.items()}
    if not any(boundaries.values()):
        return UNKNOWN
    return _value_placements(graph, boundaries, {})[next(reversed(graph))]


def is_split(x: Tensor, peers: ParallelGroup) -> bool:
    """Whether the ranks hold different parts. They compare values if the graph does not tell."""
    if (placement := placement_of(x, peers)) is not UNKNOWN:
        return placement.is_split
    with paddle.no_grad():
        return differ_beyond_rounding(x, peers)


def declared(x: Tensor, peers: ParallelGroup, before: Placement, after: Placement) -> Tensor:
    """`x` as it is, behind a boundary that stands for collectives which the graph does not show."""
    return LinearMap(view, view, Boundary(peers.group, (before,), after))(x)


@dataclass
class GradientPlacements:
    """What one backward shows about one group.

    Attributes:
        of_leaves: By `node_of` each leaf, the placements of the work that it is used in. None
            stands for a use in the loss itself, with no collective in between.
        crosses: Whether it has a collective of this group.
        reduces: Whether one of those has a whole result.
        suspects: The leaves before a whole result that seems to get a partial gradient.
        is_consistent: Whether values and gradients agree at every boundary. They do not where a
            collective is missing, or is made outside the graph.
    """

    of_leaves: dict[int, set[Placement | None]] = field(default_factory=dict)
    crosses: bool = False
    reduces: bool = False
    suspects: list[int] = field(default_factory=list)
    is_consistent: bool = True


def gradient_placements(
    graph: Graph, roots: Sequence[Tensor], peers: ParallelGroup, leaves: Mapping[int, Placement]
) -> GradientPlacements:
    """`graph` is that behind `roots`, and `leaves` has the placement of its split parameters."""
    ranks = peers.ranks
    boundaries = {address: _boundary(node, ranks) for address, node in graph.items()}
    values, result = _value_placements(graph, boundaries, leaves), GradientPlacements()
    uses: defaultdict[int | None, set[Placement | None]] = defaultdict(set)
    losses = {node_of(root) for root in roots if has_value(root) and root.size == 1}
    spoilt: set[int | None] = set()
    for start in set(map(node_of, roots)) - losses:
        uses[start].add(UNKNOWN)
    for address, node in reversed(list(graph.items())):
        own, value = uses.pop(address, set()), values[address]
        if address in losses and node.name in _ARITHMETIC:
            losses.update(node.inputs)  # each term has a placement of its own
        elif address in losses:
            own.add(None)
            result.is_consistent &= value is not FEATURES
        if value.is_split:
            result.is_consistent &= WHOLE not in own
            own = {WHOLE if use is WHOLE else value for use in own}
        if node.name == LEAF:
            result.of_leaves[address] = own
        elif (boundary := boundaries[address]) is None:
            for x in node.inputs:
                uses[x] |= own
        else:
            result.crosses |= boundary.group is not None
            result.reduces |= value is WHOLE
            if value is WHOLE and any(use and use.is_split for use in own):
                result.is_consistent = False
                spoilt.add(address)
            for index, x in enumerate(node.inputs):
                uses[x].add(boundary.of_input(index))
        if address in spoilt:
            spoilt.update(node.inputs)
            result.suspects += [address] * (node.name == LEAF)
    return result
