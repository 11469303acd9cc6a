"""An accelerator's queue of work, which a collective with a dead rank may block for good."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext

import paddle

ITEM = paddle.Tensor, "_getitem_from_offset"  # `item`, which waits without releasing the GIL
_STUCK_SECONDS, _POLL_SECONDS = 1.0, 0.002


def drain() -> None:
    """Wait for all that is queued. Unlike `paddle.device.synchronize`, it lets threads run."""
    if paddle.get_device() != "cpu":
        paddle.zeros([1], "float32").numpy()


def _is_moving() -> bool:
    """Without an event, since freeing one of those waits for it."""
    deadline = time.monotonic() + _STUCK_SECONDS
    try:
        while not paddle.device.current_stream().query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
    except (OSError, RuntimeError, ValueError):  # as Paddle reports the collective's failure
        return False
    return True


def past_a_stuck_queue() -> AbstractContextManager[None]:
    """Inside, reading a tensor does not wait for a queue that is stuck. It affects all threads."""
    if paddle.get_device() == "cpu" or _is_moving():
        return nullcontext()
    return paddle.device.stream_guard(paddle.device.Stream())
