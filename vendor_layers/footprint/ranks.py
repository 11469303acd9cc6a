"""Each rank's memory in a training step, from the second step on."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import NamedTuple

from vendor_layers.core.layout import even_sizes
from vendor_layers.core.sharding_levels import GRADIENTS, PARAMETERS, STATE
from vendor_layers.footprint.passes import Section, Sections
from vendor_layers.footprint.reductions import Reductions
from vendor_layers.footprint.run import Place, Run, Share
from vendor_layers.footprint.sharing import Holdings, is_cut
from vendor_layers.footprint.targets import Targets


class Footprint(NamedTuple):
    """In bytes.

    Attributes:
        activations: The most that forward has kept for backward at one time.
        working: What else is alive at the peak, such as an operation's own tensors, or the copies
            of gradients that are being reduced.
        on_host: The state and the activations that are offloaded. The rest is on the device.
    """

    weights: int
    gradients: int
    state: int
    activations: int
    working: int
    on_host: int

    @property
    def peak(self) -> int:
        return sum(self) - self.on_host


class Estimate:
    """`chosen` are the run's targets, which are the same on every mesh."""

    def __init__(self, run: Run, chosen: Targets | None = None) -> None:
        self.run, self._chosen = run, chosen or Targets(run.config, run.recipe)
        self._sections: dict[Share, Sections] = {}
        self._stages: dict[tuple[Share, int], _Stage] = {}

    def of(self, place: Place) -> Footprint:
        return self._stage(self.run.share_of(place), place.pipeline).footprint(place.data)

    def ranks(self) -> list[Footprint]:
        return [self.of(place) for place in self.run.places()]

    @cached_property
    def peak(self) -> int:
        """That of the fullest rank, without a visit to each."""
        run, execution = self.run, self.run.execution
        # Along the context and the expert axis, the first rank has the most.
        shares = {run.share_of(Place(0, 0, 0, rank)) for rank in range(execution.tensor)}
        owners = range(execution.data if execution.sharding in (STATE, GRADIENTS) else 1)
        experts = even_sizes(run.config.num_experts, execution.expert_parallel)
        return max(
            self._stage(share._replace(experts=experts[n % len(experts)]), stage).footprint(n).peak
            for share, stage, n in itertools.product(
                shares, range(execution.pipeline_parallel), owners
            )
        )

    def _stage(self, share: Share, index: int) -> _Stage:
        if (share, index) not in self._stages:
            if share not in self._sections:
                self._sections[share] = Sections(self.run, share, self._chosen)
            self._stages[share, index] = _Stage(self.run, self._sections[share], index)
        return self._stages[share, index]


class _Stage:
    """What the data ranks have in common that hold one share of one pipeline stage."""

    def __init__(self, run: Run, sections: Sections, index: int) -> None:
        self._execution = run.execution
        stages = run.execution.pipeline_parallel
        is_first, is_last = index == 0, index == stages - 1
        self._sections: list[Section] = [sections.embedding()] if is_first else []
        self._sections += map(sections.block, run.layers_of(index))
        self._sections += [sections.head()] if is_last else []
        by_section = [section.parameters for section in self._sections]
        self._parameters = [*itertools.chain(*by_section)]
        self._holdings = Holdings(run.execution, self._parameters)
        self._reductions = Reductions(run.execution, by_section, self._holdings.owners)
        self._tied = 0
        if run.config.tie_word_embeddings and (is_first or is_last):
            self._tied = sections.embedding().parameters[0].gradient_bytes
        self._blocks = range(int(is_first), len(self._sections) - is_last)
        kept, most = self._one_pass()
        blocks = [self._sections[index].cost.kept for index in self._blocks]
        is_offloaded = run.execution.offload_activations
        # The last block's leave too, once another micro-batch has begun.
        left_behind = kept - blocks[-1] * is_offloaded
        # A stage begins a micro-batch for itself and for each later stage before any backward.
        waiting = min(stages - index, run.micro_batches) - 1
        passed = sections.residual * ((not is_first) + (not is_last))
        others = waiting * (left_behind + passed) + passed + sections.inputs * run.micro_batches
        self._activations = round(kept + others)
        self._most = round(max(max(most, kept) + others, self._step()))
        self._offloaded = round(((waiting + 1) * sum(blocks) - blocks[-1]) * is_offloaded)

    def footprint(self, data_rank: int) -> Footprint:
        weights, gradients, state, moving = self._holdings.of(data_rank)
        away = state * self._execution.offload_optimizer
        passes = self._activations, max(self._most, moving) - self._activations
        return Footprint(weights, gradients, state - away, *passes, away + self._offloaded)

    def _one_pass(self) -> tuple[float, float]:
        """What one micro-batch's forward keeps, and the most that it and its backward need."""
        kept = most = 0.0
        reductions, last = self._reductions, len(self._sections) - 1
        # A tied table's gradient from the head waits for the lookup's, and then for their sum.
        tied = self._tied * (self._execution.pipeline_parallel == 1)
        for index, gathered in enumerate(self._gathered()):
            cost, waiting = self._sections[index].cost, 0 if index == last else tied
            backward = cost.backward + reductions.in_backward[index] + waiting * (1 + (index == 0))
            after = reductions.after[index] + waiting * (index > 0)
            most = max(most, kept + gathered + max(cost.forward, backward, after))
            kept += cost.kept
            if self._execution.offload_activations and index in self._blocks[1:]:
                kept -= self._sections[index - 1].cost.kept
        return kept, most

    def _gathered(self) -> list[int]:
        """For each section, the whole weights: the embedding, the head, and up to two blocks."""
        if self._execution.sharding != PARAMETERS:
            return [0] * len(self._sections)
        embedding, *blocks, head = (
            sum(p.bytes for p in section.parameters if is_cut(self._execution, p))
            for section in self._sections
        )
        around = [0, *blocks, 0]
        both = [size + max(around[n], around[n + 2]) for n, size in enumerate(blocks)]
        return [embedding + head + size for size in (0, *both, 0)]

    def _step(self) -> float:
        """What completing the gradients, clipping them and the update need."""
        narrow = [p.values for p in self._parameters if p.is_trained and p.itemsize < 4]
        tied = self._tied * (self._execution.pipeline_parallel > 1)
        return max(self._reductions.in_step + tied, 8 * max(narrow, default=0))
