"""Notices a loop that updates weights by hand, with nothing to complete its gradients.

Data ranks need not run backward equally often, so they cannot meet here. Each posts the checksums
that its weights have gone through, and reads another rank's once they are there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from vendor_layers.comm.mailboxes import Board
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, TENSOR, current_mesh
from vendor_layers.mesh.checksums import checksum
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.groups import all_ranks
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.training.gradient_hooks import hooks_of
from vendor_layers.training.replica_check import OWN_ON_PURPOSE

_HISTORY = "vendor_hand_updates"
_UPDATES = 3
_PASSES_WITHOUT_WAITING = 8  # on an accelerator, where they are mostly one step's accumulation
_MOST_PASSES = 256


@dataclass
class _UpdateHistory:
    """Of one model. `checksums` has those of all its whole parameters, once for each update."""

    passes: int = 0
    checksums: list[list[str]] = field(default_factory=list)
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
    if not axes or not parameters or any(hooks_of(p).is_attended for p in parameters):
        return
    whole = [p for p in parameters if (r := record_of(p)).is_synchronised and not r.real_splits]
    if not whole or not all(map(has_value, whole)):  # sharding has released some
        return
    history: _UpdateHistory = vars(witness := whole[0]).setdefault(_HISTORY, _UpdateHistory())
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
    elif not history.checksums or history.checksums[-1][0] != _checksum(witness):
        history.checksums.append(list(map(_checksum, whole)))
        if len(history.checksums) > _UPDATES:
            history.board = Board.next_of(
                all_ranks(), f"updates by hand of {[p.shape for p in whole[:8]]}"
            )
            history.board.post(history.checksums)


def _compare(
    parameters: Sequence[Tensor], mine: list[list[str]], theirs: list[list[str]], ranks: list[int]
) -> None:
    if {len(row) for row in (*mine, *theirs)} != {len(parameters)}:
        return  # the passes have used different parameters
    for index, parameter in enumerate(parameters):
        own, other = ([row[index] for row in rows] for rows in (mine, theirs))
        if min(len(set(own)), len(set(other))) > _UPDATES and set(own[1:]).isdisjoint(other[1:]):
            raise UsageError(
                f"{Owners().name_of(parameter)} has drifted apart on ranks {ranks}. Each has only "
                "a part of its gradient, and this loop updates it by hand. Use one of Paddle's "
                "optimizers, or build an mpu.GradientReducer and call reducer.finish() before each "
                f"update. {OWN_ON_PURPOSE}"
            )
