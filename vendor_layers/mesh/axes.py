"""The mesh: named axes, their groups, and all that is remembered about them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from vendor_layers import resolver
from vendor_layers.comm import mailboxes
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh import group_pool
from vendor_layers.mesh.degrees import Degrees
from vendor_layers.paddle_internals import GLOO_PATCHES, fleet, loopback, random
from vendor_layers.paddle_internals.groups import Group, all_ranks, group_of_one
from vendor_layers.patching.engine import install

# Ranks along the first two see different samples, and those along CONTEXT (fleet's `sep`) see
# different parts of the same ones.
DATA, SHARDING, CONTEXT, PIPELINE, TENSOR = "data", "sharding", "context", "pipeline", "tensor"
AXES = (DATA, SHARDING, CONTEXT, PIPELINE, TENSOR)
BATCH_AXES = (DATA, SHARDING)
# Two axes are each the product of two parts. Along the second part, their ranks are neighbours.
EXPERT_DATA, EXPERT, TENSOR_Y, TENSOR_X = "expert_data", "expert", "tensor_y", "tensor_x"
PARTS = {DATA: (EXPERT_DATA, EXPERT), TENSOR: (TENSOR_Y, TENSOR_X)}


class Mesh:
    """Without fleet, every axis has size 1.

    Attributes:
        hybrid: Fleet's HybridCommunicateGroup, or None.
        groups: This rank's group along each axis, and along each of `PARTS`.
        sizes, ranks: What mpu's setters say in place of the real ones.
        own_groups: The groups other than its own over which living layers are split.
        seed: What `model_parallel_manual_seed` was given.
        has_cut_sequences: Whether this context rank has taken its share since the last backward.
        has_new_parameters: Whether any has become trainable since gradients were last completed.
        graph_readers: They remember what the graphs of recent calls of backward have shown.
        suspect_passes: By group, how many of those have seemed to lack a collective.
        turns: By group, how many calls have asked backward to check its order.
    """

    def __init__(self) -> None:
        self.hybrid: Any = None
        self.groups: dict[str, Group] = {}
        self.sizes: dict[str, int] = {}
        self.ranks: dict[str, int] = {}
        self.is_adopted = False
        self.seed: int | None = None
        self.virtual_stages: int | None = None
        self.virtual_stage: int | None = None
        self.own_groups: WeakKeyDictionary[Any, Group] = WeakKeyDictionary()
        self.has_cut_sequences = False
        self.has_new_parameters = True
        self.graph_readers: dict[Any, Any] = {}
        self.suspect_passes: Counter[Group] = Counter()
        self.turns: Counter[Group] = Counter()
        self._made: dict[tuple[int, ...], Group] = {}
        self._owned: list[Group] = []
        self._background: Group | None = None

    def follow(self, hybrid: Any) -> None:
        self.hybrid, self.is_adopted = hybrid, False
        self.groups, self._background, self.graph_readers = {}, None, {}
        if hybrid is not None:
            alone, built = group_of_one(paddle.distributed.get_rank()), fleet.axis_groups(hybrid)
            self.groups = dict.fromkeys((CONTEXT, EXPERT, TENSOR_Y), alone) | built
            self.groups |= {EXPERT_DATA: built[DATA], TENSOR_X: built[TENSOR]}
            self._owned += fleet.all_groups(hybrid)

    def divide(self, axis: str, outer: int, inner: int) -> None:
        """Give the parts of `axis` these sizes. All ranks do so together."""
        self.graph_readers.clear()
        whole = np.array(self.lines(axis)).reshape(-1, outer, inner)
        for part, lines in zip(PARTS[axis], (whole.swapaxes(1, 2), whole), strict=True):
            size = lines.shape[2]
            if size == 1:
                self.groups[part] = group_of_one(paddle.distributed.get_rank())
            # Experts get a group of their own, since gradients travel in the data group meanwhile.
            elif size == outer * inner and part != EXPERT:
                self.groups[part] = self.groups[axis]
            else:
                self.groups[part] = self.partition(lines.reshape(-1, size).tolist())

    @property
    def degrees(self) -> Degrees:
        return Degrees(
            *map(self._real_size, (TENSOR, PIPELINE, CONTEXT, EXPERT, TENSOR_Y, SHARDING))
        )

    def dimensions(self) -> dict[str, int]:
        """The real size of each axis, or of its parts. Ranks count fastest along the last."""
        found: dict[str, int] = {}
        for axis, size in ({} if self.hybrid is None else fleet.dimensions(self.hybrid)).items():
            found |= {p: self._real_size(p) for p in PARTS[axis]} if axis in PARTS else {axis: size}
        return found

    def lines(self, *axes: str) -> list[list[int]]:
        """Every set of ranks that differ only along these axes."""
        sizes, chosen = self.dimensions(), {p for axis in axes for p in PARTS.get(axis, [axis])}
        ranks = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        order = np.argsort([axis in chosen for axis in sizes], kind="stable")
        return ranks.transpose(order).reshape(-1, math.prod(map(self._real_size, chosen))).tolist()

    def size(self, *axes: str) -> int:
        return math.prod([self.sizes.get(axis) or self._real_size(axis) for axis in axes])

    def rank(self, *axes: str) -> int:
        """This rank's place along one axis, or in the group that spans several."""
        wide = [axis for axis in axes if self.size(axis) > 1 or axis in self.ranks]
        if len(wide) > 1:
            return self._line(wide).index(paddle.distributed.get_rank())
        if not wide:
            return 0
        real = self.groups[wide[0]].rank if self._real_size(wide[0]) > 1 else 0
        return self.ranks.get(wide[0], real)

    def is_running(self, axis: str) -> bool:
        """Whether it has several ranks, and not only because mpu's setters pretend so."""
        return self.size(axis) > 1 and self._real_size(axis) > 1

    def _real_size(self, axis: str) -> int:
        return self.groups[axis].nranks if axis in self.groups else 1

    def _line(self, axes: Sequence[str]) -> list[int]:
        me = paddle.distributed.get_rank()
        return next(line for line in self.lines(*axes) if me in line)

    def require_groups(self) -> None:
        if self.hybrid is None:
            raise UsageError("There are no groups yet. Call mpu.initialize_model_parallel() first.")

    def require_known_axes(self, asker: str) -> None:
        if self.hybrid is not None and (others := fleet.other_degrees(self.hybrid)):
            found = ", ".join(f"{name}={size}" for name, size in others.items())
            raise UnsupportedError(
                f"Fleet was given {found}, and {asker} has no rule for such an axis. Use only "
                "dp_degree, sharding_degree, sep_degree, pp_degree and mp_degree, with mpu's "
                "expert_parallel_size for experts, or use fleet's own groups and optimizer."
            )

    def group(self, *axes: str) -> Group:
        """The ranks that differ only along these axes. All ranks make a new one together."""
        self.require_groups()
        wide = [axis for axis in axes if self._real_size(axis) > 1]
        if len(wide) <= 1:
            return self.groups[(wide or axes)[0]]
        return self.partition(self.lines(*wide))

    def ends(self) -> Group | None:
        """The first and last pipeline stages, or None on one between them."""
        if self._real_size(PIPELINE) <= 2:
            return self.group(PIPELINE)
        return self.partition([[line[0], line[-1]] for line in self.lines(PIPELINE)])

    def partition(self, rank_lists: Sequence[Sequence[int]]) -> Any:
        """Make a group of each list, as every rank must, and return the one with this rank."""
        mine = None
        for ranks in (tuple(sorted(ranks)) for ranks in rank_lists):
            if ranks not in self._made:
                self._made[ranks] = self._new_group(ranks)
            if paddle.distributed.get_rank() in ranks:
                mine = self._made[ranks]
        return mine

    def background_group(self) -> Group | None:
        """A second group of the first axis along which all gradients are reduced.

        Its collectives may be under way during backward, whatever the ranks do in the first group.
        All ranks make it together.
        """
        wide = [axis for axis in (*BATCH_AXES, CONTEXT) if self._real_size(axis) > 1]
        if wide and self._background is None:
            for line in self.lines(wide[0]):
                group = self._new_group(line)
                self._background = (
                    group if paddle.distributed.get_rank() in line else self._background
                )
        return self._background

    def _new_group(self, ranks: Sequence[int]) -> Group:
        if not paddle.distributed.is_initialized():
            paddle.distributed.init_parallel_env()
        separate_gloo_stores()
        self._owned.append(group_pool.new_group(paddle.distributed.new_group, ranks))
        return self._owned[-1]

    def release(self) -> None:
        resolver.close_communicators()
        fleet.forget()
        group_pool.keep(self._owned)


