"""The settings of a run: what is learnt, and how the ranks share the work."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vendor_layers.core.layout import whole_number
from vendor_layers.core.sharding_levels import STATE
from vendor_layers.errors import UsageError

if TYPE_CHECKING:
    from vendor_layers.models import Config

ALL_LINEAR = "all-linear"
USUAL_LENGTH = 512
DECAYS = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}
_WARMUP_SHARE = 0.05


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _require_whole(settings: object, least: int, *fields: str) -> None:
    for field in fields:
        if (value := getattr(settings, field)) is not None:
            whole_number(option(field), value, least)


@dataclass(frozen=True)
class Recipe:
    """All that decides the result, beside the model and the data. Each field is an option.

    None stands for a default that depends on the data or on another field.
    """

    full: bool = False
    quantize: str | None = None
    lora_r: int = 8
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: str = ALL_LINEAR
    steps: int | None = None
    epochs: float | None = None
    length: int | None = None
    batch: int = 4
    learning_rate: float | None = None
    warmup_steps: int | None = None
    decay: str = "cosine"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    held_out: float | None = None
    encoding: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _require_whole(self, 1, "lora_r", "steps", "batch")
        _require_whole(self, 2, "length")
        _require_whole(self, 0, "warmup_steps", "seed")
        for field in ("lora_alpha", "epochs", "learning_rate"):
            if (value := getattr(self, field)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{option(field)} must be a number above 0, not {value}.")
        limits = {"lora_dropout": 1, "held_out": 1, "seed": 2**31}
        for field in ("weight_decay", "max_grad_norm", *limits):
            value, limit = getattr(self, field), limits.get(field, math.inf)
            if value is not None and not 0 <= value < limit:
                raise UsageError(
                    f"{option(field)} must be at least 0 and less than {limit}, not {value}."
                )
        if self.steps is not None and self.epochs is not None:
            raise UsageError("Give --steps or --epochs, and not both.")
        if self.full and self.quantize:
            raise UsageError("Quantised weights are frozen. Leave out --quantize, or --full.")
        for field in ("lora_r", "lora_alpha", "lora_dropout", "lora_targets") * self.full:
            if getattr(self, field) != getattr(Recipe, field):
                raise UsageError(f"--full trains no adapter. Leave out {option(field)}, or --full.")

    def total_steps(self, rows: int) -> int:
        steps = self.steps or math.ceil(round((self.epochs or 1) * math.ceil(rows / self.batch), 6))
        if (self.warmup_steps or 0) > steps:
            raise UsageError(
                f"--warmup-steps is {self.warmup_steps}, but the run has only {steps} step(s)."
            )
        return max(steps, 1)

    def rate_at(self, step: int, steps: int) -> float:
        """Steps count from 1, and none has a rate of 0."""
        peak = self.learning_rate or (2e-5 if self.full else 2e-4)
        warmup = int(steps * _WARMUP_SHARE) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        return peak * DECAYS[self.decay]((step - warmup - 1) / (steps - warmup))


@dataclass(frozen=True)
class Execution:
    """How a recipe is carried out. These may change when a run resumes. Each field is an option."""

    ranks: int | None = None
    tensor_parallel: int | None = None
    data_parallel: int | None = None
    pipeline_parallel: int = 1
    context_parallel: int = 1
    expert_parallel: int = 1
    tp_y: int = 1
    sequence_parallel: bool = False
    accumulation: int = 1
    recompute: bool = False
    sharding: str | None = None
    offload_optimizer: bool = False
    offload_activations: bool = False
    save_every: int | None = None
    evaluate_every: int | None = None
    no_merge: bool = False

    def __post_init__(self) -> None:
        _require_whole(self, 1, *(f for f, kind in self.__annotations__.items() if "int" in kind))
        tensor, data = self.tensor, self.data
        if self.ranks not in (None, self.world):
            raise UsageError(
                f"{self.ranks} rank(s) are not tensor {tensor} times data {data} times pipeline "
                f"{self.pipeline_parallel} times context {self.context_parallel}. Change a degree, "
                f"or give --ranks {self.world}."
            )
        for field, axis, size in (("expert_parallel", "data", data), ("tp_y", "tensor", tensor)):
            if size % getattr(self, field):
                raise UsageError(f"{option(field)} must divide the {axis} degree, which is {size}.")
        if self.sharding and data == 1:
            raise UsageError(
                "--sharding shares the model among the data ranks, and there is only one. Give "
                "more --ranks, or leave it out."
            )
        if self.sharding not in (None, STATE) and self.pipeline_parallel > 1:
            raise UsageError(f"A pipeline takes only --sharding {STATE}.")

    def _left_by(self, degree: int) -> int:
        return (self.ranks or 0) // (degree * self.pipeline_parallel * self.context_parallel)

    @property
    def tensor(self) -> int:
        """It takes the ranks that no option has claimed, since that saves the most memory."""
        left = self._left_by(self.data_parallel or self.expert_parallel)
        left *= not self.sharding or self.data_parallel is not None  # or the data axis takes them
        return self.tensor_parallel or left or self.tp_y

    @property
    def data(self) -> int:
        return self.data_parallel or self._left_by(self.tensor) or self.expert_parallel

    @property
    def world(self) -> int:
        return self.tensor * self.data * self.pipeline_parallel * self.context_parallel

    def require_fit(self, recipe: Recipe) -> None:
        if (parts := self.data * self.accumulation) > recipe.batch:
            raise UsageError(
                f"--batch is the number of rows in a whole step, and {recipe.batch} cannot be "
                f"shared among {self.data} data rank(s) with --accumulation {self.accumulation}. "
                f"Give --batch {parts} or more."
            )
        if self.no_merge and recipe.full:
            raise UsageError("With --full, the merged model is the result. Leave out --no-merge.")
        if self.tp_y > 1 and not recipe.full:
            raise UsageError("The 2-D layers take no adapters. Add --full, or leave out --tp-y.")


def require_suited(config: Config, recipe: Recipe, execution: Execution) -> None:
    """Refuse the options that this model cannot take."""
    if (recipe.length or 0) > (config.max_position_embeddings or math.inf):
        raise UsageError(
            f"--length is {recipe.length}, but the model has only "
            f"{config.max_position_embeddings} positions."
        )
    if execution.pipeline_parallel > config.num_hidden_layers:
        raise UsageError(
            f"The model has {config.num_hidden_layers} layers, so --pipeline-parallel can be "
            "no more than that."
        )
    if execution.expert_parallel > 1 and not config.num_experts:
        raise UsageError("The model has no experts. Leave out --expert-parallel.")
