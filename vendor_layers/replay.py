"""`Replay`: a step of decoding without its Python, as device graphs give it."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.utils import flatten

from vendor_layers import recording
from vendor_layers.backend import Recording, Refusal
from vendor_layers.comm import Communicator
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import current_mesh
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
_SETS_LENGTH = Refusal("the function sets the length of a cache", _MOVE_IT)
_CUTS_CACHE = Refusal("the function slices a cache, which is replayed only whole", _MOVE_IT)
_OTHER_RESULT = Refusal("the function returns something other than tensors", _MOVE_IT)
_ONE_AT_A_TIME = threading.Lock()  # since watching replaces attributes that all threads see


def _block_kind(block: Tensor) -> Any:
    return block.shape[:1], block.shape[2:], block.dtype


@dataclass
class _Recorded:
    """`appends` has the place among the arguments of each cache that grows, and by how much."""

    recorder: Recording
    inputs: list[Tensor]
    outputs: Any
    appends: list[tuple[int, int]]
    block_kinds: list[Any]
    starts: list[Tensor]  # the key does not show that these are alive
    blocks: list[weakref.ref[Tensor]] = field(default_factory=list)

    def takes(self, flat: list[Any]) -> bool:
        """Whether the record can run on these caches, to which it is then moved."""
        caches = [flat[place] for place, _ in self.appends]
        if any(flat[place].room < step for place, step in self.appends):
            return False
        blocks = [block for cache in caches for block in cache.blocks]
        if [id(ref()) for ref in self.blocks] != list(map(id, blocks)):
            if list(map(_block_kind, blocks)) != self.block_kinds:
                return False
            self.recorder.move(blocks)
            self.blocks = list(map(weakref.ref, blocks))
        return True

    def replay(self, flat: list[Any]) -> Any:
        tensors = [x for x in flat if isinstance(x, Tensor)]
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given.contiguous(), False)
        self.recorder.replay([flat[place].length for place, _ in self.appends for _ in "kv"])
        for place, step in self.appends:
            flat[place].length += step
        return paddle.utils.map_structure(paddle.clone, self.outputs)


class Replay:
    """Calls `function` once while the backend records it, and from then on replays the record.

    It records again when the shapes, the other arguments, the mesh, or the layers and parameters of
    `model` are others. One record serves any caches of the same heads and batch, so keep it for the
    next text. A change to a weight's values is always seen, and one to a layer's plain attributes
    is not. What cannot be replayed is refused, as a fallback with its reason, and `function` is
    then simply called. So it is on a backend that does not record.

    Args:
        function: Takes tensors, `ops.KeyValueCache`s and constants, also in lists and tuples, and
            returns tensors. It runs without gradients. Its Python must do the same at every call,
            so compute what depends on the position, such as rotary tables, outside it.
        model: The layer that holds all the parameters that `function` uses.

    Attributes:
        function: As given.
        replays: How many calls have been replayed.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Layer) -> None:
        if not (callable(function) and isinstance(model, nn.Layer)):
            raise UsageError("Replay takes a function, and the paddle.nn.Layer that it uses.")
        self.function, self._model = function, model
        self._layers: list[nn.Layer] = []
        self._key: list[Any] = []
        self._recorded: _Recorded | Refusal | None = None
        self._in_use = threading.Lock()  # a record has one set of buffers
        self.replays = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.function, self._model)

    @paddle.no_grad()
    def __call__(self, *arguments: Any) -> Any:
        if recording.active.get() is not None or not self._in_use.acquire(blocking=False):
            return self.function(*arguments)
        try:
            return self._call(arguments, flatten(arguments))
        finally:
            self._in_use.release()

    def _call(self, arguments: tuple[Any, ...], flat: list[Any]) -> Any:
        if self._key != self._key_of(arguments):
            self._key, self._recorded = [], None
        elif isinstance(self._recorded, _Recorded):
            if self._recorded.takes(flat):
                self.replays += 1
                return self._recorded.replay(flat)
        else:
            self._keep(arguments, self._recorded)
            return self.function(*arguments)
        if not _ONE_AT_A_TIME.acquire(blocking=False):
            return self.function(*arguments)
        try:
            return self._record(arguments, flat)
        finally:
            _ONE_AT_A_TIME.release()

    def _key_of(self, arguments: tuple[Any, ...]) -> list[Any]:
        caches: dict[KeyValueCache, int] = {}

        def kind(x: Any) -> Any:
            if isinstance(x, KeyValueCache):
                return caches.setdefault(x, len(caches))
            return (x.shape, x.dtype) if isinstance(x, Tensor) else repr(x)

        kinds = paddle.utils.map_structure(kind, arguments)
        mesh = current_mesh()  # a record holds communicators, which close with their mesh
        return [resolve(), mesh, mesh.hybrid, current_precision(), kinds, fingerprint(self._layers)]

    def _record(self, arguments: tuple[Any, ...], flat: list[Any]) -> Any:
        own = [x.detach().clone().contiguous() if isinstance(x, Tensor) else x for x in flat]
        inputs = [x for x in own if isinstance(x, Tensor)]
        caches = {x: (x.length, x.room) for x in flat if isinstance(x, KeyValueCache)}
        weights = [x for x in (*self._model.parameters(), *self._model.buffers()) if x.size]
        starts = [e.starts for x in weights if (e := encoding_of(x)) and e.starts is not None]
        recorder = resolve().backend.recording([*inputs, *weights, *starts])
        if recorder is None or isinstance(recorder, Refusal):
            self._keep(arguments, recorder)
            return self.function(*arguments)
        refusals: list[Refusal] = []
        grown: dict[KeyValueCache, tuple[int, int]] = {}
        versions = [x.inplace_version for x in inputs]
        with _watching(recorder, grown, refusals):
            outputs = self.function(*paddle.utils.pack_sequence_as(arguments, own))
        results = flatten(outputs)
        if not all(isinstance(x, Tensor) for x in results):
            self._keep(arguments, _OTHER_RESULT)
            return outputs
        refusals += [_OTHER_CACHE for cache in grown if cache not in caches]
        for cache, (length, _) in caches.items():  # a replay would write elsewhere, or past the end
            refusals += [_SETS_LENGTH] * (
                grown.get(cache, (length, length)) != (length, cache.length)
            )
        refusals += [_CHANGES_INPUT] * (versions != [x.inplace_version for x in inputs])
        if any(cache.length - length > room for cache, (length, room) in caches.items()):
            return outputs  # a cache has moved, which the next call will not do
        if refusal := (refusals[0] if refusals else recorder.finish(results)):
            self._keep(arguments, refusal)
            return outputs
        places = {id(x): place for place, x in enumerate(flat)}
        appends = [(places[id(cache)], cache.length - caches[cache][0]) for cache in grown]
        kinds = [_block_kind(block) for cache in grown for block in cache.blocks]
        self._keep(arguments, _Recorded(recorder, inputs, outputs, appends, kinds, starts))
        return paddle.utils.map_structure(paddle.clone, outputs)

    def _keep(self, arguments: tuple[Any, ...], found: _Recorded | Refusal | None) -> None:
        if not self._key:
            self._layers = self._model.sublayers(include_self=True)
            self._key = self._key_of(arguments)
        self._recorded = found
        if isinstance(found, Refusal):
            resolve().fallbacks.record("Replay", found)


