"""How far the training loop has come, shared between its thread and the one that rescues."""

from __future__ import annotations

import sys
import threading
import time

from vendor_layers.comm.mailboxes import polls

_LEAST_PATIENCE_SECONDS = 20.0
_RESTING_SECONDS = 1.0


class Progress:
    """The loop's thread makes it. Steps count from 1.

    Attributes:
        alarm: Once it is set, an update begins only if the survivors allow it.
        begun, finished: The last step whose update has. The weights are whole if they are equal.
        cause: What has ended this rank's loop from within, if anything has.
        outcome: What the rescue has to tell, once it is over. It is empty if no rank had died.
    """

    def __init__(self) -> None:
        self.alarm, self._changed = threading.Event(), threading.Condition()
        self.begun = self.finished = self._allowed = 0
        self.cause: str | None = None
        self.outcome: str | None = None
        self._loop, self._is_waiting, self._has_left = threading.get_ident(), False, False
        self._began_at, self._longest_update = 0.0, 0.0

    @property
    def patience(self) -> float:
        """The seconds after which an update is taken to be stuck."""
        return _LEAST_PATIENCE_SECONDS + 3 * self._longest_update

    # The loop calls these.

    def begin(self, have_all_come: bool, seconds: float) -> bool:
        """Whether the next update may begin. If not, it returns only after the rescue."""
        with self._changed:
            step = self.begun + 1
            if self.alarm.is_set() or not have_all_come:
                self.alarm.set()
                self._wait(step, seconds)
                if self._allowed < step:
                    return False
            self.begun, self._began_at, self._is_waiting = step, time.monotonic(), False
            return True

    def finish(self) -> None:
        with self._changed:
            self.finished = self.begun
            self._longest_update = max(self._longest_update, time.monotonic() - self._began_at)
            self._changed.notify_all()

    def stop(self, seconds: float) -> None:
        """Raise the alarm, and wait for the rescue."""
        with self._changed:
            self.alarm.set()
            self._has_left = True
            self._wait(sys.maxsize, seconds)

    def _wait(self, step: int, seconds: float) -> None:
        self._is_waiting = True
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._allowed >= step or self.outcome is not None, seconds)

    # The rescue calls these, after the alarm.

    def last_begun(self) -> int:
        with self._changed:
            return self.begun

    def catch_up(self, step: int) -> None:
        """Let the loop finish this update, which another rank has begun, and no later one."""
        with self._changed:
            self._allowed = step
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.finished >= step or self._has_left, self.patience)
            self._allowed = 0

    def come_to_rest(self) -> None:
        """Until the loop waits for the rescue or is stuck, it may yet fail, or use the device."""
        place, since = None, 0.0
        for waited in polls(self.patience):
            frame = sys._current_frames().get(self._loop)  # noqa: SLF001  # it is documented
            if (now := frame and (frame.f_code, frame.f_lasti)) != place:
                place, since = now, waited
            if self._is_waiting or waited - since > _RESTING_SECONDS:
                return

    def conclude(self, outcome: str, seconds: float) -> bool:
        """Whether the loop has come to hear of it within `seconds`."""
        with self._changed:
            self.outcome = outcome
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._is_waiting, seconds)
