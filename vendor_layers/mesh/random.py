"""Random streams. The default stream is alike across a tensor group; the forked one differs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu.random import MODEL_PARALLEL_RNG, get_rng_state_tracker

from vendor_layers.layout import whole_number
from vendor_layers.mpu import groups

_MEGATRON_NAME = "model-parallel-rng"


def get_rng_tracker() -> Any:
    """Fleet's own tracker, with Megatron's `fork`, `get_states` and `set_states` added to it.

    Use `with get_rng_tracker().fork():` around dropout on activations that are split.
    """
    tracker = get_rng_state_tracker()
    tracker.fork = _fork
    tracker.get_states = tracker.get_states_tracker
    tracker.set_states = tracker.set_states_tracker
    return tracker


def _fork(name: str = MODEL_PARALLEL_RNG) -> AbstractContextManager[None]:
    tracker = get_rng_state_tracker()
    if name == _MEGATRON_NAME and name not in tracker.states_:
        name = MODEL_PARALLEL_RNG
    if name == MODEL_PARALLEL_RNG and name not in tracker.states_:
        _add_rank_stream(core.default_cpu_generator().initial_seed() % 2**31)
    return tracker.rng_state(name)


def _add_rank_stream(seed: int) -> None:
    stages = groups.get_pipeline_model_parallel_world_size()
    place = groups.get_tensor_model_parallel_rank() * stages
    place += groups.get_pipeline_model_parallel_rank()
    get_rng_state_tracker().add(MODEL_PARALLEL_RNG, seed + 1 + place)  # as fleet numbers them


def model_parallel_manual_seed(seed: int) -> None:
    """Seed the default stream with `seed`, and the forked one differently on each model rank."""
    seed = whole_number("seed", seed, 0)
    get_rng_state_tracker().reset()
    _add_rank_stream(seed)
    paddle.seed(seed)


class RandomState:
    """Every stream, as it is now."""

    def __init__(self) -> None:
        self._default = paddle.get_rng_state()
        self._tracked = get_rng_state_tracker().get_states_tracker()

    def restore(self) -> None:
        get_rng_state_tracker().set_states_tracker(self._tracked)
        paddle.set_rng_state(self._default)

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


get_cuda_rng_tracker = get_rng_tracker
model_parallel_cuda_manual_seed = model_parallel_manual_seed
