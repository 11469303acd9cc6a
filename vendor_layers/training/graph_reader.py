"""Reads from the graph of a backward pass how each parameter is used on the mesh's groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, EXPERT, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import Graph, gradient_placements, tensor_groups
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.autograd import graph_behind
from vendor_layers.tensors.placement import FEATURES
from vendor_layers.training.observation import GraphFacts, Ranks

_MOST_REMEMBERED_GRAPHS = 64


class Reading(NamedTuple):
    """What graphs of one shape show. A parameter is given by its `node_of`.

    Attributes:
        facts: Those of each parameter. It is empty if no group splits a batch's work.
        crossed: The groups with a collective in the graph.
        replicated: The parameters that other ranks hold too.
        suspects: By group, the parameters before a whole result that seems to lack a collective.
    """

    facts: dict[int, GraphFacts]
    crossed: frozenset[Ranks]
    replicated: list[int]
    suspects: dict[ParallelGroup, list[int]]


class GraphReader:
    """For the mesh as it is now. A model repeats its graph, so each shape is analysed once."""

    def __init__(self) -> None:
        mesh = current_mesh()
        self._splitting = tensor_groups()
        self.context = [ParallelGroup(axis=CONTEXT)] if mesh.is_running(CONTEXT) else []
        self.groups = [*self._splitting, *self.context]
        self._has_replicas = any(map(mesh.is_running, (*BATCH_AXES, CONTEXT)))
        self._known: dict[tuple[Any, ...], Reading] = {}

    def read(
        self, roots: Sequence[Tensor], by_node: Mapping[int, Tensor]
    ) -> tuple[dict[int, Tensor], Reading]:
        """Those parameters of `by_node` that lie behind `roots`, and what the graph shows."""
        graph, leaves = graph_behind(roots), {}
        shape: list[int | str] = []
        for at, node in graph.items():
            if (parameter := by_node.get(at)) is not None:
                leaves[at] = parameter
            shape.append(node.name if parameter is None else at)
        if (reading := self._known.get(key := tuple(shape))) is None:
            if len(self._known) == _MOST_REMEMBERED_GRAPHS:
                self._known.clear()
            reading = self._known[key] = self._analyse(graph, roots, leaves)
        return leaves, reading

    def _analyse(self, graph: Graph, roots: Sequence[Tensor], leaves: dict[int, Tensor]) -> Reading:
        splits = {at: record_of(leaf).real_splits for at, leaf in leaves.items()}
        shards = {at: FEATURES for at in leaves if splits[at]}
        # One factor of the experts' adapter is split over them, and yet whole on each tensor rank.
        by_feature = {at: FEATURES for at in shards if any(s.axis != EXPERT for s in splits[at])}
        groups = self.groups if leaves else []
        found = [
            gradient_placements(graph, roots, p, shards if p in self.context else by_feature)
            for p in groups
        ]
        by_ranks = {tuple(peers.ranks): own for peers, own in zip(groups, found, strict=True)}
        crossed = frozenset(ranks for ranks, own in by_ranks.items() if own.crosses)
        reduced = frozenset(ranks for ranks, own in by_ranks.items() if own.reduces)
        inconsistent = frozenset(ranks for ranks, own in by_ranks.items() if not own.is_consistent)
        facts = {}
        for at in leaves if groups else ():
            uses = {ranks: frozenset(own.of_leaves[at]) for ranks, own in by_ranks.items()}
            facts[at] = GraphFacts(uses, crossed, reduced, inconsistent)
        return Reading(
            facts,
            crossed,
            [at for at in leaves if self._has_replicas or at not in shards],
            {
                peers: own.suspects
                for peers, own in zip(self._splitting, found, strict=False)
                if own.suspects
            },
        )
