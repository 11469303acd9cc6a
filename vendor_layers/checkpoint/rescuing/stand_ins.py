"""What each rank would have reported to a save, and which survivors write in a lost one's place.

It is pure, so every survivor comes to the same result.
"""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.native import rank_files
from vendor_layers.checkpoint.live.saving import Report, WriteTask, own_digests
from vendor_layers.checkpoint.rescuing.deposits import (
    EXTRA,
    OPTIMIZER,
    SCALER,
    STREAM,
    TENSOR,
    Deposit,
    Holding,
    Values,
)
from vendor_layers.errors import CheckpointError
from vendor_layers.mesh.axes import PIPELINE

# The manifest joins these over the ranks, and a lost rank has nothing to add to its replicas'.
_JOINED: Report = {"encodings": {}, "adapted": [], "trained": [], "unknown_parts": [], "linear": []}


@dataclass
class Part:
    """One rank's part of the checkpoint.

    Attributes:
        writer: The survivor that writes `own_file` and `copies`.
        sources: By section and name, the survivor that has each of its other tensors.
    """

    report: Report
    own_file: bytes
    writer: int
    copies: list[WriteTask] = field(default_factory=list)
    sources: dict[tuple[str, str], int] = field(default_factory=dict)


def key_of(line: Sequence[Any]) -> tuple[str, str]:
    """The section and the name of one of a report's `tensors`."""
    return line[0], line[1][0]


def _owner(line: Sequence[Any]) -> tuple[str, str]:
    section, name = key_of(line)
    return section, name if section == "model" else name.rpartition("/")[0]


def parts_of(deposits: Sequence[Deposit | None], reports: Mapping[int, Report]) -> list[Part]:
    """From each rank's deposit at one step, and the `Survey` of each survivor that is at it.

    Raises a `CheckpointError` that says what no survivor has.
    """
    if None in deposits:
        raise CheckpointError(f"no survivor has the random state of rank {deposits.index(None)}")
    everyone = [deposit for deposit in deposits if deposit]
    lendable = {rank: _lendable(everyone[rank]) for rank in sorted(reports)}
    witnesses = [everyone[rank] for rank in reports]
    parts = []
    for rank, deposit in enumerate(everyone):
        values = final_values(rank, deposit, witnesses)
        if rank in reports:
            sources = dict.fromkeys(map(key_of, reports[rank]["tensors"]), rank)
            part = Part(dict(reports[rank]), b"", rank, sources=sources)
        else:
            part = _borrowed(rank, deposit, lendable, reports)
        parts.append(_with_values(part, values, deposit.holdings))
    return parts


def final_values(rank: int, deposit: Deposit, witnesses: Sequence[Deposit]) -> Values:
    """A rank's values after the update. If it died in there, they went the way of the survivors'.

    All ranks run the same block. So a value that it changed nowhere has stayed, and one that was
    equal to a survivor's still is.
    """
    if deposit.changes is not None:
        return deposit.before | deposit.changes
    values = dict(deposit.before)
    for key, text in deposit.before.items():
        if any(key in (witness.changes or ()) for witness in witnesses):
            alike = [witness for witness in witnesses if witness.before.get(key) == text]
            outcomes = {(witness.changes or {}).get(key, text) for witness in alike}
            if len(outcomes) != 1:
                raise CheckpointError(
                    f"rank {rank} did not finish the update, which changes {key} differently on "
                    "each rank"
                )
            (values[key],) = outcomes
    return values


def _lendable(deposit: Deposit) -> set[Holding]:
    """Its holdings, other than those that it has copied into the deposit."""
    copied = {("model", key.removeprefix(TENSOR)) for key in deposit.before if TENSOR in key}
    return {h for h in deposit.holdings if (h.section, h.name) not in copied}


def _borrowed(
    rank: int, deposit: Deposit, lendable: Mapping[int, set[Holding]], reports: Mapping[int, Report]
) -> Part:
    wanted, lenders = _lendable(deposit), {}
    nearest = sorted(lendable, key=lambda other: -len(lendable[other] & wanted))  # a replica first
    for holding in (holding for holding in deposit.holdings if holding in wanted):
        if (lender := next((r for r in nearest if holding in lendable[r]), None)) is not None:
            lenders[holding.section, holding.name] = lender
        elif holding.is_needed:
            what = holding.name if holding.section == "model" else f"state for {holding.name}"
            raise CheckpointError(f"no survivor holds rank {rank}'s {what}")
    lines, sources, shared = [], {}, Report()
    for lender in sorted(set(lenders.values())):
        shared |= reports[lender]["shared"]
        for line in reports[lender]["tensors"]:
            if lenders.get(_owner(line)) == lender:
                lines.append(line)
                sources[key_of(line)] = lender
    report = _JOINED | {
        "place": deposit.place,
        "stage": deposit.place[PIPELINE],
        "shared": shared,
        "updated": [h.name for h in deposit.holdings if h.section != "model" and h.is_needed],
        "tensors": lines,
    }
    return Part(report, b"", nearest[0], sources=sources)


def _with_values(part: Part, values: Values, holdings: Sequence[Holding]) -> Part:
    """They replace what a survivor has by now, since it may have begun the next step."""
    lines, streams = {key_of(line): line for line in part.report["tensors"]}, {}
    for key, text in values.items():
        if key.startswith(STREAM):
            streams[key.removeprefix(STREAM)] = json.loads(text)
        elif key.startswith(TENSOR):
            copy, name = json.loads(text), key.removeprefix(TENSOR)
            lines["model", name] = _, _, dtype, _, place, _ = copy["line"]
            get = functools.partial(np.frombuffer, base64.b64decode(copy["bytes"]), STORAGE[dtype])
            form = tuple(copy["shape"]), copy["is_run"], tuple(place)
            part.copies.append(WriteTask("model", name, dtype, *form, get))
            part.sources.pop(("model", name), None)
    part.own_file = rank_files.encode(streams, json.loads(values[EXTRA])["extra"])
    order = {(holding.section, holding.name): n for n, holding in enumerate(holdings)}
    part.report |= {
        "tensors": sorted(lines.values(), key=lambda line: order.get(_owner(line), len(order))),
        "digests": own_digests(part.own_file),
        "optimizer": json.loads(values[OPTIMIZER]),
        "scaler": json.loads(values[SCALER]),
    }
    return part
