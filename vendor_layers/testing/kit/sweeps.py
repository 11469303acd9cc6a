"""The sizes at which a family is called, and the search for the smallest call that fails."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vendor_layers.ops.declaration import Family

# Both sides of every likely tile, then past 16-bit indices. A size well past a limit shows more
# than one just past it, where a single value in a long sum would be wrong.
_LADDER = (
    *(1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 80, 96),
    *(127, 128, 129, 192, 255, 256, 257, 384, 511, 512, 513, 768, 1023, 1024, 1025),
    *(1500, 2048, 2049, 3000, 4096, 4097, 5003, 8192, 11_008, 20_001, 40_001, 65_536, 70_001),
)
_AT_THE_TOP = 2  # further calls at the largest size, with other options
_ELEMENTS = 150_000  # in one call, unless the swept axis alone needs more
_RANDOM_CALLS = 24
_BULK = 8  # a few random calls are this many times larger, and large in every axis


class SweepPlan(NamedTuple):
    """One call of a family. `seed` decides its values, and its options unless it is `plain`."""

    sizes: dict[str, int]
    seed: int
    plain: bool = False


def along(family: Family, axis: str, chance: random.Random) -> Iterator[SweepPlan]:
    most = family.axes[axis].most
    for size in [*(n for n in _LADDER if n < most), *[most] * (1 + _AT_THE_TOP)]:
        sizes = {name: chance.choice(other.usual) for name, other in family.axes.items()}
        sizes[axis] = size
        for name in chance.sample(list(sizes), len(sizes)):
            if name != axis and family.elements(**sizes) > _ELEMENTS:
                sizes[name] = min(family.axes[name].usual)
        yield SweepPlan(sizes, chance.getrandbits(32))


def plainest(family: Family, axis: str, plan: SweepPlan) -> SweepPlan | None:
    """The call of this size that a kernel with many limits is likeliest to take."""
    sizes = {name: other.usual[0] for name, other in family.axes.items()}
    sizes[axis] = plan.sizes[axis]
    fits = family.elements(**sizes) <= _BULK * _ELEMENTS
    return SweepPlan(sizes, plan.seed, plain=True) if fits else None


def at_random(family: Family, chance: random.Random) -> Iterator[SweepPlan]:
    for index in range(_RANDOM_CALLS):
        is_bulk, is_aligned = index >= _RANDOM_CALLS - 4, index % 4 > 1
        sizes = {
            name: axis.most if is_bulk else round(axis.most ** chance.random())
            for name, axis in family.axes.items()
        }
        while family.elements(**sizes) > _ELEMENTS * (_BULK if is_bulk else 1):
            # By how far each is above its usual size, so that heads stay fewer than tokens.
            excess = [(sizes[name] - 1) / max(axis.usual) for name, axis in family.axes.items()]
            (name,) = chance.choices(list(sizes), excess)
            sizes[name] = sizes[name] * 2 // 3
        if is_aligned:  # a kernel's fast path may ask for whole tiles in every axis
            sizes = {name: 2 ** int(math.log2(size)) for name, size in sizes.items()}
        yield SweepPlan(sizes, chance.getrandbits(32))


def shrink(plan: SweepPlan, fails: Callable[[SweepPlan], bool]) -> None:
    """Shrinks one axis after another, and then the options. The last call that fails is it."""
    for axis in sorted(plan.sizes, key=plan.sizes.__getitem__, reverse=True):

        def resized(size: int, plan: SweepPlan = plan, axis: str = axis) -> SweepPlan:
            return plan._replace(sizes=plan.sizes | {axis: size})

        passing, failing = 0, plan.sizes[axis]
        for size in (n for n in _LADDER if n < plan.sizes[axis]):
            if fails(resized(size)):
                failing = size
                break
            passing = size
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if fails(resized(middle)) else (middle, failing)
        plan = resized(failing)
    fails(plan._replace(plain=True))
