"""The size of each axis that a job asks for, and whether its ranks can form that mesh."""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict, dataclass

from vendor_layers.errors import UsageError

_SUGGESTIONS = 4


@dataclass(frozen=True)
class Degrees:
    """The data axis takes the remaining ranks. `expert` is part of it, as `tp_y` is of `tensor`."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    tp_y: int = 1
    sharding: int = 1

    def __str__(self) -> str:
        sizes = {name: size for name, size in asdict(self).items() if size > 1}
        words = [f"{name} size {size}" for name, size in sizes.items() if name != "tp_y"]
        if self.tp_y > 1:
            words[0] += f" ({self.tensor // self.tp_y} by {self.tp_y})"
        return " times ".join(words) or "data parallel alone"

    @property
    def least_ranks(self) -> int:
        return self.tensor * self.pipeline * self.context * self.expert * self.sharding

    def data(self, world: int) -> int:
        return world // (self.tensor * self.pipeline * self.context * self.sharding)

    def require_fit(self, world: int) -> None:
        if world % self.least_ranks:
            asked = str(self)
            raise UsageError(
                f"{asked[0].upper()}{asked[1:]} does not divide the {world} running rank(s). "
                f"Start a multiple: vendor-layers run --ranks {self.least_ranks} ... Or use a "
                f"mesh that fits them: {'; '.join(map(str, self.nearest(world)))}."
            )

    def nearest(self, world: int) -> list[Degrees]:
        """Meshes of the same axes that fit `world` ranks, the most like this one first."""
        asked = self.tensor, self.pipeline, self.context, self.expert, self.sharding
        divisors = [n for n in range(1, world + 1) if world % n == 0]
        options = itertools.product(*[divisors if size > 1 else [1] for size in asked])

        def distance(sizes: tuple[int, ...]) -> tuple[int, float]:
            ratios = [abs(math.log(a / b)) for a, b in zip(sizes, asked, strict=True) if a != b]
            return len(ratios), sum(ratios)

        fitting = sorted((s for s in options if world % math.prod(s) == 0), key=distance)
        meshes = [Degrees(t, p, c, e, math.gcd(t, self.tp_y), s) for t, p, c, e, s in fitting]
        return meshes[:_SUGGESTIONS]
