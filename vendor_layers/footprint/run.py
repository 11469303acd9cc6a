"""The run whose memory is estimated, and each rank's share of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vendor_layers.core.layout import Layout, even_range, even_sizes
from vendor_layers.errors import UsageError
from vendor_layers.finetuning.recipe import USUAL_LENGTH, Execution, Recipe, require_suited
from vendor_layers.footprint.devices import DEVICES, FLOAT32, Kernels
from vendor_layers.models import Config


class Place(NamedTuple):
    """A rank's index along each axis. Ranks are numbered with the last counting fastest."""

    data: int
    pipeline: int
    context: int
    tensor: int


class Share(NamedTuple):
    """What a rank has of one micro-batch, and of the features of one layer.

    Attributes:
        length: Its tokens of each row.
        tokens: Those of all the rows.
        own_tokens: Those that it has between the layers, which are fewer under sequence parallel.
    """

    vocabulary: int
    heads: int
    kv_heads: int
    inner: int
    experts: int
    expert_inner: int
    shared_inner: int
    rows: int
    length: int
    tokens: int
    own_tokens: int


@dataclass(frozen=True)
class Run:
    """A run of `finetune`, but that its weights and activations may have 16 bits."""

    config: Config
    recipe: Recipe
    execution: Execution
    precision: str = FLOAT32
    device: str = "npu"

    def __post_init__(self) -> None:
        config, execution = self.config, self.execution
        execution.require_fit(self.recipe)
        require_suited(config, self.recipe, execution)
        if self.precision not in self.kernels.matmul:
            raise UsageError(
                f"An {self.device} cannot compute in {self.precision}. Give --precision "
                f"{' or '.join(self.kernels.matmul)}."
            )
        if self.length < execution.context_parallel:
            raise UsageError(f"--context-parallel can be no more than --length, {self.length}.")
        widths = self.expert_width, config.shared_expert_intermediate_size or math.inf
        if config.num_experts and min(widths) < execution.tensor:
            raise UsageError(
                f"Experts of width {min(widths)} cannot be split over {execution.tensor} tensor "
                "ranks. Give a lower --tensor-parallel."
            )

    @property
    def kernels(self) -> Kernels:
        return DEVICES[self.device]

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == FLOAT32 else 2

    @property
    def length(self) -> int:
        positions = self.config.max_position_embeddings or USUAL_LENGTH
        return self.recipe.length or min(USUAL_LENGTH, positions)

    @property
    def expert_width(self) -> int:
        return self.config.moe_intermediate_size or self.config.intermediate_size

    @property
    def rows_of_a_rank(self) -> int:
        return math.ceil(self.recipe.batch / self.execution.data)

    @property
    def rows(self) -> int:
        """In a micro-batch. Every data rank has as many, since short ones are padded."""
        return math.ceil(self.rows_of_a_rank / self.execution.accumulation)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.rows_of_a_rank / self.rows)

    def places(self) -> Iterator[Place]:
        """In the order of the ranks."""
        e = self.execution
        degrees = e.data, e.pipeline_parallel, e.context_parallel, e.tensor
        return itertools.starmap(Place, itertools.product(*map(range, degrees)))

    def layers_of(self, stage: int) -> range:
        stages = self.execution.pipeline_parallel
        return range(*even_range(self.config.num_hidden_layers, stages, stage))

    def share_of(self, place: Place) -> Share:
        config, execution = self.config, self.execution

        def split(count: int) -> int:
            return even_sizes(count, execution.tensor)[place.tensor]

        groups = execution.expert_parallel
        length = even_sizes(self.length, execution.context_parallel)[place.context]
        tokens = self.rows * length
        return Share(
            split(config.vocab_size),
            *heads_of(config.num_attention_heads, config.kv_heads, execution.tensor, place.tensor),
            split(config.intermediate_size),
            even_sizes(config.num_experts, groups)[place.data % groups],
            split(self.expert_width),
            split(config.shared_expert_intermediate_size),
            self.rows,
            length,
            tokens,
            split(tokens) if execution.sequence_parallel else tokens,
        )


def heads_of(heads: int, kv_heads: int, degree: int, rank: int) -> tuple[int, int]:
    """A rank's query heads, and the key-value heads that they read."""
    layout = Layout((heads + kv_heads,), 0, (heads, kv_heads), kv_heads=kv_heads)
    queries, keys = (stop - start for start, stop in layout.ranges(degree, rank))
    return queries, keys
