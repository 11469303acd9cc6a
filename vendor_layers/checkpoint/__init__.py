"""Checkpoints that load on any mesh. See docs/guides/checkpoints.md.

Importing this package does not import Paddle: the offline commands live on it too.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vendor_layers.checkpoint.live.background import PendingSave

if TYPE_CHECKING:
    from paddle.amp import GradScaler
    from paddle.nn import Layer
    from paddle.optimizer import Optimizer

    from vendor_layers.checkpoint.formats.naming import Rename, Transpose
    from vendor_layers.checkpoint.rescuing.guard import Rescue

__all__ = ["PendingSave", "exists", "export", "load", "rescue", "save"]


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
    or a full disk leaves the earlier one whole. Replicas that differ each get their values back.
    Other files in the folder stay, but weights that transformers would load are renamed.

    Args:
        extra: Any JSON value, such as the step and the position in the data. `load` returns it.
        wait: If False, return a `PendingSave` once the state is copied to host memory.
    """
    from vendor_layers.checkpoint.live import saving
    from vendor_layers.checkpoint.live.model import tensors_of

    return saving.save(path, lambda: tensors_of(model), optimizer, scaler, extra, wait)


def rescue(
    path: str | os.PathLike[str],
    model: Layer,
    optimizer: Optimizer,
    *,
    scaler: GradScaler | None = None,
) -> Rescue:
    """If a rank dies inside this `with` block, the others save the last finished step to `path`.

    Every rank must enter it, around the training loop. In each step, put the update inside
    `with rescue.updating(extra=...):`, where `rescue` is the block's value and `extra` is as for
    `save`. The survivors then write what `save` would have written after the last such update, and
    raise an error. If they lack a shard, they say so, and leave the earlier checkpoint whole.
    """
    from vendor_layers.checkpoint.live.model import tensors_of
    from vendor_layers.checkpoint.rescuing.guard import Rescue

    return Rescue(path, model, lambda: tensors_of(model), optimizer, scaler)


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a `save` to this folder has finished. One that was killed leaves only the folder."""
    from vendor_layers.checkpoint.formats import files
    from vendor_layers.checkpoint.formats.native import manifest
    from vendor_layers.checkpoint.live.background import finish_earlier

    finish_earlier()
    return os.path.lexists(files.as_path(path) / manifest.NAME)


def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    model: Layer,
    optimizer: Optimizer | None = None,
    *,
    scaler: GradScaler | None = None,
    restore_random: bool | None = None,
    rename: Rename = None,
    transpose: Transpose = None,
    strict: bool = True,
    first_copy: bool = False,
) -> Any:
    """Fill `model`, and what else is given, from `path`. Returns the saved `extra`.

    Every rank must call this. Each reads only its own slices. If any rank finds a fault, all raise
    before anything changes.

    Args:
        path: A folder that `save` or `vendor-layers reshard` wrote, at any degrees; a Hugging Face
            safetensors folder; or a state dict of whole tensors.
        restore_random: Whether to put back the random streams; by default, if `optimizer` is given.
            One that cannot go on with this mesh or device gets a seed made from the saved state.
        rename: From stored names to the model's: a function, or a dict whose keys are whole names
            or regular expressions to substitute.
        transpose: Whether linear weights are stored as `[out, in]`; or shell patterns of the
            tensors that are stored transposed; or a dict from such patterns to True or False.
        strict: If False, a tensor that is not stored keeps its value, and one that the model has no
            place for is left out, each with a warning.
        first_copy: Of values that differed along an axis whose size has changed, take the first
            rank's. By default they are refused.
    """
    from vendor_layers.checkpoint.live import loading
    from vendor_layers.checkpoint.live.model import tensors_of

    options = optimizer, scaler, restore_random, rename, transpose, strict, first_copy
    return loading.load(path, loading.LoadRequest(lambda: tensors_of(model), *options))


def export(
    path: str | os.PathLike[str],
    model: Layer,
    like: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    rename: Rename = None,
    transpose: Transpose = None,
    strict: bool = True,
    progress: bool = True,
    first_copy: bool = False,
) -> None:
    """Write `model` to the folder `path`, for transformers. Every rank must call this.

    Adapters are merged and quantised weights are decoded in the result, and the model stays as it
    is. The folder appears whole or not at all. It replaces only an earlier export.

    Args:
        like: The published folder whose names, orientation, shards and other files to take.
        dtype: Of floating-point tensors; by default, the model's own.
        rename, transpose: As for a `load` from `like`.
        strict: If False, leave out the model's tensors that `like` has no place for, and copy
            those of `like` that the model lacks.
        progress: Show a progress bar on the first rank.
        first_copy: Of a tensor that differs between replicas, write the first rank's values.
    """
    from vendor_layers.checkpoint.formats.files import as_path
    from vendor_layers.checkpoint.live import exporting
    from vendor_layers.checkpoint.offline.exporting import ExportOptions

    options = ExportOptions(as_path(like), dtype, rename, transpose, strict, first_copy)
    exporting.export(path, model, options, progress)
