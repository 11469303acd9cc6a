"""Decides, for each call, whether to replay it, to record it or simply to make it."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.backend import Recording, Refusal, recording
from vendor_layers.core.precision import current_precision
from vendor_layers.decoding import nests
from vendor_layers.decoding.call_tracer import CallTracer
from vendor_layers.decoding.snapshot import MOVE_IT, NO_VALUES, Snapshot
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.ops.cache import KeyValueCache, Kinds, tokens_of
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver import resolve

_CHANGES_STATE = Refusal("the function changes an argument, a variable or a container", MOVE_IT)
_OTHER_RESULT = Refusal("the function returns more than tensors and constants", MOVE_IT)
_READS_ATTRIBUTE = Refusal(
    "the function may read an attribute that was set on an argument", MOVE_IT
)
_PROFILED = Refusal("a Python profiler is running", "Call the step once before starting it.")
_UNSTEADY = Refusal(
    "the arguments' shapes, or a value that the function reads, differ at every call",
    "Pass what changes as a tensor of one shape, and keep a Replay for each kind of call.",
)
# Recording is slow. After this many calls in a row that no record has served, it becomes rare.
_PATIENCE, _RETRY_EVERY = 8, 16


class _ReplayCall:
    """The arguments of one call.

    Attributes:
        tensors, caches, objects: Those among the arguments, each once.
        places: By the id of each tensor and cache, where it first comes in the signature.
        signature: It is equal for two calls that differ only in tensors' values and in caches.
    """

    def __init__(
        self, function: object, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        self.arguments, self.keywords = arguments, keywords
        self.tensors: list[Tensor] = []
        self.caches: list[KeyValueCache] = []
        self.objects: list[Any] = []
        self.is_local = True
        self.places: dict[int, int] = {}
        mesh = current_mesh()  # a record holds communicators, which close with their mesh
        axes = dict(mesh.groups), dict(mesh.sizes), dict(mesh.ranks)
        self.signature: list[Any] = [resolve(), mesh, mesh.hybrid, axes, current_precision()]
        self.signature.append(id(function))
        self._add((arguments, keywords))

    def _add(self, value: Any) -> None:
        note: Any = None
        if id(value) in self.places:
            note = self.places[id(value)]
        elif type(value) is KeyValueCache:
            self.places[id(value)] = len(self.signature)
            self.caches.append(value)
        elif isinstance(value, Tensor):
            self.places[id(value)] = len(self.signature)
            self.tensors.append(value)
            if value.is_dense() and (has_value(value) or 0 in value.shape):
                place = value.place.is_cpu_place()
                note = value.shape, value.strides, value.dtype, value.stop_gradient, place
            else:
                self.is_local = False
        elif (members := nests.members(value)) is not None:
            self.objects.append(type(value))
            for member in members:
                self._add(member)
            note = len(members)
        elif nests.is_constant(value):
            note = repr(value)
        else:
            self.objects.append(value)
            note = id(value)
        self.signature += type(value), note


@dataclass
class _Append:
    """The cache at this place among a call's caches grows by `steps`."""

    place: int
    steps: int
    kinds: Kinds


@dataclass
class _ReplayRecord:
    """`outputs` has a `_Passed` in place of each argument that the function returns."""

    recorder: Recording
    outputs: Any
    appends: list[_Append]
    starts: list[Tensor]  # the snapshot does not keep these alive
    blocks: list[weakref.ref[Tensor]] = field(default_factory=list)

    def fits(self, call: _ReplayCall) -> bool:
        return all(tokens_of(call.caches[a.place]).takes(a.kinds) for a in self.appends)

    def replay(self, call: _ReplayCall) -> Any:
        pairs = [(tokens_of(call.caches[append.place]), append) for append in self.appends]
        blocks = [block for tokens, a in pairs for block in tokens.reserve(a.kinds, a.steps)]
        if [id(ref()) for ref in self.blocks] != list(map(id, blocks)):
            self.recorder.move(blocks)
            self.blocks = list(map(weakref.ref, blocks))
        self.recorder.replay(call.tensors, [tokens.length for tokens, _ in pairs for _ in "kv"])
        for tokens, append in pairs:
            tokens.length += append.steps
        return self.results(call)

    def results(self, call: _ReplayCall) -> Any:
        """Copies, since the next replay writes to the same memory."""
        copies: dict[int, Tensor] = {}

        def result(x: Any) -> Any:
            if isinstance(x, Tensor) and id(x) not in copies:
                copies[id(x)] = x.clone()
            return call.tensors[x.place] if isinstance(x, _Passed) else copies.get(id(x), x)

        return nests.mapped(result, self.outputs)


@dataclass
class _Passed:
    place: int


@dataclass
class _ReplayDecision:
    """What a watched call has shown, for as long as its signature and snapshot hold."""

    signature: list[Any]
    snapshot: Snapshot
    outcome: _ReplayRecord | Refusal

    def serves(self, call: _ReplayCall) -> bool:
        if self.signature != call.signature or not self.snapshot.holds():
            return False
        return isinstance(self.outcome, Refusal) or (
            self.outcome.fits(call) and not _has_attributes(call, self.snapshot)
        )


