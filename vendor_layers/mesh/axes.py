"""The mesh: named axes, their groups, and all that is remembered about them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from vendor_layers import resolver
from vendor_layers.comm import rendezvous
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh import spares
from vendor_layers.mesh.shares import Shares
from vendor_layers.paddle_internals import fleet, random
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.stores import separate_gloo_stores

# Ranks along the first two see different samples, and those along CONTEXT (fleet's `sep`) see
# different parts of the same ones.
DATA, SHARDING, CONTEXT, PIPELINE, TENSOR = "data", "sharding", "context", "pipeline", "tensor"
AXES = (DATA, SHARDING, CONTEXT, PIPELINE, TENSOR)
BATCH_AXES = (DATA, SHARDING)


class Mesh:
    """Without fleet, every axis has size 1.

    Attributes:
        hybrid: Fleet's HybridCommunicateGroup, or None.
        groups: This rank's group along each axis that fleet has built.
        sizes, ranks: What mpu's setters say in place of the real ones.
        shares: By group and by what is split: "sequence" or "features".
        turns: By group, how many calls have asked backward to check its order.
    """

    def __init__(self) -> None:
        self.hybrid: Any = None
        self.groups: dict[str, Group] = {}
        self.sizes: dict[str, int] = {}
        self.ranks: dict[str, int] = {}
        self.is_adopted = False
        self.virtual_stages: int | None = None
        self.virtual_stage: int | None = None
        self.shares: defaultdict[tuple[Group | None, str], Shares] = defaultdict(Shares)
        self.turns: Counter[Group] = Counter()
        self._made: dict[tuple[int, ...], Group] = {}
        self._owned: list[Group] = []

    def follow(self, hybrid: Any) -> None:
        self.hybrid, self.is_adopted = hybrid, False
        self.groups = {} if hybrid is None else fleet.axis_groups(hybrid)
        self._owned += [] if hybrid is None else fleet.all_groups(hybrid)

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

    def _real_size(self, axis: str) -> int:
        return self.groups[axis].nranks if axis in self.groups else 1

    def _line(self, axes: Sequence[str]) -> list[int]:
        me = paddle.distributed.get_rank()
        return next(line for line in fleet.rank_lists(self.hybrid, *axes) if me in line)

    def require_groups(self) -> None:
        if self.hybrid is None:
            raise UsageError("There are no groups yet. Call mpu.initialize_model_parallel() first.")

    def require_known_axes(self, asker: str) -> None:
        if self.hybrid is not None and (others := fleet.other_degrees(self.hybrid)):
            found = ", ".join(f"{name}={size}" for name, size in others.items())
            raise UnsupportedError(
                f"Fleet was given {found}, and {asker} has no rule for such an axis. Use only "
                "dp_degree, sharding_degree, sep_degree, pp_degree and mp_degree, or use fleet's "
                "own groups and optimizer."
            )

    def group(self, *axes: str) -> Group:
        """The ranks that differ only along these axes. All ranks make a new one together."""
        self.require_groups()
        wide = [axis for axis in axes if self._real_size(axis) > 1]
        if len(wide) <= 1:
            return self.groups[(wide or axes)[0]]
        return self.partition(fleet.rank_lists(self.hybrid, *wide))

    def ends(self) -> Group | None:
        """The first and last pipeline stages, or None on one between them."""
        if self._real_size(PIPELINE) <= 2:
            return self.group(PIPELINE)
        return self.partition([[r[0], r[-1]] for r in fleet.rank_lists(self.hybrid, PIPELINE)])

    def partition(self, rank_lists: Sequence[Sequence[int]]) -> Any:
        """Make a group of each list, as every rank must, and return the one with this rank."""
        mine = None
        for ranks in (tuple(sorted(ranks)) for ranks in rank_lists):
            if ranks not in self._made:
                if not paddle.distributed.is_initialized():
                    paddle.distributed.init_parallel_env()
                separate_gloo_stores()
                self._made[ranks] = spares.new_group(paddle.distributed.new_group, ranks)
                self._owned.append(self._made[ranks])
            if paddle.distributed.get_rank() in ranks:
                mine = self._made[ranks]
        return mine

    def release(self) -> None:
        resolver.close_communicators()
        fleet.forget()
        spares.keep(self._owned)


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


def start_fleet(tensor: int, pipeline: int) -> None:
    """The remaining ranks form the data axis."""
    world = paddle.distributed.get_world_size()
    if world % (tensor * pipeline):
        raise UsageError(
            f"Tensor size {tensor} times pipeline size {pipeline} does not divide the {world} "
            f"running rank(s). Start a multiple: vendor-layers run --ranks {tensor * pipeline} ..."
        )
    if world > 1:
        separate_gloo_stores()
    seed, random_state = random.initial_seed(), paddle.get_rng_state()
    fleet.initialize(world // (tensor * pipeline), tensor, pipeline)
    if tensor > 1:
        # fleet.init reseeds each rank at random. Shards must be slices of one weight, so keep
        # the user's seed, or else share the first rank's.
        seeds = rendezvous.exchange(current_mesh().group(TENSOR), "initialisation", seed)
        random.seed_as_fleet_does(seeds[0] % 2**31 or 2**31)  # it takes 0 for no seed
        if len(set(seeds)) == 1:
            paddle.set_rng_state(random_state)


@contextmanager
def at_degree_one() -> Iterator[None]:
    """Make layers, mappings and reducers behave as in one process, whatever groups exist."""
    mesh = current_mesh()
    previous, axes = (mesh.sizes, mesh.ranks), [axis for axis in AXES if axis != PIPELINE]
    mesh.sizes = mesh.sizes | dict.fromkeys(axes, 1)
    mesh.ranks = {axis: rank for axis, rank in mesh.ranks.items() if axis not in axes}
    try:
        yield
    finally:
        mesh.sizes, mesh.ranks = previous
