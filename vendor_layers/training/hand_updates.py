"""Notices a loop that updates weights by hand, with nothing to complete its gradients.

Data ranks need not run backward equally often, so they cannot meet here. Each posts the checksums
that its weights have gone through, and reads another rank's once they are there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from vendor_layers.comm.rendezvous import Board
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, TENSOR, current_mesh
from vendor_layers.mesh.checksums import checksum
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.groups import all_ranks
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.training.replicas import OWN_ON_PURPOSE
from vendor_layers.training.watch import watch_of

_HISTORY = "vendor_hand_updates"
_UPDATES = 3
_PASSES_WITHOUT_WAITING = 8  # on an accelerator, where they are mostly one step's accumulation
_MOST_PASSES = 256


@dataclass
class _History:
    """`checksums` has, by name, each parameter's first value and then one after each update."""

    passes: int = 0
    checksums: dict[str, list[str]] = field(default_factory=dict)
    board: Board | None = None


def _checksum(parameter: Tensor) -> str:
    return str(checksum(parameter).tolist())


@paddle.no_grad()
def check_hand_updates(parameters: Sequence[Tensor], has_collectives: bool) -> None:
    """After a backward through these. Raise if each update has left replicas different."""
    mesh, me = current_mesh(), paddle.distributed.get_rank()
    axes = [
        axis
        for axis in (*BATCH_AXES, CONTEXT, *[TENSOR] * has_collectives)
        if mesh.is_running(axis)
    ]
    if not axes or not parameters or any(watch_of(p).is_attended for p in parameters):
        return
    whole = [p for p in parameters if (r := record_of(p)).is_synchronised and not r.real_splits]
    if (witness := min(whole, key=lambda parameter: parameter.name, default=None)) is None:
        return
    history: _History = vars(witness).setdefault(_HISTORY, _History())
    history.passes += 1
    first_pass = 0 if witness.place.is_cpu_place() else _PASSES_WITHOUT_WAITING
    if not first_pass < history.passes <= _MOST_PASSES:
        return
    if history.board is not None:
        line = next(line for line in mesh.lines(*axes) if me in line)
        other = line[line[0] == me]
        if not history.board.silent_ranks([other]):
            history.passes = _MOST_PASSES
            _compare(whole, history.checksums, history.board.read(other), sorted([me, other]))
    elif history.checksums.get(witness.name, [])[-1:] != [_checksum(witness)]:
        for parameter in whole:
            history.checksums.setdefault(parameter.name, []).append(_checksum(parameter))
        if len(history.checksums[witness.name]) > _UPDATES:
            history.board = Board(all_ranks(), f"updates by hand of {witness.name}")
            history.board.post(history.checksums)


def _compare(
    parameters: Sequence[Tensor],
    mine: dict[str, list[str]],
    theirs: dict[str, list[str]],
    ranks: list[int],
) -> None:
    for parameter in parameters:
        own, other = mine.get(parameter.name, []), theirs.get(parameter.name, [])
        if min(len(set(own)), len(set(other))) > _UPDATES and set(own[1:]).isdisjoint(other[1:]):
            raise UsageError(
                f"{Owners().name_of(parameter)} has drifted apart on ranks {ranks}. Each has only "
                "a part of its gradient, and this loop updates it by hand. Use one of Paddle's "
                "optimizers, or build an mpu.GradientReducer and call reducer.finish() before each "
                f"update. {OWN_ON_PURPOSE}"
            )
