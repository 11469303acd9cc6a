"""`Replay`: a step of decoding without its Python, as device graphs give it."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.utils import flatten

from vendor_layers import recording
from vendor_layers.backend import Recording, Refusal
from vendor_layers.comm import Communicator
from vendor_layers.errors import UsageError
from vendor_layers.ops.cache import KeyValueCache
from vendor_layers.paddle_internals.interception import intercepted
from vendor_layers.paddle_internals.layers import fingerprint
from vendor_layers.parallel.tensor.encoded import encoding_of
from vendor_layers.precision import current_precision
from vendor_layers.resolver import resolve
from vendor_layers.tensors.views import narrow

_READERS = ("__bool__", "__float__", "__int__", "__index__", "__array__", "item", "numpy", "tolist")
_COLLECTIVES = ("all_gather", "reduce_scatter", "broadcast", "all_to_all", "send", "receive")
_MOVE_IT = "Move that out of the replayed function."
_READS = Refusal("the function reads a tensor's values, and may branch on them", _MOVE_IT)
_COMMUNICATES = Refusal("the function makes a collective other than an all-reduce", _MOVE_IT)
_CHANGES_INPUT = Refusal("the function changes an argument in place", _MOVE_IT)
_WRITES = Refusal("the function writes to a tensor in place", _MOVE_IT)
_OTHER_CACHE = Refusal("the function appends to a cache that is no argument", "Pass the cache in.")
_OTHER_RESULT = Refusal("the function returns something other than tensors", _MOVE_IT)
_ONE_AT_A_TIME = threading.Lock()  # since watching replaces attributes that all threads see


def _state(cache: KeyValueCache) -> tuple[int, int]:
    return cache.length, cache.appends


@dataclass
class _Recorded:
    """`growth` has each cache, the tokens that a call adds to it, and its state after the last."""

    recorder: Recording
    key: list[Any]
    inputs: list[Tensor]
    outputs: Any
    growth: list[tuple[KeyValueCache, int, tuple[int, int]]]

    def fits(self, key: list[Any]) -> bool:
        is_in_step = all(_state(c) == last and c.room >= step for c, step, last in self.growth)
        return is_in_step and key == self.key

    def replay(self, tensors: list[Tensor]) -> Any:
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given.contiguous(), False)
        self.recorder.replay()
        for cache, step, _ in self.growth:
            cache.length += step
        self.growth = [(cache, step, _state(cache)) for cache, step, _ in self.growth]
        return paddle.utils.map_structure(paddle.clone, self.outputs)


class Replay:
    """Calls `function` once while the backend records it, and from then on replays the record.

    It records again when the shapes, the other arguments, the caches or the layers and parameters
    of `model` are others. A change to a weight's values is always seen. What cannot be replayed is
    refused, as a fallback with its reason, and `function` is then simply called. So it is on a
    backend that does not record.

    Args:
        function: Takes tensors, `ops.KeyValueCache`s and constants, also in lists and tuples, and
            returns tensors. It runs without gradients. Its Python must do the same at every call,
            so compute what depends on the position, such as rotary tables, outside it.
        model: The layer that holds all the parameters that `function` uses.

    Attributes:
        replays: How many calls have been replayed.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Layer) -> None:
        if not (callable(function) and isinstance(model, nn.Layer)):
            raise UsageError("Replay takes a function, and the paddle.nn.Layer that it uses.")
        self._function, self._model = function, model
        self._layers: list[nn.Layer] = []
        self._recorded: _Recorded | None = None
        self._refusal: Refusal | None = None
        self.replays = 0

    @paddle.no_grad()
    def __call__(self, *arguments: Any) -> Any:
        flat = flatten(arguments)
        tensors = [x for x in flat if isinstance(x, Tensor)]
        if self._recorded is not None and self._recorded.fits(self._key(arguments)):
            self.replays += 1
            return self._recorded.replay(tensors)
        self._recorded = None
        if self._refusal is not None:
            resolve().fallbacks.record("Replay", self._refusal)
        elif recording.active.get() is None and _ONE_AT_A_TIME.acquire(blocking=False):
            try:
                return self._record(arguments, flat)
            finally:
                _ONE_AT_A_TIME.release()
        return self._function(*arguments)

    def _key(self, arguments: tuple[Any, ...]) -> list[Any]:
        kinds = paddle.utils.map_structure(
            lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else repr(x), arguments
        )
        return [resolve(), current_precision(), kinds, fingerprint(self._layers)]

    def _record(self, arguments: tuple[Any, ...], flat: list[Any]) -> Any:
        own = [x.detach().clone().contiguous() if isinstance(x, Tensor) else x for x in flat]
        inputs = [x for x in own if isinstance(x, Tensor)]
        caches = {x: (x.length, x.room) for x in flat if isinstance(x, KeyValueCache)}
        recorder = resolve().backend.recording([*inputs, *_tensors_of(self._model)])
        if recorder is None or isinstance(recorder, Refusal):
            self._refuse(recorder)
            return self._function(*arguments)
        refusals: list[Refusal] = []
        versions = [x.inplace_version for x in inputs]
        with _watching(recorder, caches, refusals):
            outputs = self._function(*paddle.utils.pack_sequence_as(arguments, own))
        results = flatten(outputs)
        if not all(isinstance(x, Tensor) for x in results):
            self._refuse(_OTHER_RESULT)
            return outputs
        refusals += [_CHANGES_INPUT] * (versions != [x.inplace_version for x in inputs])
        if any(cache.length - length > room for cache, (length, room) in caches.items()):
            return outputs  # a cache has moved, which the next call will not do
        if refusal := (refusals[0] if refusals else recorder.finish(results)):
            self._refuse(refusal)
            return outputs
        self._layers = self._model.sublayers(include_self=True)
        growth = [(cache, cache.length - was, _state(cache)) for cache, (was, _) in caches.items()]
        self._recorded = _Recorded(recorder, self._key(arguments), inputs, outputs, growth)
        return paddle.utils.map_structure(paddle.clone, outputs)

    def _refuse(self, refusal: Refusal | None) -> None:
        self._refusal = refusal
        if refusal is not None:
            resolve().fallbacks.record("Replay", refusal)


