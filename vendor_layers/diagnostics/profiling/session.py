"""Puts a timeline in place for a block, in the thread that enters it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from vendor_layers.comm import Communicator, mailboxes
from vendor_layers.diagnostics.profiling.result import Profile
from vendor_layers.diagnostics.profiling.timeline import STEP, Timeline
from vendor_layers.errors import UsageError
from vendor_layers.layers.followers import followers
from vendor_layers.paddle_internals.groups import all_ranks
from vendor_layers.paddle_internals.interception import BACKWARD
from vendor_layers.patching.interception import intercepted
from vendor_layers.resolver import get_env_device
from vendor_layers.training.reducer import GradientReducer

_COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send", "receive"),
    *("start_all_reduce", "start_reduce_scatter", "gather_integers", "share_integers"),
    *("start_all_gather", "start_all_to_all", "post_note", "read_note"),
)


@contextmanager
def profile(trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Time a block's compute, transfer and waiting, by layer and by rank. Every rank must enter.

    It follows the thread that enters it. On an accelerator it waits for the device around every
    layer and collective, so nothing overlaps, and the block is slower than without it.

    Args:
        trace: A file for the first rank to write, which Perfetto opens.

    Yields:
        A `Profile`, which every rank can print after the block.
    """
    if trace is not None:  # before the run, whose profile would otherwise be lost
        file = Path(trace).absolute()
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise UsageError(
                f"The trace cannot be written to {trace}. Name a file in a folder of yours."
            )
    timeline = Timeline((lambda: None) if get_env_device() == "cpu" else paddle.device.synchronize)
    result = Profile()
    with ExitStack() as stack:
        stack.callback(setattr, timeline, "is_over", True)
        followers.add(timeline)
        stack.callback(followers.discard, timeline)
        stack.enter_context(intercepted(nn.Layer, "__call__", timeline.call_layer))
        stack.enter_context(intercepted(*BACKWARD, timeline.backward))
        for name in ("step", "finish"):
            stepping = functools.partial(timeline.during, STEP, "step")
            stack.enter_context(intercepted(GradientReducer, name, stepping))
        for name in _COLLECTIVES:
            meeting = functools.partial(timeline.collective, name)
            stack.enter_context(intercepted(Communicator, name, meeting))
        stack.enter_context(intercepted(Communicator, "start_transfers", timeline.transfers))
        timeline.begin()  # only now, since the first block takes time to patch
        yield result
    result.fill(_everyones(timeline.finish()))
    if trace is not None and paddle.distributed.get_rank() == min(result.ranks):
        result.write_trace(trace)


def _everyones(mine: dict[str, Any]) -> dict[int, dict[str, Any]]:
    if paddle.distributed.get_world_size() == 1 or not paddle.distributed.is_initialized():
        return {paddle.distributed.get_rank(): mine}
    return dict(enumerate(mailboxes.exchange(all_ranks(), "the end of profile()", mine)))
