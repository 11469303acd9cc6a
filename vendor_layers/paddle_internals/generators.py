"""Paddle's random generators, reached without `paddle.seed` and `paddle.set_rng_state`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paddle.base import core

from vendor_layers.paddle_internals.random import export_state, imported_state


def seeded_state(seed: int) -> dict[str, Any]:
    """What `export_state` would give after `paddle.seed(seed)`. No stream changes."""
    generator = core.Generator()
    generator.manual_seed(seed)
    return export_state([generator.get_state()])


def cpu_restorer(exported: dict[str, Any]) -> Callable[[], None]:
    """Paddle 3.2's `set_rng_state` fails if it is given a device."""
    (state,) = imported_state(exported, "cpu")
    return functools.partial(core.default_cpu_generator().set_state, state)