def _tensors_of(model: nn.Layer) -> list[Tensor]:
    tensors = [*model.parameters(), *model.buffers()]
    starts = [encoding.starts for x in tensors if (encoding := encoding_of(x)) is not None]
    return [x for x in (*tensors, *starts) if x is not None and 0 not in x.shape]


@contextmanager
def _watching(
    recorder: Recording, caches: Collection[KeyValueCache], refusals: list[Refusal]
) -> Iterator[None]:
    def refusing(refusal: Refusal, original: Any, *args: Any, **kwargs: Any) -> Any:
        refusals.append(refusal)
        return original(*args, **kwargs)

    def add(original: Any, a: Tensor, b: Any) -> Tensor:
        out = recorder.add(a, b) if isinstance(b, Tensor) else None
        return original(a, b) if out is None else out

    def split(original: Any, x: Tensor, num_or_sections: Any, axis: Any = 0, **others: Any) -> Any:
        """The same parts as views, since a copy by Paddle could not be replayed."""
        sizes = [part.shape[axis] for part in original(x, num_or_sections, axis, **others)]
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [narrow(x, axis, start, stop) for start, stop in spans]

    def index(original: Any, x: Tensor, where: Any) -> Tensor:
        parts = [(p.start, p.stop, p.step) if isinstance(p, slice) else p for p in flatten(where)]
        refusals.extend(_READS for part in flatten(parts) if isinstance(part, Tensor))
        return original(x, where)

    def append(original: Any, cache: KeyValueCache, *args: Any, **kwargs: Any) -> Any:
        refusals.extend([_OTHER_CACHE] * (cache not in caches))
        return original(cache, *args, **kwargs)

    def all_reduce(original: Any, comm: Communicator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return recorder.call(lambda given: original(comm, given, *args, **kwargs), x)

    with ExitStack() as stack:
        stack.callback(recording.active.reset, recording.active.set(recorder))
        stack.enter_context(recorder.watching())
        stack.enter_context(intercepted(Tensor, "__add__", add))
        stack.enter_context(intercepted(Tensor, "__getitem__", index))
        stack.enter_context(intercepted(KeyValueCache, "append", append))
        stack.enter_context(intercepted(Tensor, "split", split))
        stack.enter_context(intercepted(paddle, "split", split))
        stack.enter_context(intercepted(Communicator, "all_reduce", all_reduce))
        for owner, names, why in (
            (Tensor, _READERS, _READS),
            (Tensor, ("__setitem__", "copy_", "set_value"), _WRITES),
            (paddle, ("assign",), _WRITES),
            (Communicator, _COLLECTIVES, _COMMUNICATES),
        ):
            for name in names:
                stack.enter_context(intercepted(owner, name, functools.partial(refusing, why)))
        yield
