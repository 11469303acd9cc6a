"""Random generators other than the ones that Paddle draws from."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from vendor_layers.paddle_internals.random import export_state


def seeded_state(seed: int) -> dict[str, Any]:
    """What `export_state` would give after `paddle.seed(seed)`. No stream changes."""
    generator = core.Generator()
    generator.manual_seed(seed)
    return export_state([generator.get_state()])
