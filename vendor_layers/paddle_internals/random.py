"""Paddle's seed, and fleet's named random streams."""

from __future__ import annotations

from paddle.base import core
from paddle.distributed.fleet.layers.mpu import random

RANK_STREAM: str = random.MODEL_PARALLEL_RNG
tracker = random.get_rng_state_tracker
seed_as_fleet_does = random.model_parallel_random_seed


def initial_seed() -> int:
    return core.default_cpu_generator().initial_seed()


def has_stream(name: str) -> bool:
    return name in tracker().states_
