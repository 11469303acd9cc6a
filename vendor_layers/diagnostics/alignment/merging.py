"""Makes the record of a job from those of its ranks.

A parameter says which part of it each rank has. An activation does not, but its fingerprints tell:
ranks that share a batch hold copies if theirs are equal, and otherwise parts, which add up.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vendor_layers.diagnostics.alignment.contents import (
    DATA,
    EVALUATION,
    FINISHED,
    OF_PARAMETERS,
    OPEN,
    RUNNING,
    SKIPPED,
    UPDATE,
    UPDATED,
    RunRecord,
    StepRecord,
)
from vendor_layers.diagnostics.alignment.fingerprints import Fingerprint, distance

# The axes of a rank's coordinates. Along the first three, ranks have one batch.
AXES = TENSOR_X, TENSOR_Y, CONTEXT, BATCH, PIPELINE = (
    "tensor_x",
    "tensor_y",
    "context",
    "batch",
    "pipeline",
)
_COPIES = 1e-5  # copies are nearly always equal to the last bit

Pieces = list[tuple[RunRecord, Fingerprint]]


def merged(ranks: Sequence[RunRecord]) -> RunRecord:
    """It has the steps that all of them reached."""
    first = ranks[0]
    errors = [rank for rank in ranks if rank.ending not in (FINISHED, RUNNING)]
    failed = min(errors, key=lambda rank: rank.written, default=None)
    ending = RUNNING if any(rank.ending == RUNNING for rank in ranks) else FINISHED
    whole = replace(
        first,
        rank=-1,
        ending=failed.ending if failed else ending,
        coordinates={},
        dtypes=_union(rank.dtypes for rank in ranks),
        notes=_union(rank.notes for rank in ranks),
        layers={},
        parameters={},
        steps=[_step(ranks, index) for index in range(min(len(rank.steps) for rank in ranks))],
    )
    for rank in ranks:
        for name, layer in rank.layers.items():
            known = whole.layers.get(name, layer)
            ran, order = _union([known.ran, layer.ran]), min(known.order, layer.order)
            whole.layers[name] = replace(known, ran=ran, order=order)
        for name, parameter in rank.parameters.items():
            whole.parameters.setdefault(name, parameter)
    return whole


def _union(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _step(ranks: Sequence[RunRecord], index: int) -> StepRecord:
    pieces: defaultdict[tuple[str, str, int], Pieces] = defaultdict(list)
    steps = [rank.steps[index] for rank in ranks]
    for rank, step in zip(ranks, steps, strict=True):
        for kind, named in step.fingerprints.items():
            for name, fingerprints in named.items():
                for number, fingerprint in enumerate(fingerprints):
                    pieces[kind, name, number].append((rank, fingerprint))
    endings = {step.ending for step in steps}
    ending = next(ending for ending in (OPEN, SKIPPED, UPDATED, *endings) if ending in endings)
    whole = StepRecord(ending, any(step.has_padding for step in steps))
    repeats = {phase: _is_one_batch(pieces, phase) for phase in ("", EVALUATION)}
    for (kind, name, _), found in pieces.items():
        if kind in OF_PARAMETERS:
            total = _parameter(found, kind)
        else:
            total = _activation(found, repeats[EVALUATION * kind.startswith(EVALUATION)])
        whole.fingerprints.setdefault(kind, {}).setdefault(name, []).append(total)
    return whole


def _sum(fingerprints: Iterable[Fingerprint]) -> Fingerprint:
    return functools.reduce(operator.add, fingerprints)


def _parameter(pieces: Pieces, kind: str) -> Fingerprint:
    """Each part counts once. How far its copies are apart is kept, since that is a fault."""
    parts: dict[str, tuple[int, Fingerprint]] = {}
    for rank, piece in pieces:
        holder, kept = parts.setdefault(piece.part, (rank.rank, piece))
        if piece.nans + piece.infinities > kept.nans + kept.infinities:
            parts[piece.part] = rank.rank, piece
        elif kind != UPDATE and (apart := min(distance(kept, piece), 2.0)) > kept.spread:
            parts[piece.part] = (
                holder,
                replace(kept, spread=apart, spread_ranks=[holder, rank.rank]),
            )
    return replace(_sum(part for _, part in parts.values()), part="", calls=1)


def _are_copies(pieces: Sequence[Fingerprint]) -> bool:
    first = pieces[0].unpaired()
    return all(
        (x.part, x.count, x.nans, x.infinities)
        == (first.part, first.count, first.nans, first.infinities)
        and distance(first, x) <= _COPIES
        for x in pieces[1:]
    )


def _is_one_batch(pieces: dict[tuple[str, str, int], Pieces], phase: str) -> bool:
    """Whether all the ranks had the same data, as under groups that fleet does not know of."""
    data = [[x for _, x in found] for key, found in pieces.items() if key[0] == phase + DATA]
    return bool(data) and all(map(_are_copies, data))


def _activation(pieces: Pieces, is_one_batch: bool) -> Fingerprint:
    placed = [(tuple(rank.coordinates.get(axis, 0) for axis in AXES), x) for rank, x in pieces]
    for axis in AXES:
        lines: defaultdict[tuple[int, ...], list[Fingerprint]] = defaultdict(list)
        for coordinates, piece in placed:
            lines[coordinates[1:]].append(piece)
        shares_batch = axis in (TENSOR_X, TENSOR_Y, CONTEXT) or (axis == BATCH and is_one_batch)
        placed = [
            (rest, _of_one_batch(line, axis) if shares_batch else _sum(line))
            for rest, line in lines.items()
        ]
    return placed[0][1]


def _of_one_batch(line: list[Fingerprint], axis: str) -> Fingerprint:
    first = line[0]
    if _are_copies(line):  # though their inputs may be parts
        is_paired = all(distance(first, other) <= _COPIES for other in line[1:])
        return first if is_paired else first.unpaired()
    total = _sum(line)
    if axis == CONTEXT:
        return total
    return replace(total, calls=first.calls, terms=first.terms * (1 if first.part else len(line)))