_mesh = Mesh()


def current_mesh() -> Mesh:
    """It follows `fleet.init`, whoever calls that."""
    if _mesh.hybrid is not (hybrid := fleet.hybrid_groups()):
        _mesh.follow(hybrid)
    return _mesh


def destroy_mesh() -> None:
    global _mesh
    current_mesh().release()
    _mesh = Mesh()


def separate_gloo_stores() -> None:
    """Call it before making groups. It also keeps a job on one host off the network."""
    loopback.confine()
    install("gloo groups", lambda: GLOO_PATCHES)


def require_agreement(request: str) -> None:
    """Ranks that went on to make different groups would wait for each other in vain."""
    everyone = all_ranks()
    if everyone.nranks > 1:
        requests = mailboxes.exchange(everyone, "mpu.initialize_model_parallel", request)
        if len(set(requests)) > 1:
            sides = "".join(f"\n  rank {rank}: {asked}" for rank, asked in enumerate(requests))
            raise UsageError(
                f"The ranks ask for different meshes:{sides}\nGive all the same sizes."
            )


def start_fleet(degrees: Degrees) -> None:
    """The remaining ranks form the data axis."""
    world = paddle.distributed.get_world_size()
    if world > 1:
        separate_gloo_stores()
    seed, random_state = random.initial_seed(), paddle.get_rng_state()
    fleet.initialize(
        degrees.data(world), degrees.tensor, degrees.pipeline, degrees.context, degrees.sharding
    )
    if degrees.tensor * degrees.expert > 1:
        # fleet.init reseeds each rank at random. Shards must be slices of one weight, so keep
        # the user's seed, or else share the first rank's.
        sharing = all_ranks() if degrees.expert > 1 else current_mesh().group(TENSOR)
        seeds = mailboxes.exchange(sharing, "initialisation", seed)
        random.seed_as_fleet_does(seeds[0] % 2**31 or 2**31)  # it takes 0 for no seed
        if len(set(seeds)) == 1:
            paddle.set_rng_state(random_state)


@contextmanager
def at_degree_one(keeping: Collection[str] = (PIPELINE,)) -> Iterator[None]:
    """Make layers, mappings and reducers behave as in one process, whatever groups exist."""
    mesh, every = current_mesh(), (*AXES, *PARTS[DATA], *PARTS[TENSOR])
    previous, axes = (mesh.sizes, mesh.ranks), [axis for axis in every if axis not in keeping]
    mesh.sizes = mesh.sizes | dict.fromkeys(axes, 1)
    mesh.ranks = {axis: rank for axis, rank in mesh.ranks.items() if axis not in axes}
    try:
        yield
    finally:
        mesh.sizes, mesh.ranks = previous
