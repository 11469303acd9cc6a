"""Runs a function once, as it is, and sees every call that it makes.

Python's profile hook reports them, in this thread alone. The function's own code may call only what
`allowed` lists. The libraries' code is trusted, except that it too may read no tensor's values.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from types import FrameType
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.backend import Recording, Refusal, recording
from vendor_layers.comm import Communicator
from vendor_layers.decoding import allowed, nests
from vendor_layers.decoding.snapshot import MOVE_IT, Snapshot
from vendor_layers.ops.cache import KeyValueCache, on_append
from vendor_layers.paddle_internals.interception import VALUE_READERS
from vendor_layers.patching.interception import intercepted

_COLLECTIVES = {"all_gather", "reduce_scatter", "broadcast", "all_to_all", "send", "receive"}
_COLLECTIVES |= {"start_all_reduce", "start_reduce_scatter", "gather_integers", "share_integers"}
_COLLECTIVES |= {
    "start_all_gather",
    "start_all_to_all",
    "start_transfers",
    "post_note",
    "read_note",
}
_CONVERSIONS = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist"}
_READS = Refusal("the function reads a tensor's values, and may branch on them", MOVE_IT)
_COMMUNICATES = Refusal("the function makes a collective other than an all-reduce", MOVE_IT)
_USES_LENGTH = Refusal("the function reads or sets the length of a cache", MOVE_IT)
_APPENDS_TWICE = Refusal("the function appends to one cache twice", "Append once.")
_USES_CACHE = Refusal(
    "the function does more with a cache's keys or values than pass them, whole, to attention",
    MOVE_IT,
)
_USE_OURS = "Move it out of the replayed function, or use vendor_layers' layers and operations."


class _CacheView(Tensor):
    """Keys or values so far. Their length differs at each replay, so any use must be seen."""

    def __getattribute__(self, name: str) -> Any:
        return Tensor.__getattribute__(self, name)


def _visible(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Tensor, *others: Any) -> Any:
        if is_reflected and isinstance(others[0], Tensor):
            return NotImplemented  # Python asks a subclass first, and then the left operand
        return getattr(Tensor, name)(self, *others)

    return method


for _name in operator.__all__:
    for _prefix in ("__", "__r"):
        if hasattr(Tensor, _method := f"{_prefix}{_name.rstrip('_')}__") and _name != "call":
            setattr(_CacheView, _method, _visible(_method, is_reflected=_prefix == "__r"))


def _arguments(frame: FrameType) -> list[Any]:
    closure = frame.f_code.co_freevars
    return nests.leaves([value for name, value in frame.f_locals.items() if name not in closure])


class CallTracer:
    """One watched call.

    Attributes:
        appends: How many tokens each cache has been given, in the order of the appends.
    """

    def __init__(self, recorder: Recording, snapshot: Snapshot) -> None:
        self._recorder, self._snapshot = recorder, snapshot
        self._refusal: Refusal | None = None
        self._is_paused = False
        self._split_code = allowed.code_of(paddle.split)
        self._splits: list[tuple[Tensor, Any]] = []
        self.appends: dict[KeyValueCache, int] = {}

    @property
    def refusal(self) -> Refusal | None:
        return self._refusal or self._snapshot.refusal

    def run(self, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """`call()`, whose tensor arguments are `tensors`."""

        def set_for_block(variable: ContextVar[Any], value: Any) -> None:
            stack.callback(variable.reset, variable.set(value))

        with ExitStack() as stack:
            set_for_block(recording.active, self._recorder)
            set_for_block(on_append, self._appended)
            stack.enter_context(self._recorder.watching(tensors))
            stack.enter_context(intercepted(Tensor, "__add__", self._add))
            stack.enter_context(intercepted(Communicator, "all_reduce", self._all_reduce))
            sys.setprofile(self._see)
            try:
                result = call()
            finally:
                self._is_paused = True
                sys.setprofile(None)
        if any(type(leaf) is _CacheView for leaf in nests.leaves(result)):
            self._refuse(_USES_CACHE)
            return nests.mapped(lambda x: x.detach() if type(x) is _CacheView else x, result)
        return result

    def _refuse(self, refusal: Refusal) -> None:
        self._refusal = self.refusal or refusal

    def _refuse_call(self, name: str, caller: FrameType | None) -> None:
        if name in _CONVERSIONS or name in VALUE_READERS:
            self._refuse(_READS)
            return
        while caller is not None and not self._is_own(caller):
            caller = caller.f_back
        where = f", at {caller.f_code.co_filename}:{caller.f_lineno}" if caller else ""
        reason = f"the function calls {name}{where}, which cannot be replayed"
        self._refuse(Refusal(reason, _USE_OURS))

    def _is_own(self, frame: FrameType | None) -> bool:
        return frame is not None and self._snapshot.covers(frame.f_code)

    def _see(self, frame: FrameType, event: str, subject: Any) -> None:
        if self._is_paused or self._refusal or self._snapshot.refusal:
            return
        if event == "call":
            self._see_call(frame)
        elif event == "c_call":
            if self._is_own(frame) and not allowed.is_pure_builtin(subject):
                self._refuse_call(subject.__name__, frame)
            elif subject.__name__ in VALUE_READERS and isinstance(subject.__self__, Tensor):
                self._refuse(_READS)
        elif event == "return" and frame.f_code is self._split_code:
            self._record_split(*self._splits.pop(), subject)

    def _see_call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if self._snapshot.covers(code):
            self._snapshot.enter(frame)
            return
        module = frame.f_globals.get("__name__", "")
        if not allowed.is_library(module):
            return  # a helper of the libraries, or a finalizer that has run by chance
        if code is self._split_code:
            self._splits.append((frame.f_locals["x"], frame.f_locals["axis"]))
        if code.co_name in _COLLECTIVES and isinstance(frame.f_locals.get("self"), Communicator):
            self._refuse(_COMMUNICATES)
        elif code.co_name == "forward" and module.startswith("paddle."):
            if code not in allowed.plain_layers():
                self._refuse_call(f"Paddle's {type(frame.f_locals.get('self')).__name__}", caller)
        elif self._is_own(caller) or (caller and caller.f_code is CallTracer.run.__code__):
            self._judge(frame, module)

    def _judge(self, frame: FrameType, module: str) -> None:
        """A call from the function's own code into Paddle's or ours."""
        callees, given = allowed.callees(frame), _arguments(frame)
        codes = [code for code, _ in callees]
        if any(map(self._snapshot.covers, codes)):
            return  # a decorator, such as no_grad
        takers = allowed.code_of(ops.attention), allowed.code_of(nn.Layer.__call__)
        if _CacheView in map(type, given) and not any(code in takers for code in codes):
            self._refuse(_USES_CACHE)
        elif not allowed.views().isdisjoint(codes):
            if sum(isinstance(x, Tensor) for x in given) > 1:  # an index or a size
                self._refuse(_READS)
        elif not any(allowed.is_allowed(*callee) for callee in callees):
            name = allowed.public_name(frame)
            is_length = module == KeyValueCache.__module__ and name in ("length", "room")
            self._refuse(_USES_LENGTH) if is_length else self._refuse_call(name, frame.f_back)

    def _record_split(self, x: Tensor, axis: Any, parts: list[Tensor] | None) -> None:
        """Paddle has copied the parts, which the backend can do as well."""
        if parts is None or not isinstance(axis, int) or 0 in x.shape:
            return
        start = 0
        for part in parts:
            stop = start + part.shape[axis]
            if stop > start:
                self._recorder.copy(paddle.slice(x, [axis % x.ndim], [start], [stop]), part)
            start = stop

    def _add(self, original: Any, a: Tensor, b: Any) -> Tensor:
        is_usual = isinstance(b, Tensor) and not (self.refusal or paddle.is_grad_enabled())
        out = self._recorder.add(a, b) if is_usual and not self._is_paused else None
        return original(a, b) if out is None else out

    def _all_reduce(
        self, original: Any, comm: Communicator, x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self.refusal or self._is_paused:
            return original(comm, x, *args, **kwargs)
        self._is_paused = True  # the transport runs again at each replay, whatever it does
        try:
            return self._recorder.call(lambda given: original(comm, given, *args, **kwargs), x)
        finally:
            self._is_paused = False

    def _appended(self, cache: KeyValueCache, steps: int, so_far: tuple[Tensor, ...]) -> Any:
        if cache in self.appends:
            self._refuse(_APPENDS_TWICE)
        self.appends[cache] = steps
        return so_far if self.refusal else tuple(map(_CacheView, so_far))
