"""Checkpoints that load at any tensor, pipeline or data degree. See docs/checkpoints.md.

Importing this package does not import Paddle: the offline commands live on it too.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from vendor_layers.checkpoint.live.background import PendingSave

if TYPE_CHECKING:
    from paddle.amp import GradScaler
    from paddle.nn import Layer
    from paddle.optimizer import Optimizer

__all__ = ["PendingSave", "exists", "load", "save"]


def save(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizer | None = None,
    *,
    scaler: GradScaler | None = None,
    extra: Any = None,
    wait: bool = True,
) -> PendingSave | None:
    """Write `model`, what else is given, and every random stream to the folder `path`.

    Every rank must call this. It replaces a checkpoint that is already there, atomically: a kill
    or a full disk leaves the earlier one whole. Other files in the folder stay as they are.

    Args:
        extra: Any JSON value, such as the step and the position in the data. `load` returns it.
        wait: If False, return a `PendingSave` once the state is copied to host memory.
    """
    from vendor_layers.checkpoint.live import saving

    return saving.save(path, model, optimizer, scaler, extra, wait)


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a `save` to this folder has finished. One that was killed leaves only the folder."""
    from vendor_layers.checkpoint.formats import files, manifest
    from vendor_layers.checkpoint.live.background import finish_earlier

    finish_earlier()
    return os.path.lexists(files.as_path(path) / manifest.NAME)


def load(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizer | None = None,
    *,
    scaler: GradScaler | None = None,
    restore_random: bool = False,
) -> Any:
    """Fill `model`, and what else is given, from the folder `path`. Returns the saved `extra`.

    Every rank must call this. The folder is one that `save` or `vendor-layers reshard` wrote, at
    any degrees, or a Hugging Face safetensors folder. Each rank reads only its own slices. If any
    rank finds a fault, all raise before anything changes.

    Args:
        restore_random: Put back the random streams. A warning names any that has no meaning on
            this mesh or device, which then stays as it is.
    """
    from vendor_layers.checkpoint.live import loading

    return loading.load(path, model, optimizer, scaler, restore_random)
