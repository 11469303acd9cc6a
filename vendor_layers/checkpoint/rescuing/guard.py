"""`Rescue`: what the training loop does at each step, and the watchdog thread beside it.

The watchdog does the rescue too, since the loop may be stuck in a collective that never returns.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import paddle
from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.transaction import Transaction
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import Describe
from vendor_layers.checkpoint.live.saving import require_shared
from vendor_layers.checkpoint.rescuing.deposits import Depot
from vendor_layers.checkpoint.rescuing.own_state import OwnState
from vendor_layers.checkpoint.rescuing.progress import Progress
from vendor_layers.checkpoint.rescuing.writing import SIGNALLED, Writing
from vendor_layers.comm.peers import Peers
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError, UsageError
from vendor_layers.paddle_internals import optimizers, queues
from vendor_layers.patching.interception import intercepted
from vendor_layers.tensors.deferred import pending_checks

_DOING = "checkpoint.rescue"
_BEAT_SECONDS = 0.1
_UNWINDING_SECONDS = 3.0  # for the loop to hear of the rescue. Then it is stuck, and we exit
_MOST_WAITS = 10  # a rescue has fewer rounds that can take long, each with a deadline
_one_at_a_time = threading.Lock()


class _Tried(Exception):
    """It ends a transaction without a commit."""


class Rescue:
    """What `checkpoint.rescue` returns. `describe` gives the tensors of `model` that are saved."""

    def __init__(
        self, path: object, model: nn.Layer, describe: Describe, optimizer: Any, scaler: Any = None
    ) -> None:
        self._path, self._saved = path, (model, describe, optimizer, scaler)
        self._undo: ExitStack | None = None
        self._is_in_block = self._has_passed = False

    def __enter__(self) -> Rescue:
        with ExitStack() as undo:
            if not _one_at_a_time.acquire(blocking=False):
                raise UsageError(f"{_DOING} is running already. Give one a layer that holds all.")
            undo.callback(_one_at_a_time.release)
            finish_earlier()
            coordinator = Coordinator()
            coordinator.together(_DOING, lambda: self._check(coordinator))
            self._try_the_folder(coordinator)
            self._peers, self._progress = Peers(_DOING), Progress()
            undo.callback(self._peers.close)
            self._depot, self._timeout = Depot(self._peers), settings.timeout()
            self._writing = Writing(
                coordinator, self._folder, self._peers, self._state, self._progress
            )
            undo.enter_context(self._state.watching_writes())
            undo.enter_context(intercepted(*optimizers.FIRST_CHANGE, self._update))
            if paddle.get_device() != "cpu":
                undo.enter_context(intercepted(*queues.ITEM, _item))
            undo.enter_context(self._outliving_sigterm())
            undo.enter_context(self._watchdog())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._undo is not None
        progress, undo, self._undo = self._progress, self._undo, None
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        with undo:
            if is_clean and self._have_all_ended():
                return
            if not is_clean and progress.outcome is None:
                text = str(error).strip().partition("\n")[0]
                progress.cause = progress.cause or f"{type(error).__name__}: {text}".rstrip(": ")
            progress.stop(_MOST_WAITS * self._timeout)
        if is_clean:
            self._raise_outcome()

    @contextmanager
    def updating(self, extra: Any = None) -> Iterator[None]:
        """The block that ends a step: the optimizer's step, and the scheduler's and the scaler's.

        Every rank must enter it once in each step. A rescue writes what `save` would have written
        at the end of the last such block.

        Args:
            extra: What `load` is to return once this step is finished, as for `save`.
        """
        if self._undo is None or self._is_in_block:
            raise UsageError(
                "Use one `with rescue.updating():` in each step, and put the whole loop inside "
                "`with checkpoint.rescue(...) as rescue:`."
            )
        self._state.check_counts(self._progress.begun + 1)
        self._extra, self._is_in_block, self._has_passed = extra, True, False
        try:
            yield
            self._begin_update()  # unless it has, since a scaler may skip the optimizer's step
        finally:
            self._is_in_block = False
        queues.drain()
        pending_checks.settle()
        self._depot.amend(self._progress.begun, self._state.after_update(extra))
        self._writing.note_update()
        self._progress.finish()

    def _check(self, coordinator: Coordinator) -> None:
        self._folder: Path = as_path(self._path).absolute()
        if self._saved[2] is None:
            raise UsageError(f"{_DOING} needs the optimizer, to see when the weights change.")
        self._state = OwnState(coordinator, *self._saved)

    def _try_the_folder(self, coordinator: Coordinator) -> None:
        """Now, and not when a rank has died."""
        transaction = Transaction(self._folder)

        def begin() -> str:
            stack.enter_context(transaction.open())
            return transaction.shards

        with suppress(_Tried), ExitStack() as stack:
            shards = coordinator.on_first_rank(f"the trial of {_DOING}", begin)
            coordinator.together(
                f"the checks of {_DOING}",
                lambda: require_shared(self._folder, shards, coordinator.rank),
            )
            raise _Tried

    def _update(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kw: Any) -> Any:
        if self._state.is_updated_by(optimizer):
            if not self._is_in_block:
                raise UsageError(
                    "The optimizer has stepped outside `with rescue.updating():`, so a rescue "
                    "could not tell which step its weights belong to. Put that block around it."
                )
            self._begin_update()
        return original(optimizer, *args, **kw)

    def _begin_update(self) -> None:
        """The gradients are complete, so from here on a rank needs no other to finish the step."""
        if self._has_passed:
            return
        progress, step = self._progress, self._progress.begun + 1
        queues.drain()  # or the update might be queued behind a collective that never ends
        self._depot.leave(self._state.before_update(step, self._extra))
        have_all_come = self._peers.barrier(step, self._timeout, progress.alarm.is_set)
        is_late = not (have_all_come or progress.alarm.is_set())
        if not progress.begin(have_all_come, _MOST_WAITS * self._timeout):
            if is_late:
                raise CollectiveError(
                    f"Waited {self._timeout:g} s for all ranks to come to the update. Every rank "
                    f"must enter rescue.updating in each step. {progress.outcome}"
                )
            self._raise_outcome()
        self._has_passed = True

    def _raise_outcome(self) -> NoReturn:
        if self._writing.was_signalled:
            sys.exit(128 + signal.SIGTERM)
        raise CollectiveError(self._progress.outcome or f"The ranks did not finish {_DOING}.")

    def _have_all_ended(self) -> bool:
        """A rank stays until all have, since another may yet need it."""
        self._is_ending.set()
        alarm, everyone = self._progress.alarm, range(self._peers.size)
        ended = self._peers.gather(everyone, "end", None, self._timeout, alarm.is_set)
        return len(ended) == len(everyone) and not alarm.is_set()

    @contextmanager
    def _outliving_sigterm(self) -> Iterator[None]:
        """A launcher sends it to the survivors. A handler of the script's own stays as it is."""
        process = os.getpid()

        def handle(number: int, frame: object) -> None:
            if os.getpid() != process:  # a data loader's worker
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            self._progress.cause = self._progress.cause or SIGNALLED  # the watchdog will see it

        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) is handle:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._progress.cause == SIGNALLED and self._progress.outcome is None:
            signal.raise_signal(signal.SIGTERM)  # it came as the loop ended

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        self._is_ending, self._has_ended = threading.Event(), threading.Event()
        thread = threading.Thread(target=self._watch, name=_DOING, daemon=True)
        _tell_launcher(True)
        thread.start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join(self._timeout)
            _tell_launcher(False)

    def _watch(self) -> None:
        peers, progress = self._peers, self._progress
        if not self._await_alarm():
            return
        progress.alarm.set()
        outcome = f"The rescue to {self._folder} has failed."
        try:
            peers.set_count(range(peers.size), "alarm")
            outcome = self._writing.run()
            if outcome and self._writing.is_first:
                print(f"vendor_layers: {outcome}", file=sys.stderr, flush=True)
        finally:
            _tell_launcher(False)
            if not progress.conclude(outcome, _UNWINDING_SECONDS):
                for stream in (sys.stdout, sys.stderr):
                    with suppress(OSError, ValueError):
                        stream.flush()
                os._exit(128 + signal.SIGTERM if self._writing.was_signalled else 1)

    def _await_alarm(self) -> bool:
        """False if the loop ends first. Each rank watches its two neighbours in a ring.

        A process that ends breaks its connections. A host that fails only falls silent.
        """
        peers, progress = self._peers, self._progress
        following, beats, heard, heard_at = (peers.rank + 1) % peers.size, 0, 0, 0
        while not self._has_ended.is_set():
            if progress.alarm.wait(_BEAT_SECONDS) or progress.cause or peers.count("alarm"):
                return not self._has_ended.is_set()
            peers.set_count([following], "beat", beats := beats + 1)
            if (count := peers.count("beat")) != heard:
                heard, heard_at = count, beats
            # Counted in our own beats, so that a job that was suspended as a whole goes on.
            is_silent = (beats - heard_at) * _BEAT_SECONDS > self._timeout
            if (is_silent or peers.has_gone(following)) and not self._is_ending.is_set():
                return True
        return False


def _item(original: Callable[..., Any], tensor: Tensor, *index: int) -> Any:
    """The watchdog must be able to run while the loop waits for the device."""
    if not tensor.place.is_cpu_place():
        queues.drain()
    return original(tensor, *index)


def _tell_launcher(needs_time: bool) -> None:
    """`vendor-layers run` would end the survivors five seconds after a death."""
    if marker := settings.rescue_marker():
        with suppress(OSError):  # the launcher has gone
            marker.touch() if needs_time else marker.unlink()
