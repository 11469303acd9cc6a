"""Paddle's seed, and fleet's named random streams."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import random

RANK_STREAM: str = random.MODEL_PARALLEL_RNG
tracker = random.get_rng_state_tracker
seed_as_fleet_does = random.model_parallel_random_seed


def initial_seed() -> int:
    return core.default_cpu_generator().initial_seed()


def has_stream(name: str) -> bool:
    return name in tracker().states_


def set_stream(name: str, states: list[Any]) -> None:
    if not has_stream(name):  # without `add`, which would seed the CPU's default stream too
        current = paddle.incubate.get_rng_state(use_index=True)
        tracker().states_[name] = paddle.incubate.register_rng_state_as_index()
        paddle.incubate.set_rng_state(current, use_index=True)
    tracker().set_states_tracker({name: states})


def _own_index(states: list[Any]) -> int:
    """Paddle lists the state of every visible device, and a rank draws from one."""
    return int(paddle.get_device().partition(":")[2] or 0) if len(states) > 1 else 0


def export_state(states: list[Any]) -> dict[str, Any]:
    _, seed, offset, engine = states[_own_index(states)].__getstate__()
    return {"seed": seed, "offset": offset, "engine": bytes(engine).decode()}


def imported_state(data: dict[str, Any], device: str | None = None) -> list[Any]:
    """For `paddle.set_rng_state`, with every device's generator in the exported state."""
    states = []
    for present in paddle.get_rng_state(device):
        fields = present.__getstate__()[0], data["seed"], data["offset"], [*data["engine"].encode()]
        states.append(core.GeneratorState.__new__(core.GeneratorState))
        states[-1].__setstate__(fields)
    return states
