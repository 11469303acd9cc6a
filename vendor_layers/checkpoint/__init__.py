"""Checkpoints that load at any tensor, pipeline or data degree. See docs/checkpoints.md.

Importing this package does not import Paddle: the offline commands live on it too.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddle.optimizer import Optimizer

__all__ = ["load", "save"]


def save(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Write `model`, and `optimizer` if given, to the folder `path`. Every rank must call this.

    It replaces a checkpoint that is already there, atomically: a kill or a full disk leaves the
    earlier one whole. Other files in the folder stay as they are.
    """
    from vendor_layers.checkpoint.live import saving

    saving.save(path, model, optimizer)


def load(path: str | os.PathLike[str], model: Layer, optimizer: Optimizer | None = None) -> None:
    """Fill `model`, and `optimizer` if given, from the folder `path`. Every rank must call this.

    The folder is one that `save` or `vendor-layers reshard` wrote, at any degrees, or a Hugging
    Face safetensors folder. Each rank reads only its own slices. If any rank finds a fault, all
    raise before anything changes.
    """
    from vendor_layers.checkpoint.live import loading

    loading.load(path, model, optimizer)
