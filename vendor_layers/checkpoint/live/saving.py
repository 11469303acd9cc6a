"""Saving: the ranks agree on who writes what, write it, and the first rank commits."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats import manifest
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert, raw
from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.folder import UNCHANGED, Transaction
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import Contents, File, Stored
from vendor_layers.checkpoint.live.inventory import combine
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, Live, tensors_of
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh.axes import PIPELINE, TENSOR, current_mesh
from vendor_layers.paddle_internals.parameters import Parameter

_SAMPLE = 8


def save(path: object, model: Any, optimizer: Any) -> None:
    job = Job()
    saving = _Saving(job)
    with ExitStack() as stack:
        reports = job.together("checkpoint.save", lambda: saving.survey(path, model, optimizer))
        # Topics name the save, so that no rank takes a message of an abandoned one for its own.
        label = f"checkpoint.save ({reports[0]['shards']})"
        job.together(f"the start of {label}", lambda: saving.begin(reports, stack))
        written = job.together(f"the writing of {label}", saving.write)
        job.together(f"the end of {label}", lambda: saving.commit(written))


def _sample(live: Live) -> list[float] | None:
    """A few of a parameter's values. Buffers, such as running means, may differ between ranks."""
    is_statistic = live.name.rpartition(".")[2] in ("_mean", "_variance")  # of a batch norm
    if is_statistic or not isinstance(live.tensor, Parameter) or 0 in live.shard.shape:
        return None
    flat = live.get().reshape(-1)
    values = flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLE)).astype(np.int64)]
    if live.dtype in FLOATS:
        values = convert(values, live.dtype, "float64")
    return values.real.astype(np.float64).tolist()


class _Saving:
    def __init__(self, job: Job) -> None:
        self._job = job

    def survey(self, path: object, model: Any, optimizer: Any) -> dict[str, Any]:
        self._folder: Path = as_path(path)
        self._transaction = Transaction(self._folder)
        tensors = tensors_of(model)
        if fused := [
            live.name for live in tensors if live.has_unknown_parts and live.shard.is_split
        ]:
            message = f"{fused[0]} is a fused layer, and is right only at this tensor degree."
            warnings.warn(f"{message} {DECLARE_PARTS}", stacklevel=2)
        live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, tensors)
        self._mine = {
            "model": tensors,
            "optimizer": live_optimizer.state() if live_optimizer else [],
        }
        return {
            "shards": self._transaction.shards,
            "stage": current_mesh().rank(PIPELINE),
            "optimizer": live_optimizer.settings() if live_optimizer else None,
            "tensors": [
                self._line(section, live) for section, lives in self._mine.items() for live in lives
            ],
        }

    def _line(self, section: str, live: Live) -> tuple[Any, ...]:
        shard = live.shard
        has_copies = section == "model" and self._job.size > shard.degree
        place = shard.layout.to_dict(), shard.degree, live.place
        return section, live.names, live.dtype, *place, _sample(live) if has_copies else None

    def begin(self, reports: Sequence[dict[str, Any]], stack: ExitStack) -> None:
        if len({(report["optimizer"] or {}).get("class") for report in reports}) > 1:
            raise UsageError(
                "The ranks pass different optimizers. Pass one on every rank, or none."
            )
        self._first = reports[0]
        self._entries, self._aliases = combine(reports)
        if self._job.rank == 0:
            stack.enter_context(self._transaction.open())

    def write(self) -> dict[str, Any]:
        rank, shards = self._job.rank, self._first["shards"]
        if not (self._folder / shards).is_dir():
            raise CheckpointError(
                f"Rank {rank} cannot see what rank 0 wrote in {self._folder}. Give every rank the "
                "same path, on a file system that they share."
            )
        files, pieces = {}, []
        for section, lives in self._mine.items():
            writers = [self._entries[section, live.name].writers for live in lives]
            mine = [t for t, w in zip(lives, writers, strict=True) if w[t.place] == rank]
            if not mine:
                continue
            name = f"{shards}/{section}-rank{rank:05d}.safetensors"
            listing = [(live.name, live.dtype, live.shape) for live in mine]
            with (
                os_errors(f"write {self._folder / name}", UNCHANGED),
                Writer(self._folder / name, section, listing) as writer,
            ):
                for live in mine:
                    offset, crc = writer.write(live.name, [raw(live.get())])
                    piece = {"rank": live.shard.rank, "file": name, "offset": offset, "crc32": crc}
                    piece |= {} if live.window is None else {"elements": live.shape[0]}
                    pieces.append((section, live.name, live.place, piece))
            files[name] = dataclasses.asdict(writer.record)
        return {"files": files, "pieces": pieces}

    def commit(self, written: Sequence[dict[str, Any]]) -> None:
        if self._job.rank:
            return
        tensor = current_mesh().size(TENSOR)
        pipeline = current_mesh().size(PIPELINE)
        data = max(1, self._job.size // (tensor * pipeline))
        contents = Contents(
            self._folder,
            manifest.FORMAT,
            {"data": data, "pipeline": pipeline, "tensor": tensor},
            aliases=self._aliases,
            optimizer=self._first["optimizer"],
        )
        places: dict[tuple[str, str], list[Any]] = {key: [] for key in self._entries}
        for report in written:
            contents.files.update({name: File(**file) for name, file in report["files"].items()})
            for section, name, *place in report["pieces"]:
                places[section, name].append(place)
        for (section, name), entry in self._entries.items():
            layout, degree = entry.layout, entry.degree
            in_order = [piece for _, piece in sorted(places[section, name])]
            pieces = manifest.pieces_of(name, layout, degree, in_order)
            stages = tuple(sorted(entry.stages))
            contents.tensors[section][name] = Stored(
                name, entry.dtype, layout, degree, pieces, stages
            )
        self._transaction.commit(contents)
