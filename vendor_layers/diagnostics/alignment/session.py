"""`record()`: the patches that show a recorder what the script does, and the record's files."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import hashlib
import inspect
import os
import socket
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import paddle
import psutil
from paddle import nn

from vendor_layers import resolver
from vendor_layers.backend import recording
from vendor_layers.core import settings
from vendor_layers.core.layout import whole_number
from vendor_layers.diagnostics.alignment import folder as folders
from vendor_layers.diagnostics.alignment.contents import DEFAULT_STEPS, RunRecord
from vendor_layers.diagnostics.alignment.recorder import Recorder
from vendor_layers.errors import UsageError
from vendor_layers.layers.followers import followers
from vendor_layers.paddle_internals import autograd, recorded
from vendor_layers.paddle_internals.random import DROPOUTS
from vendor_layers.paddle_internals.tracing import building_graph, untraced
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import around, wrapping

Function = Callable[..., Any]
_REDUCER_STEP = "vendor_layers.training.reducer.GradientReducer.step"
_JOB_VARIABLES = "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_JOB_ID"
_sessions: list[RecordSession] = []
_uses: Counter[Path] = Counter()


def record(
    folder: str | os.PathLike[str], steps: int = DEFAULT_STEPS, skip: int = 0
) -> RecordSession:
    """Record the training steps that follow, for `compare`. Every rank must call it.

    It begins at once, and follows the calling thread. It ends after `steps`, or with the `with`
    block if there is one, or with the process. It changes no result and never communicates.

    Args:
        folder: Where to write. An older record there is replaced.
        steps: How many updates of the optimizer to record.
        skip: How many to let pass first.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"record takes the path of a folder, not {folder!r}.")
    steps, skip = whole_number("steps", steps), whole_number("skip", skip, 0)
    path = Path(folder).expanduser().resolve()  # the script may change its directory
    if any(session.folder == path for session in _sessions):
        raise UsageError(f"{folder} is being recorded already. Give each record its own folder.")
    return RecordSession(path, steps, skip)


def _digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _device() -> str:
    kind = paddle.get_device().partition(":")[0]
    found = f"{kind} (emulated)" if settings.emulated() == kind else kind
    dispatcher = resolver.latest()
    return f"{found}, backend {dispatcher.backend.name}" if dispatcher else found


