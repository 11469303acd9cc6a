"""A stage's exchanges with its neighbours, on the backend's communicator.

The stages form a ring, since an interleaved schedule goes from the last back to the first.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator, calls, mailboxes
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.storage import take_over_memory

Tensors: TypeAlias = Tensor | Sequence[Tensor] | None
_SHAPES = calls.describe("transfer of the next activations' shapes", "text", (), ())


def exchange(
    comm: Communicator,
    *,
    to_previous: Tensors,
    from_previous: Tensors,
    to_next: Tensors,
    from_next: Tensors,
) -> None:
    """Send the `to_` tensors, and fill the `from_` ones.

    A send waits for its receiver. So all stages take the ring's links in one order, in which none
    can wait in a circle: even links first, which lets half of them run at once.
    """
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    # A link has the number of its earlier stage. On each, activations go before gradients.
    links = {
        before: [(_receive, from_previous, before), (_send, to_previous, before)],
        comm.rank: [(_send, to_next, after), (_receive, from_next, after)],
    }
    for link in sorted(links, key=lambda link: (link % 2, link)):
        for move, tensors, peer in links[link]:
            for x in [tensors] if isinstance(tensors, Tensor) else tensors or ():
                move(comm, x, peer)


def _send(comm: Communicator, x: Tensor | None, peer: int) -> None:
    if x is None:
        raise UsageError(
            f"Stage {comm.rank} has no gradient for one of its inputs, and stage {peer} waits for "
            "it. Use that tensor, or have the earlier stage return it detached."
        )
    comm.send(x.detach(), peer)


def _receive(comm: Communicator, x: Tensor, peer: int) -> None:
    arrived = comm.receive(x.shape, x.dtype, peer)
    if 0 not in x.shape:
        take_over_memory(x, arrived)


def pass_note(comm: Communicator, source: int, destination: int, note: Any = None) -> Any:
    """The source's JSON `note`, for these two stages. It never waits for a device."""
    text = list(json.dumps(note).encode())
    if not comm.on_host:
        pair = sorted([source, destination])
        text = list(mailboxes.meet(comm.group, pair, _SHAPES, text)[pair.index(source)])
    elif comm.rank == source:
        for values in ([len(text)], text):
            comm.send(paddle.to_tensor(values, "int32"), destination)
    else:
        text = comm.receive(comm.receive([1], "int32", source).tolist(), "int32", source).tolist()
    return json.loads(bytes(text))
