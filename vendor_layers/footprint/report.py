"""An estimate, and the meshes that fit, as text and as plain data."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from vendor_layers.core.byte_sizes import format_size
from vendor_layers.core.text_table import aligned
from vendor_layers.finetuning.recipe import Execution, option
from vendor_layers.footprint.ranks import Estimate, Footprint

_MOST_MESHES, _MOST_RUNS = 12, 3
_SETTINGS = (
    *("pipeline_parallel", "context_parallel", "expert_parallel", "sequence_parallel"),
    *("sharding", "accumulation", "recompute", "offload_optimizer", "offload_activations"),
)
_COLUMNS = ("weights", "gradients", "state", "activations", "working", "peak")
_PLAIN = {field.name: field.default for field in dataclasses.fields(Execution)}


class Card(NamedTuple):
    """`least` has the lowest peak of all that were tried."""

    size: int
    fitting: Sequence[Estimate]
    least: Estimate


def _settings(execution: Execution) -> dict[str, Any]:
    degrees = {"tensor_parallel": execution.tensor, "data_parallel": execution.data}
    return degrees | {field: getattr(execution, field) for field in _SETTINGS}


def options_of(execution: Execution) -> list[str]:
    """The words that ask `finetune` for it. The degrees imply the number of ranks."""
    words = []
    for field, value in _settings(execution).items():
        if value is True:
            words.append(option(field))
        elif value not in (1, _PLAIN[field]):
            words += option(field), str(value)
    return words


def to_dict(estimate: Estimate, card: Card | None) -> dict[str, Any]:
    run = estimate.run
    data = {
        "model_type": run.config.model_type,
        "device": run.device,
        "precision": run.precision,
        "length": run.length,
        "batch": run.recipe.batch,
        **_mesh_to_dict(estimate),
        "ranks": [
            {"rank": rank, **place._asdict(), **footprint._asdict(), "peak": footprint.peak}
            for rank, (place, footprint) in enumerate(
                zip(run.places(), estimate.ranks(), strict=True)
            )
        ],
    }
    if card is None:
        return data
    return data | {
        "card_size": card.size,
        "fits": estimate.peak <= card.size,
        "fitting": [*map(_mesh_to_dict, card.fitting)],
        "least": _mesh_to_dict(card.least),
    }


def _mesh_to_dict(estimate: Estimate) -> dict[str, Any]:
    execution = estimate.run.execution
    return {"mesh": _settings(execution), "options": options_of(execution), "peak": estimate.peak}


def to_text(estimate: Estimate, card: Card | None) -> str:
    run, recipe = estimate.run, estimate.run.recipe
    trained = "all weights" if recipe.full else f"LoRA of rank {recipe.lora_r}"
    trained += f" on {recipe.quantize} weights" * bool(recipe.quantize)
    lines = [
        f"Training {trained} in {run.precision}, with {recipe.batch} row(s) of {run.length:,} "
        "tokens in a step.",
        f"{run.execution.world} {run.device} rank(s): {_typed(estimate)}",
        "",
        *_table(estimate.ranks()),
    ]
    return "\n".join(lines if card is None else [*lines, "", *_verdict(estimate, card)])


def _typed(estimate: Estimate) -> str:
    return " ".join(options_of(estimate.run.execution)) or "no options"


def _table(footprints: Sequence[Footprint]) -> list[str]:
    """Ranks whose peaks are within 1% share the row of the fullest."""
    rows: list[tuple[Footprint, list[int]]] = []
    for rank, footprint in sorted(enumerate(footprints), key=lambda pair: -pair[1].peak):
        if not rows or footprint.peak < 0.99 * rows[-1][0].peak:
            rows.append((footprint, []))
        rows[-1][1].append(rank)
    columns = _COLUMNS + ("on_host",) * any(each.on_host for each in footprints)
    cells = [
        [_listed(sorted(ranks)), *(format_size(getattr(footprint, name)) for name in columns)]
        for footprint, ranks in sorted(rows, key=lambda row: min(row[1]))
    ]
    titles = [name.replace("_", " ").capitalize() for name in ("ranks", *columns)]
    return aligned([titles, *cells])


def _listed(ranks: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(texts[:_MOST_RUNS]) + f",... ({len(ranks)})" * (len(texts) > _MOST_RUNS)


def _verdict(estimate: Estimate, card: Card) -> list[str]:
    size, spare = format_size(card.size), card.size - estimate.peak
    if spare >= 0:
        lines = [f"That fits a card of {size}, with {format_size(spare)} to spare."]
    else:
        lines = [f"That does not fit a card of {size}: it needs {format_size(-spare)} more."]
    if not card.fitting:
        return [
            *lines,
            f"No other mesh fits. The least is {format_size(card.least.peak)}, with "
            f"{_typed(card.least)}. Try more ranks, a shorter --length, or fewer trained weights.",
        ]
    rows = [(format_size(each.peak), _typed(each)) for each in card.fitting[:_MOST_MESHES]]
    lines += ["", f"{len(card.fitting)} mesh(es) fit:", *aligned([("Peak", "Options"), *rows])]
    if more := len(card.fitting) - len(rows):
        lines.append(f"And {more} more, which --json lists.")
    return lines
