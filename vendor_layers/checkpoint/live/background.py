"""A save that goes on while training does."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable

_latest: PendingSave | None = None


class PendingSave:
    """What `save(..., wait=False)` returns. The process does not exit before it is done.

    If it fails, every rank raises: in `wait`, or else in the next `save` or `load`. If there is
    none, the process says so at its end, and exits with status 1.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        global _latest
        self._error: BaseException | None = None
        self._was_raised, self._process = False, os.getpid()
        self._finished = threading.Event()
        threading.Thread(target=self._run, args=(work,), name="checkpoint.save").start()
        _latest = self

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # for `wait` to raise
            self._error = error
        finally:
            self._finished.set()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._finished.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is whole and on the disk, or raise why it is not."""
        self._finished.wait()  # each of the ranks' exchanges has a deadline
        if self._error is not None:
            self._was_raised = True
            raise self._error


def wait_for_earlier() -> None:
    """From any thread. It leaves the save's error for `finish_earlier` to raise."""
    if (latest := _latest) is not None and latest._process == os.getpid():
        latest._finished.wait()


def finish_earlier() -> None:
    """One save at a time: they share a channel, and each holds a copy of the state."""
    global _latest
    if _latest is None or _latest._process != os.getpid():
        return
    _latest._finished.wait()
    earlier, _latest = _latest, None
    if not earlier._was_raised:
        earlier.wait()


@atexit.register
def _require_success() -> None:
    try:
        finish_earlier()
    except Exception as error:
        print(f"vendor_layers: a background save failed: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exit handler has no other way to set the status
