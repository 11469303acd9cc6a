"""Random streams. The default stream is alike across a tensor group; the forked one differs."""

from __future__ import annotations

import functools
import json
import random as python_random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle

from vendor_layers.core.layout import whole_number
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, PIPELINE, TENSOR, current_mesh
from vendor_layers.paddle_internals import random
from vendor_layers.paddle_internals.random import RANK_STREAM, cpu_restorer, has_stream
from vendor_layers.patching.engine import install

_MEGATRON_NAME = "model-parallel-rng"
_WEIGHT_STREAM = "vendor_layers weights"
# Checkpoints store these names.
_PYTHON, _NUMPY, _TRACKED = "Python", "NumPy", "fleet "
_HOST, _DEVICE = "Paddle CPU", "Paddle device"
RANK_STREAM_KEY = _TRACKED + RANK_STREAM
_draws_alike = ContextVar("the default stream is alike on all data ranks", default=False)


def get_rng_tracker() -> Any:
    """Fleet's own tracker, with Megatron's `fork`, `get_states` and `set_states` added to it.

    Inside `with get_rng_tracker().fork():`, each tensor rank draws its own numbers.
    """
    install("Megatron's tracker", _megatrons_methods)
    return random.tracker()


def _megatrons_methods() -> dict[str, Any]:
    kind = type(random.tracker())
    methods = {
        "fork": lambda tracker, name=RANK_STREAM: _fork(name),
        "get_states": kind.get_states_tracker,
        "set_states": kind.set_states_tracker,
    }
    options = {"kind": "replace", "create": True, "copies": False}
    return {
        f"{kind.__module__}.{kind.__name__}.{name}": [{"patch_import": method, **options}]
        for name, method in methods.items()
    }


def _fork(name: str = RANK_STREAM) -> AbstractContextManager[None]:
    if name == _MEGATRON_NAME and not has_stream(name):
        name = RANK_STREAM
    if name == RANK_STREAM and not has_stream(name):
        _add_rank_stream(random.initial_seed() % 2**31)
    return random.tracker().rng_state(name)


def _add_rank_stream(seed: int) -> None:
    mesh = current_mesh()
    place = mesh.rank(TENSOR) * mesh.size(PIPELINE) + mesh.rank(PIPELINE)
    random.tracker().add(RANK_STREAM, seed + 1 + place)  # as fleet numbers them


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(list(numbers)).generate_state(1)[0] >> 1)


def model_parallel_manual_seed(seed: int, *, per_data_rank: bool = False) -> None:
    """Seed the default stream with `seed`, and the forked one differently on each model rank.

    Args:
        per_data_rank: Make all draws, such as `paddle.rand`, differ between ranks that see
            different data. Dropout masks differ anyway. Our layers still draw their weights alike
            on all ranks, and `GradientReducer` copies other layers' from the first.
    """
    seed, mesh = whole_number("seed", seed, 0), current_mesh()
    mesh.seed = seed
    random.tracker().reset()
    replica = [mesh.rank(axis) for axis in (*BATCH_AXES, CONTEXT)]
    if per_data_rank and any(replica):
        random.tracker().add(_WEIGHT_STREAM, seed)
        # Hashed, or one replica's masks would be those of another under the next seed.
        seed = _mixed(seed, *replica)
    _add_rank_stream(seed)
    paddle.seed(seed)


def weight_stream() -> AbstractContextManager[None]:
    """The stream that is alike on all data ranks, in which to draw initial weights."""
    if has_stream(_WEIGHT_STREAM) and not _draws_alike.get():
        return random.tracker().rng_state(_WEIGHT_STREAM)
    return nullcontext()


@contextmanager
def seeded_for_layer(place: int) -> Iterator[None]:
    """Streams that depend on the job's seed and on `place`, and not on what was drawn before."""
    mesh, present = current_mesh(), RandomState.with_rank_stream()
    seed = place if mesh.seed is None else _mixed(mesh.seed, place)
    paddle.seed(_mixed(seed, 1 + mesh.rank(TENSOR)))
    random.set_stream(RANK_STREAM, paddle.get_rng_state())  # which Paddle's split layers draw from
    paddle.seed(seed)
    token = _draws_alike.set(True)
    try:
        yield
    finally:
        _draws_alike.reset(token)
        present.restore()


class RandomState:
    """Every stream of Paddle's, and Python's and NumPy's global ones, as they are now."""

    def __init__(self) -> None:
        self._host: tuple[Any, Any] = python_random.getstate(), np.random.get_state()
        self._default = paddle.get_rng_state()
        self._tracked = random.tracker().get_states_tracker()

    def restore(self) -> None:
        random.tracker().set_states_tracker(self._tracked)
        paddle.set_rng_state(self._default)
        python_random.setstate(self._host[0])
        np.random.set_state(self._host[1])

    @contextmanager
    def replayed(self) -> Iterator[None]:
        present = RandomState()
        self.restore()
        try:
            yield
        finally:
            present.restore()

    @classmethod
    def with_rank_stream(cls) -> RandomState:
        """Creates the forked stream first: one that appeared later could not be replayed."""
        _fork()
        return cls()


def is_named(stream: str) -> bool:
    return stream.startswith(_TRACKED)


def is_the_devices(stream: str) -> bool:
    """Whether it means nothing on another type of device."""
    return stream == _DEVICE or is_named(stream)


def exported_streams() -> dict[str, Any]:
    """Every stream of this rank, as JSON data."""
    numpy = np.random.get_state(legacy=False)
    found = {
        _PYTHON: python_random.getstate(),
        _NUMPY: json.loads(json.dumps(numpy, default=np.ndarray.tolist)),
        _HOST: random.export_state(paddle.get_rng_state("cpu")),
    }
    if paddle.get_device() != "cpu":
        found[_DEVICE] = random.export_state(paddle.get_rng_state())
    tracked = random.tracker().get_states_tracker()
    return found | {_TRACKED + name: random.export_state(state) for name, state in tracked.items()}


def restorer(streams: Mapping[str, Any]) -> Callable[[], None]:
    """Checks what `exported_streams` gave, and returns the function that puts it in place."""
    steps: list[Callable[[], None]] = []
    for name, data in streams.items():
        if name == _PYTHON:
            twister = data[0], tuple(data[1]), data[2]
            python_random.Random().setstate(twister)
            steps.append(functools.partial(python_random.setstate, twister))
        elif name == _NUMPY:
            present = np.random.get_state(legacy=False)
            np.random.set_state(data)
            np.random.set_state(present)
            steps.append(functools.partial(np.random.set_state, data))
        elif is_named(name):
            stream = name.removeprefix(_TRACKED), random.imported_state(data)
            steps.append(functools.partial(random.set_stream, *stream))
        elif name == _HOST:
            steps.append(cpu_restorer(data))
        else:
            steps.append(functools.partial(paddle.set_rng_state, random.imported_state(data)))

    def restore() -> None:
        for step in steps:
            step()

    return restore


get_cuda_rng_tracker = get_rng_tracker
"""Megatron's name for `get_rng_tracker`."""
model_parallel_cuda_manual_seed = model_parallel_manual_seed
"""Megatron's name for `model_parallel_manual_seed`."""
