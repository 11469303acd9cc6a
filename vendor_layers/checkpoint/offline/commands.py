"""What the `inspect` and `reshard` commands do, apart from printing."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats import conflicts, detection, transaction
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.paddlenlp.trainer import TrainerCheckpoint
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Contents, Stored
from vendor_layers.checkpoint.offline.resharding import Resharding, SafetensorsResharding
from vendor_layers.checkpoint.offline.trainer_writer import TrainerResharding
from vendor_layers.errors import CheckpointError, UsageError


def _detect(path: Path, layout_file: Path | None) -> str:
    found = detection.detect(path)
    if layout_file is not None and found != detection.TRAINER:
        raise UsageError(
            f"--layout is for checkpoints of PaddleNLP's Trainer, and {path} is not one. "
            "Leave it out."
        )
    return found


def plan_resharding(
    path: Path, degree: int, layout_file: Path | None, first_copy: bool
) -> Resharding:
    found = _detect(path, layout_file)
    if found == detection.TRAINER:
        return TrainerResharding(TrainerCheckpoint(path, layout_file), degree, first_copy)
    if found == detection.PLAIN:
        raise CheckpointError(
            f"{path} holds whole tensors, and no layouts to split them by. It needs no "
            "resharding: checkpoint.load slices it at any degree."
        )
    return SafetensorsResharding(detection.open_for_load(path), degree, first_copy)


def inspect(path: Path, layout_file: Path | None = None) -> dict[str, Any]:
    """A report, as JSON data. Its keys are documented, so they keep their meaning."""
    return transaction.steadily(path, lambda: _inspect(path, layout_file))


def _inspect(path: Path, layout_file: Path | None) -> dict[str, Any]:
    earlier = transaction.generation(path)
    found = _detect(path, layout_file)
    if found == detection.TRAINER:
        contents = TrainerCheckpoint(path, layout_file).contents
    else:
        contents = manifest.read(path) if found == detection.OURS else huggingface.read(path)
    problems = _problems(contents)
    if problems and transaction.has_changed(path, earlier):
        raise CheckpointError(problems[0])  # and so it is read again
    return {
        "path": str(path),
        "format": found,
        "version": contents.version,
        "degrees": contents.mesh,
        "bytes": sum(stored.nbytes for _, stored in contents),
        "optimizer": contents.optimizer,
        "aliases": contents.aliases,
        "axes": contents.job and contents.job["axes"],
        "scaler": contents.scaler,
        "adapters": contents.adapters,
        "warnings": list(filter(None, [conflicts.clash(contents)])),
        "tensors": [
            {"name": stored.name, "section": section, "bytes": stored.nbytes}
            | manifest.describe(stored)
            | _copies(stored)
            for section, stored in contents
        ],
        "integrity": {
            "ok": not problems,
            "checksums": found == detection.OURS,
            "problems": problems,
        },
    }


def _copies(stored: Stored) -> dict[str, Any]:
    return {"copies": len(stored.every_copy), "along": stored.copies.along} if stored.copies else {}


def _problems(contents: Contents) -> list[str]:
    """At most one for each file. Formats without checksums were checked as they were opened."""
    reader, problems = Reader(contents), {}
    for name in contents.files:
        try:
            reader.check_file(name)
        except CheckpointError as error:
            problems[name] = str(error)
    for stored, run in contents.runs():
        if run.crc32 is not None and run.file not in problems:
            try:
                reader.read_piece(stored, run)
            except CheckpointError as error:
                problems[run.file] = str(error)
    return list(problems.values())
