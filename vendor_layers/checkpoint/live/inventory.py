"""Joins the ranks' lists of tensors into one, and picks the rank that writes each shard. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import are_replicas
from vendor_layers.checkpoint.formats.stored import Piece, Split
from vendor_layers.errors import CheckpointError
from vendor_layers.layout import Layout


@dataclass
class Entry:
    """A tensor of the whole job.

    Attributes:
        splits: At least one, even if its layout has no axis.
        writers: The global rank that writes each (shard's number, first element, end).
    """

    dtype: str
    splits: tuple[Split, ...]
    stages: set[int] = field(default_factory=set)
    writers: dict[tuple[int, ...], int] = field(default_factory=dict)


def combine(
    reports: Sequence[dict[str, Any]],
) -> tuple[dict[tuple[str, str], Entry], dict[str, str]]:
    """The entries by section and name, and the aliases of tied tensors."""
    entries: dict[tuple[str, str], Entry] = {}
    holders: dict[tuple[str, str, tuple[int, ...]], list[tuple[int, Any]]] = defaultdict(list)
    aliases: dict[str, str] = {}
    for rank, report in enumerate(reports):
        for section, (name, *others), dtype, splits, place, sample in report["tensors"]:
            mine = Entry(dtype, tuple(Split(Layout.from_dict(d), *rest) for d, *rest in splits))
            entry = entries.setdefault((section, name), mine)
            if (entry.dtype, entry.splits) != (dtype, mine.splits):
                raise CheckpointError(
                    f"The ranks disagree about {name}: rank {rank} has {_words(mine)}, and an "
                    f"earlier rank has {_words(entry)}. Build the same model on every rank, and "
                    "declare splits with mpu.set_tensor_model_parallel_attributes."
                )
            entry.stages.add(report["stage"])
            holders[section, name, tuple(place)].append((rank, sample))
            aliases.update(dict.fromkeys(others, name))
    for (section, name, place), found in holders.items():
        _require_replicas(name, found, reports)
        entries[section, name].writers[place] = found[0][0]
    for (_, name), entry in entries.items():
        _require_complete(name, entry)
    return entries, {a: name for a, name in aliases.items() if ("model", a) not in entries}


def _require_complete(name: str, entry: Entry) -> None:
    first, *further = entry.splits
    reached = [0] * math.prod(split.degree for split in entry.splits)
    for rank, start, stop in sorted(entry.writers):
        reached[rank] = stop if start == reached[rank] else -1
    for rank, count in enumerate(reached):
        if count != math.prod(
            Piece.of(first.layout, first.degree, rank, "", further=further).shape
        ):
            raise CheckpointError(
                f"The running ranks do not hold all of {name}: shard {rank} of {len(reached)} is "
                "incomplete. Save from a job that has every shard."
            )


def _words(entry: Entry) -> str:
    real = [f"split {s.degree} ways on axis {s.layout.axis}" for s in entry.splits if s.degree > 1]
    return f"{entry.dtype} {list(entry.splits[0].layout.shape)} {' and '.join(real) or 'unsplit'}"


def _require_replicas(
    name: str, found: list[tuple[int, Any]], reports: Sequence[dict[str, Any]]
) -> None:
    """Only one copy is written, so copies that differ would be lost without a word."""
    first, expected = found[0]
    for rank, sample in found[1:]:
        if expected is None or sample == expected:
            continue
        if are_replicas(np.array(expected), np.array(sample), "float64"):
            continue
        if reports[rank]["stage"] != reports[first]["stage"]:
            remedy = "Stages must name layers by their place in the whole model."
        else:
            remedy = (
                "If it is split, declare how with mpu.set_tensor_model_parallel_attributes. "
                "If not, give the ranks one seed, or let mpu.GradientReducer broadcast it."
            )
        raise CheckpointError(
            f"Ranks {first} and {rank} hold different values for {name}, and no layout says "
            f"why. {remedy}"
        )