def _has_attributes(call: _ReplayCall, snapshot: Snapshot) -> bool:
    return any(not snapshot.names.isdisjoint(vars(x)) for x in (*call.tensors, *call.caches))


class Replay:
    """Calls `function` once while the backend records it, and from then on replays the record.

    A call returns what `function` would. It is recorded again when the arguments' shapes change,
    or anything that the function can read: an attribute, a global, a closure, a layer or the mesh.
    Weights are read where they are. One record serves any caches of the same heads and batch, so
    keep it for the next text. A function that cannot be replayed, such as one with a side effect,
    is simply called, and `explain()` gives the reason. So it is on a backend that does not record.

    Args:
        function: Takes tensors, `ops.KeyValueCache`s and other values, also in lists, tuples and
            dicts, and returns tensors. It runs without gradients. Compute what depends on the
            position, such as rotary tables, outside it.
        model: The layer that holds all the parameters that `function` uses.

    Attributes:
        function: As given.
        replays: How many calls have been replayed.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Layer) -> None:
        if not (callable(function) and isinstance(model, nn.Layer)):
            raise UsageError("Replay takes a function, and the paddle.nn.Layer that it uses.")
        self.function, self._model = function, model
        self._verdict: _ReplayDecision | None = None
        self._misses = 0  # calls in a row that the verdict has not served
        self._has_changed_state = False
        self._in_use = threading.Lock()  # a record has one set of buffers
        self.replays = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.function, self._model)

    @paddle.no_grad()
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if recording.active.get() is not None or not self._in_use.acquire(blocking=False):
            return self.function(*arguments, **keywords)
        try:
            return self._call(_ReplayCall(self.function, arguments, keywords))
        finally:
            self._in_use.release()

    def _call(self, call: _ReplayCall) -> Any:
        if not call.is_local:
            return self._plainly(call, NO_VALUES)
        if self._verdict is not None and self._verdict.serves(call):
            self._misses, outcome = 0, self._verdict.outcome
            if isinstance(outcome, Refusal):
                return self._plainly(call, outcome)
            self.replays += 1
            return outcome.replay(call)
        weights = [x for x in (*self._model.parameters(), *self._model.buffers()) if x is not None]
        weights = [x for x in weights if x.is_dense() and has_value(x) and 0 not in x.shape]
        starts = [e.starts for x in weights if (e := encoding_of(x)) and e.starts is not None]
        recorder = resolve().backend.recording([*weights, *starts])
        if recorder is None or isinstance(recorder, Refusal):
            return self._plainly(call, recorder)
        if sys.getprofile() is not None:
            return self._plainly(call, _PROFILED)
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _RETRY_EVERY:
            return self._plainly(call, _UNSTEADY)
        return self._record(call, recorder, starts)

    def _plainly(self, call: _ReplayCall, refusal: Refusal | None) -> Any:
        if refusal is not None:
            resolve().fallbacks.record("Replay", refusal)
        return self.function(*call.arguments, **call.keywords)

    def _record(self, call: _ReplayCall, recorder: Recording, starts: list[Tensor]) -> Any:
        """The function gets the caller's own arguments, so this call is right in any case."""
        self._verdict = None
        snapshot = Snapshot([self.function, self._model, *call.objects])
        tracer = CallTracer(recorder, snapshot)
        bound = functools.partial(self.function, *call.arguments, **call.keywords)
        outputs = tracer.run(bound, call.tensors)
        snapshot.close()
        after = _ReplayCall(self.function, call.arguments, call.keywords)
        is_unchanged = snapshot.holds() and after.signature == call.signature
        is_unchanged &= list(after.places) == list(call.places)
        had_changed_state, self._has_changed_state = self._has_changed_state, not is_unchanged
        if not (is_unchanged or tracer.refusal or had_changed_state):
            return outputs  # a layer may set itself up in its first call
        passed = {id(x): _Passed(place) for place, x in enumerate(call.tensors)}
        made = [x for x in nests.leaves(outputs) if not (id(x) in passed or nests.is_constant(x))]
        refusal = tracer.refusal or (None if is_unchanged else _CHANGES_STATE)
        if refusal is None and not all(isinstance(x, Tensor) and x.stop_gradient for x in made):
            refusal = _OTHER_RESULT
        if refusal is None and _has_attributes(call, snapshot):
            refusal = _READS_ATTRIBUTE
        if refusal := refusal or recorder.finish(made):
            self._verdict = _ReplayDecision(call.signature, snapshot, refusal)
            resolve().fallbacks.record("Replay", refusal)
            return outputs
        appends = [
            _Append(call.caches.index(c), n, tokens_of(c).kinds) for c, n in tracer.appends.items()
        ]
        kept = nests.mapped(lambda x: passed.get(id(x), x), outputs)
        record = _ReplayRecord(recorder, kept, appends, starts)
        self._verdict = _ReplayDecision(call.signature, snapshot, record)
        return record.results(call)