class RecordSession:
    """A record that is being made. As a context manager, it ends the record with the block."""

    def __init__(self, folder: Path, steps: int, skip: int) -> None:
        self.folder = folder
        self._owner = os.getpid(), threading.get_ident()
        self._backward_depth = 0
        _uses[folder] += 1
        header = RunRecord(
            job=_digest([*map(settings.text, _JOB_VARIABLES), _uses[folder]]),
            rank=paddle.distributed.get_rank(),
            ranks=paddle.distributed.get_world_size(),
            began=psutil.Process().create_time(),
            written=0.0,
            host=_digest(socket.gethostname()),
            script=os.path.basename(sys.argv[0]) if sys.argv else "",
            paddle=paddle.__version__,
            first_step=skip + 1,
        )
        folders.begin(folder, header)
        self._recorder = Recorder(header, steps, self._publish)
        install("record", _patch_table)
        _sessions.append(self)
        followers.add(self)
        atexit.register(self._at_exit)

    def _publish(self, found: RunRecord, has_ended: bool) -> None:
        folders.write(self.folder, dataclasses.replace(found, device=_device()), has_ended)

    def __enter__(self) -> RecordSession:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._end(None if isinstance(error, SystemExit) and not error.code else error)

    def close(self) -> None:
        """End the record now. It is safe to call again."""
        self._end(None)

    def _at_exit(self) -> None:
        self._end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _end(self, error: BaseException | None) -> None:
        if self in _sessions and os.getpid() == self._owner[0]:  # not a forked loader's copy
            # Only the kind, since a message may quote the data.
            self.tell(
                Recorder.end, "" if error is None else f"the script raised {type(error).__name__}"
            )

    @untraced
    def tell(self, event: Function, *arguments: Any) -> None:
        """A fault of the recorder's, or a full disk, ends the record and not the run."""
        if self not in _sessions:
            return
        try:
            event(self._recorder, *arguments)
        except Exception as error:
            cause = f"recording failed with {type(error).__name__}: {error}"
            try:
                self._recorder.give_up(cause)
            except Exception as further:
                cause += f", and saying so failed with {further!r}"
            warnings.warn(f"vendor_layers: {self.folder} is incomplete: {cause}", stacklevel=1)
        if self._recorder.is_over:
            _sessions.remove(self)
            followers.discard(self)
            atexit.unregister(self._at_exit)

    @property
    def is_here(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def call_layer(self, call: Function, layer: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        """A layer that runs in backward is being recomputed, and has been seen already."""
        if self._backward_depth or not self._recorder.is_following or recorded.is_wrapper(layer):
            return call(layer, *args, **kwargs)
        self.tell(Recorder.enter, layer, args, kwargs)
        try:
            result = call(layer, *args, **kwargs)
        except BaseException:
            self.tell(Recorder.abandon)
            raise
        self.tell(Recorder.leave, layer, result)
        return result

    def run_backward(self, run: Function, *args: Any, **kwargs: Any) -> Any:
        self._backward_depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            self._backward_depth -= 1

    def after_backward(self) -> None:
        if not self._backward_depth:
            self.tell(Recorder.after_backward)


def _watching() -> list[RecordSession]:
    """None while `to_static` or `Replay` is looking at the calls."""
    if not _sessions or building_graph() or recording.active.get() is not None:
        return []
    return [session for session in _sessions if session.is_here]


def _tell_all(event: Function, *arguments: Any) -> None:
    for session in _watching():
        session.tell(event, *arguments)


def call_wrapper(call: Function) -> Function:
    @functools.wraps(call)
    def __call__(self: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if building_graph() or not _sessions:
            return call(self, *args, **kwargs)
        watched = call
        for session in _watching():
            watched = functools.partial(session.call_layer, watched)
        return watched(self, *args, **kwargs)

    return __call__


def grad_wrapper(run: Function) -> Function:
    @functools.wraps(run)
    def in_backward(*args: Any, **kwargs: Any) -> Any:
        watched = run
        for session in _watching():
            watched = functools.partial(session.run_backward, watched)
        return watched(*args, **kwargs)

    return in_backward


def backward_wrapper(run: Function) -> Function:
    in_backward = grad_wrapper(run)

    @functools.wraps(run)
    def backward(*args: Any, **kwargs: Any) -> Any:
        result = in_backward(*args, **kwargs)
        for session in _watching():
            session.after_backward()
        return result

    return backward


@around
def update_wrapper(update: Function, self: Any, parameters_and_grads: Any, **options: Any) -> Any:
    _tell_all(Recorder.before_update, self, parameters_and_grads)
    result = update(self, parameters_and_grads, **options)
    _tell_all(Recorder.after_update)
    return result


@around
def scaler_step_wrapper(step: Function, *args: Any, **kwargs: Any) -> Any:
    result = step(*args, **kwargs)
    _tell_all(Recorder.after_attempt, True)
    return result


@around
def reducer_step_wrapper(step: Function, *args: Any, **kwargs: Any) -> Any:
    result, scaler = step(*args, **kwargs), kwargs.get("scaler")
    _tell_all(Recorder.after_attempt, scaler is not None and scaler.is_enable())
    return result


def _dropout_wrapper_for(rate: str) -> Callable[[Function], Function]:
    def dropout_wrapper(draw: Function) -> Function:
        parameters = inspect.signature(draw).parameters

        @functools.wraps(draw)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if not building_graph() and _sessions:
                given = dict(zip(parameters, args, strict=False)) | kwargs
                chance, trains = (given.get(n, parameters[n].default) for n in (rate, "training"))
                if trains and (isinstance(chance, paddle.Tensor) or chance):
                    _tell_all(Recorder.saw_dropout)
            return draw(*args, **kwargs)

        return noted

    return dropout_wrapper


def _patch_table() -> dict[str, Any]:
    methods = {
        recorded.CALL: call_wrapper,
        autograd.BACKWARD: backward_wrapper,
        autograd.PARTIAL_BACKWARD: grad_wrapper,
        recorded.APPLY_GRADIENTS: update_wrapper,
        recorded.SCALER_STEP: scaler_step_wrapper,
        _REDUCER_STEP: reducer_step_wrapper,
    }
    dropouts = {target: _dropout_wrapper_for(rate) for target, rate in DROPOUTS.items()}
    return wrapping(methods) | wrapping(dropouts, copies=True)
