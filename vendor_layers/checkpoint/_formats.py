"""Tells which format a folder is in."""

from __future__ import annotations

from pathlib import Path

from vendor_layers.checkpoint import _manifest, _plain
from vendor_layers.checkpoint._files import os_errors
from vendor_layers.checkpoint._stored import Contents, some
from vendor_layers.errors import CheckpointError

OURS, PLAIN, TRAINER = _manifest.FORMAT, "safetensors", "paddlenlp-trainer"


def _detect(path: Path) -> str | None:
    if path.is_file():
        return PLAIN if path.suffix == ".safetensors" else None
    if (path / _manifest.NAME).is_file():
        return OURS
    if any(path.glob("model_state*.pdparams")):
        return TRAINER
    # Not `exists`: a broken link is a missing file, and should be reported as one.
    return PLAIN if {_plain.SINGLE, _plain.INDEX} & {p.name for p in path.glob("*")} else None


def detect(path: Path) -> str:
    with os_errors(f"read {path}"):
        if found := _detect(path):
            return found
        if not path.exists():
            raise CheckpointError(f"{path} does not exist. Give the folder of a checkpoint.")
        if not path.is_dir():
            raise CheckpointError(f"{path} is a file. Give the folder of a checkpoint.")
        within = sorted(p.name for p in path.iterdir() if p.is_dir() and _detect(p))
    raise CheckpointError(
        f"{path} is not a checkpoint: it has no {_manifest.NAME}, {_plain.SINGLE} or "
        "model_state*.pdparams. "
        + (f"Give one of its folders: {some(within)}." if within else "Did a save to it finish?")
    )


def open_for_load(path: Path) -> Contents:
    found = detect(path)
    if found == TRAINER and not (path / _plain.SINGLE).is_file():
        raise CheckpointError(
            f"{path} is a checkpoint of PaddleNLP's Trainer. Resume it in Trainer, or load its "
            f"weights after `vendor-layers reshard {path} DST --degree 1`."
        )
    return _manifest.read(path) if found == OURS else _plain.read(path)
