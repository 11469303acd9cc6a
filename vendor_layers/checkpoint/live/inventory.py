"""Joins the ranks' lists of tensors into one, and picks the rank that writes each shard. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.reader import join_checksums
from vendor_layers.checkpoint.formats.stored import Piece
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import CheckpointError
from vendor_layers.mesh.axes import CONTEXT, DATA, PIPELINE, SHARDING, TENSOR

Run = tuple[int, ...]  # a shard's number, its first element and its end


class _Holder(NamedTuple):
    rank: int
    run: Run
    checksum: int


@dataclass
class Version:
    """One whole tensor. Replicas that are equal bit for bit share it.

    Attributes:
        splits: At least one, even if its layout has no axis.
        writers: The global rank that writes each run.
        ranks: All that hold a run of it.
    """

    dtype: str
    splits: tuple[Shard, ...]
    writers: dict[Run, int]
    ranks: set[int] = field(default_factory=set)


@dataclass
class Entry:
    """A tensor of the whole job. `along` has the axes along which its ranks differ."""

    versions: list[Version]
    stages: set[int]
    along: list[str]

    def is_written_by(self, rank: int, run: Run) -> bool:
        return any(version.writers.get(run) == rank for version in self.versions)


def combine(
    reports: Sequence[dict[str, Any]],
) -> tuple[dict[tuple[str, str], Entry], dict[str, str]]:
    """The entries by section and name, and the aliases of tied tensors."""
    held: dict[tuple[str, str], dict[Any, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    updaters: dict[str, list[int]] = defaultdict(list)
    aliases: dict[str, str] = {}
    for rank, report in enumerate(reports):
        for section, (name, *others), dtype, splits, run, checksum in report["tensors"]:
            form = dtype, tuple(Shard(Layout.from_dict(d), n, 0, over) for d, n, over in splits)
            held[section, name][form, report["stage"]].append(_Holder(rank, tuple(run), checksum))
            aliases.update(dict.fromkeys(others, name))
        for name in report["updated"]:
            updaters[name].append(rank)
    entries, places = {}, [report["place"] for report in reports]
    for (section, name), groups in held.items():
        versions: dict[Any, Version] = {}
        for ((dtype, splits), _), holders in groups.items():
            for replica in _replicas(holders):
                new = Version(dtype, splits, {h.run: h.rank for h in reversed(replica)})
                _require_complete(name, new)
                version = versions.setdefault((dtype, splits, _checksums(replica, dtype)), new)
                version.ranks.update(holder.rank for holder in replica)
        # A parameter that has had no gradient on some rank has no optimizer state there.
        numbers = dict.fromkeys(updaters[name.rpartition("/")[0]] * (section == "optimizer"), -1)
        numbers |= {rank: n for n, found in enumerate(versions.values()) for rank in found.ranks}
        stages = {stage for _, stage in groups}
        entries[section, name] = Entry([*versions.values()], stages, _along(numbers, places))
    return entries, {a: name for a, name in aliases.items() if ("model", a) not in entries}


def _replicas(holders: list[_Holder]) -> Iterator[list[_Holder]]:
    """Ranks lie on a grid, so the nth holders of all the shards belong together."""
    by_run: dict[Run, list[_Holder]] = defaultdict(list)
    for holder in holders:
        by_run[holder.run].append(holder)
    if len({(holder.run, holder.checksum) for holder in holders}) == len(by_run):
        yield holders
        return
    for n in range(max(map(len, by_run.values()))):
        yield [found[n] for found in by_run.values() if n < len(found)]


def _checksums(replica: list[_Holder], dtype: str) -> frozenset[tuple[int, int]]:
    """Of each shard, however it is cut into runs."""
    shards: dict[int, int] = defaultdict(int)
    for (number, start, stop), checksum in sorted({holder[1:] for holder in replica}):
        size = (stop - start) * STORAGE[dtype].itemsize
        shards[number] = join_checksums(shards[number], checksum, size)
    return frozenset(shards.items())


def _along(numbers: Mapping[int, int], places: Sequence[Mapping[str, int]]) -> list[str]:
    """The fewest axes on which a rank's place tells the number of its version."""
    if len(set(numbers.values())) == 1:
        return []
    # Sharding goes first: which rank holds an optimizer's state there is of no consequence.
    axes = [SHARDING, TENSOR, CONTEXT, DATA, PIPELINE]
    for axis in list(axes):
        rest = [other for other in axes if other != axis]
        pairs = {(tuple(places[rank][a] for a in rest), n) for rank, n in numbers.items()}
        if len(pairs) == len(dict(pairs)):
            axes = rest
    return axes


def _require_complete(name: str, version: Version) -> None:
    first, *further = version.splits
    reached = [0] * math.prod(split.degree for split in version.splits)
    for rank, start, stop in sorted(version.writers):
        reached[rank] = stop if start == reached[rank] else -1
    for rank, count in enumerate(reached):
        piece = Piece.of(first.layout, first.degree, rank, "", further=further)
        if count != math.prod(piece.shape):
            raise CheckpointError(
                f"The running ranks do not hold all of {name}, as {version.dtype} "
                f"{list(first.layout.shape)}: shard {rank} of {len(reached)} is incomplete. Save "
                "from a job that has every shard, and declare one split on all its ranks."
            )
