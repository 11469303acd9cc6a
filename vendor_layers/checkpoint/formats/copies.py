"""Which copy a rank gets of a tensor that differed between the ranks that saved it.

Along an axis whose size is unchanged, a rank gets the copy of its own place. If several copies
remain, one stands for all only if it alone was trained, or if they are running statistics.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats.dtypes import FLOATS
from vendor_layers.checkpoint.formats.stored import TENSOR, Contents, Stored
from vendor_layers.errors import CheckpointError

PIPELINE = "pipeline"
Place = Mapping[str, int]


@dataclass(frozen=True)
class Position:
    """Where a reader stands. The default is on no mesh, as an offline command is.

    Attributes:
        axes, place: The size of each axis, and the reader's index along it.
        uses: The entries of a `PipelineLayer` at which the reader's stage uses a shared layer.
    """

    axes: Place = field(default_factory=dict)
    place: Place = field(default_factory=dict)
    uses: Sequence[int] = ()

    def matches(self, contents: Contents, place: Place, axes: Iterable[str]) -> bool:
        assert contents.job is not None
        unchanged = (axis for axis in axes if self.axes.get(axis) == contents.job["axes"][axis])
        return all(place[axis] == self.place[axis] for axis in unchanged)


def is_statistic(name: str) -> bool:
    """Whether it is a batch norm's running mean or variance."""
    return name.rpartition(".")[2] in ("_mean", "_variance")


def refusal(
    folder: Path, name: str, along: Sequence[str], is_tensor: bool = True
) -> CheckpointError:
    remedy = (
        "Stages should name layers by their place in the whole model, and tie what they share"
        if PIPELINE in along
        else "If it is split, declare how with mpu.set_tensor_model_parallel_attributes"
    )
    return CheckpointError(
        f"{name} in {folder} differs along the {' and '.join(along)} axis, and no copy stands for "
        "the others. Load it at the degrees of its save, or keep only the first rank's values "
        "with first_copy=True or --first-copy." + f" {remedy}." * is_tensor
    )


def holders(contents: Contents, stored: Stored, position: Position) -> list[tuple[Place, Stored]]:
    """The place and the copy of each saving rank that the reader takes over from."""
    assert stored.copies is not None and contents.job is not None
    copies, ranks = stored.copies, contents.job["ranks"]
    found = [(ranks[rank]["place"], copy) for rank, copy in sorted(copies.by_rank.items())]
    along = list(copies.along)
    if position.uses and copies.uses:  # the stages may be cut elsewhere now
        stages = {stage for stage, uses in copies.uses.items() if set(uses) & set(position.uses)}
        found = [holder for holder in found if holder[0][PIPELINE] in stages]
        along = [axis for axis in along if axis != PIPELINE]
    found = [holder for holder in found if position.matches(contents, holder[0], along)]
    return [holder for holder in found if holder[0][PIPELINE] in copies.trained] or found


def choose(
    contents: Contents, stored: Stored, position: Position, first_copy: bool = False
) -> Stored | None:
    """None if the ranks in that position had no such tensor."""
    if stored.copies is None:
        return stored
    found = holders(contents, stored, position)
    if not found:
        return None
    first, every = found[0][1], [copy for _, copy in found]
    if first_copy or all(copy is first for copy in every):
        return first
    kinds = {(place[PIPELINE], place[TENSOR], copy.dtype, copy.layout) for place, copy in found}
    is_whole = all(len(copy.pieces) == 1 for copy in every)
    if is_statistic(stored.name) and len(kinds) == 1 and is_whole and first.dtype in FLOATS:
        mean = replace(first.pieces[0], mean_of=tuple(copy.pieces[0] for copy in every))
        return replace(first, pieces=(mean,))
    raise refusal(contents.folder, stored.name, stored.copies.along)


def one_for_all(contents: Contents, stored: Stored, first_copy: bool = False) -> Stored:
    return choose(contents, stored, Position(), first_copy) or stored


def keep_one(contents: Contents, sections: Iterable[str], first_copy: bool) -> None:
    for tensors in (contents.tensors[section] for section in sections):
        tensors |= {name: one_for_all(contents, s, first_copy) for name, s in tensors.items()}


def setting(contents: Contents, key: str, position: Position, first_copy: bool) -> Any:
    """The `optimizer` or the `scaler` of the manifest, or the rank's own if the ranks' differed."""
    ranks = [rank for rank in (contents.job or {}).get("ranks", ()) if key in rank]
    if not ranks:
        return getattr(contents, key)
    found = [rank for rank in ranks if position.matches(contents, rank["place"], rank["place"])]
    if len({json.dumps(rank[key]) for rank in found}) > 1 and not first_copy:
        along = [axis for axis in found[0]["place"] if len({r["place"][axis] for r in found}) > 1]
        what = "The learning rate" if key == "optimizer" else "The loss scale"
        raise refusal(contents.folder, what, along, is_tensor=False)
    return found[0][key]
