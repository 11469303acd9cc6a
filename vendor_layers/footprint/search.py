"""The meshes on which a run fits a card, each with the least that it needs to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vendor_layers.core.sharding_levels import LEVELS, PARAMETERS
from vendor_layers.errors import UsageError
from vendor_layers.footprint.ranks import Estimate
from vendor_layers.footprint.run import Run
from vendor_layers.footprint.targets import Targets

DEGREES = ("tensor_parallel", "data_parallel", "pipeline_parallel", "context_parallel")


class Search:
    """Over the fields of `Execution` that are not `fixed`, on as many ranks as `run` has.

    Attributes:
        least: The estimate with the lowest peak so far, whether it fits or not.
    """

    def __init__(self, run: Run, fixed: Collection[str], card_size: int) -> None:
        self._run, self._fixed, self._card_size = run, fixed, card_size
        self._targets = Targets(run.config, run.recipe)
        self.least = Estimate(run, self._targets)

    def fitting(self) -> list[Estimate]:
        """Those that repeat or gather nothing come first, and then those that split the least."""
        found = filter(None, map(self._plainest, self._meshes()))
        return sorted(found, key=_preference)

    def _choices(self, field: str, values: Sequence[Any]) -> Sequence[Any]:
        execution = self._run.execution
        settled = {"tensor_parallel": execution.tensor, "data_parallel": execution.data}
        return [settled.get(field, getattr(execution, field))] if field in self._fixed else values

    def _meshes(self) -> Iterator[dict[str, int]]:
        """It leaves out those that would split a head or leave a rank without an expert."""
        config, world = self._run.config, self._run.execution.world
        divisors = [n for n in range(1, world + 1) if world % n == 0]
        for tensor, pipeline, context, expert in itertools.product(
            self._choices(DEGREES[0], [n for n in divisors if n <= config.num_attention_heads]),
            self._choices(DEGREES[2], divisors),
            self._choices(DEGREES[3], divisors),
            self._choices(
                "expert_parallel", [n for n in divisors if n <= (config.num_experts or 1)]
            ),
        ):
            data, left_over = divmod(world, tensor * pipeline * context)
            if not (left_over or data % expert) and data in self._choices(DEGREES[1], [data]):
                mesh = dict(zip(DEGREES, (tensor, data, pipeline, context), strict=True))
                yield mesh | {"expert_parallel": expert}

    def _remedies(self, mesh: dict[str, int]) -> dict[str, Sequence[Any]]:
        """The values of each, from the least remedy to the most. The last is tried first."""
        data, has_stages = mesh["data_parallel"], mesh["pipeline_parallel"] > 1
        most = max(self._run.recipe.batch // data, 1)
        rows = math.ceil(self._run.recipe.batch / data)
        # With fewer micro-batches than it could have, a pipeline's stages would stand idle.
        counts = [n for n in range(1, most) if rows % n == 0 and not has_stages]
        values: dict[str, Sequence[Any]] = {
            "recompute": [False, True],
            "sharding": (None, *LEVELS)[: 1 if data == 1 else 2 if has_stages else None],
            "accumulation": [*counts, most],
            "sequence_parallel": [False, True][: mesh["tensor_parallel"]],
        }
        return {field: self._choices(field, choices) for field, choices in values.items()}

    def _plainest(self, mesh: dict[str, int]) -> Estimate | None:
        """Each remedy in turn is lowered as far as the later ones can make up for."""
        remedies = self._remedies(mesh)
        settings = {field: values[-1] for field, values in remedies.items()}
        # Gathering the weights of a small model can take more than sharding them saves.
        starts = (settings | {"sharding": level} for level in reversed(remedies["sharding"]))
        best = next(filter(None, (self._if_it_fits(mesh | start) for start in starts)), None)
        if best is None:
            return None
        for field, values in remedies.items():
            settings = {name: getattr(best.run.execution, name) for name in remedies}
            lower = values[: values.index(settings[field])]
            tries = (self._if_it_fits(mesh | settings | {field: value}) for value in lower)
            best = next(filter(None, tries), best)
        return best

    def _if_it_fits(self, settings: dict[str, Any]) -> Estimate | None:
        try:
            run = replace(self._run, execution=replace(self._run.execution, **settings))
        except UsageError:  # `finetune` would refuse this mesh for this model or batch
            return None
        estimate = Estimate(run, self._targets)
        self.least = min(self.least, estimate, key=lambda each: each.peak)
        return estimate if estimate.peak <= self._card_size else None


def _preference(estimate: Estimate) -> tuple[int, ...]:
    execution = estimate.run.execution
    repeats = execution.recompute + (execution.sharding == PARAMETERS)
    return repeats, -execution.data, estimate.peak