@contextmanager
def _watching(
    recorder: Recording, grown: dict[KeyValueCache, tuple[int, int]], refusals: list[Refusal]
) -> Iterator[None]:
    """`grown` gets each cache's length before its first append, and after its last."""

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
        return cut(original, x, where)

    def cut(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A window that is not full yet looks like the whole cache to the backend."""
        blocks = {block.data_ptr() for cache in grown for block in cache.blocks}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        refusals.extend(_CUTS_CACHE for x in tensors if x.data_ptr() in blocks)
        return original(*args, **kwargs)

    def append(original: Any, cache: KeyValueCache, *args: Any, **kwargs: Any) -> Any:
        start = grown[cache][0] if cache in grown else cache.length
        so_far = original(cache, *args, **kwargs)
        grown[cache] = start, cache.length
        return so_far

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
        for owner, name in itertools.product((paddle, Tensor), ("slice", "strided_slice")):
            stack.enter_context(intercepted(owner, name, cut))
        for owner, names, why in (
            (Tensor, _READERS, _READS),
            (Tensor, ("__setitem__", "copy_", "set_value"), _WRITES),
            (paddle, ("assign",), _WRITES),
            (Communicator, _COLLECTIVES, _COMMUNICATES),
        ):
            for name in names:
                stack.enter_context(intercepted(owner, name, functools.partial(refusing, why)))
        yield
