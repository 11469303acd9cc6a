"""Tools that check a model or a backend. The kit and the emulator run from the command."""

import importlib
from typing import TYPE_CHECKING, Any

from vendor_layers.core.lazy import showing_the_cause

__all__ = ["assert_matches_dense"]

if TYPE_CHECKING:
    from vendor_layers.testing.dense import assert_matches_dense
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:  # on first use, because the launcher must not import Paddle
            with showing_the_cause(f"{__name__}.{name}"):
                return getattr(importlib.import_module(f"{__name__}.dense"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
