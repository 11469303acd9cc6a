"""Saving: the ranks agree on who writes what, write it, and the first rank commits."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from vendor_layers.checkpoint.formats import manifest, plain, rank_files
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert, raw
from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.folder import UNCHANGED, Transaction
from vendor_layers.checkpoint.formats.fused import has_fused_name
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import Contents, File, Stored
from vendor_layers.checkpoint.formats.tiles import splits_of
from vendor_layers.checkpoint.live import changes, streams
from vendor_layers.checkpoint.live.background import PendingSave, finish_earlier
from vendor_layers.checkpoint.live.inventory import combine
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, Live
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, require_scaler
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import PIPELINE, TENSOR, current_mesh
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.tensors import deferred

_SAMPLE = 8


def save(
    path: object,
    describe: Callable[[], list[Live]],
    optimizer: Any = None,
    scaler: Any = None,
    extra: Any = None,
    wait: bool = True,
) -> PendingSave | None:
    """`describe` gives the model's tensors. It runs where every rank hears of its faults."""
    finish_earlier()
    job = Job()
    saving = _Saving(job)
    with ExitStack() as stack:
        survey = functools.partial(saving.survey, path, describe, optimizer, scaler, extra)
        reports = job.together("checkpoint.save", survey)
        label = f"checkpoint.save ({reports[0]['shards']})"
        job.together(f"the start of {label}", lambda: saving.begin(reports, stack, not wait))
        transaction = stack.pop_all()

    def finish() -> None:
        with transaction:
            written = job.together(f"the writing of {label}", saving.write)
            job.together(f"the end of {label}", lambda: saving.commit(written))

    if not wait:
        return PendingSave(finish)
    finish()
    return None


def _scaler_state(scaler: Any) -> dict[str, Any] | None:
    state = require_scaler(scaler) and scaler.state_dict()
    return {key: np.asarray(value).item() for key, value in state.items()} if state else None


def _sample(live: Live) -> list[float] | None:
    """A few of a parameter's values. Buffers, such as running means, may differ between ranks."""
    is_statistic = live.name.rpartition(".")[2] in ("_mean", "_variance")  # of a batch norm
    if is_statistic or not isinstance(live.tensor, Parameter) or 0 in live.shard.shape:
        return None
    flat = live.peek().reshape(-1)
    values = flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLE)).astype(np.int64)]
    if live.dtype in FLOATS:
        values = convert(values, live.dtype, "float64")
    return values.real.astype(np.float64).tolist()


def _own_name(shards: str, rank: int) -> str:
    return f"{shards}/rank{rank:05d}.json"


class _Duty(NamedTuple):
    """A shard, or a run of one, that this rank writes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    place: tuple[int, int, int]
    is_run: bool
    get: Callable[[], np.ndarray]

    @classmethod
    def of(cls, live: Live, copies: bool) -> _Duty:
        # `pop` lets go of the copy as soon as it is written.
        get = [live.copy()].pop if copies else live.peek
        return cls(live.name, live.dtype, live.shape, live.place, live.window is not None, get)


class _Saving:
    def __init__(self, job: Job) -> None:
        self._job = job

    def survey(
        self,
        path: object,
        describe: Callable[[], list[Live]],
        optimizer: Any,
        scaler: Any,
        extra: Any,
    ) -> dict[str, Any]:
        deferred.settle()  # or an update by hand could have put a wrong id's NaN in the weights
        self._folder: Path = as_path(path).absolute()  # the script may move while we write
        self._transaction = Transaction(self._folder)
        tensors = describe()
        if fused := [
            live.name for live in tensors if live.has_unknown_parts and live.shard.is_split
        ]:
            message = f"{fused[0]} is a fused layer, and is right only at this tensor degree."
            warnings.warn(f"{message} {DECLARE_PARTS}", stacklevel=2)
        live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, tensors)
        stored, encodings = changes.as_stored(tensors)
        self._mine = {
            "model": stored,
            "optimizer": live_optimizer.state() if live_optimizer else [],
        }
        self._own_file = rank_files.encode(random.exported_streams(), extra)
        own = json.loads(self._own_file)
        mesh = current_mesh()
        tensor, pipeline = mesh.size(TENSOR), mesh.size(PIPELINE)
        data = max(1, self._job.size // (tensor * pipeline))
        self._degrees = {"data": data, "pipeline": pipeline, "tensor": tensor}
        self._device = paddle.get_device().partition(":")[0]
        return {
            "place": self._job.place,
            "digests": streams.digests(own["streams"] | {streams.EXTRA: own["extra"]}),
            "scaler": _scaler_state(scaler),
            "encodings": encodings,
            "adapted": changes.adapted_layers(tensors),
            "unknown_parts": [live.name for live in tensors if live.has_unknown_parts],
            "linear": [live.name for live in tensors if live.is_linear_weight],
            "shards": self._transaction.shards,
            "stage": mesh.rank(PIPELINE),
            "optimizer": live_optimizer.settings() if live_optimizer else None,
            "tensors": [
                self._line(section, live) for section, lives in self._mine.items() for live in lives
            ],
        }

    def _line(self, section: str, live: Live) -> tuple[Any, ...]:
        splits = [(s.layout.to_dict(), s.degree, s.over) for s in splits_of(live.shard)]
        has_copies = self._job.size > math.prod(degree for _, degree, _ in splits)
        sample = _sample(live) if has_copies and section == "model" else None
        return section, live.names, live.dtype, splits, live.place, sample

    def begin(self, reports: Sequence[dict[str, Any]], stack: ExitStack, copies: bool) -> None:
        """After this, if it `copies`, nothing touches the model or Paddle."""
        if len({(report["optimizer"] or {}).get("class") for report in reports}) > 1:
            raise UsageError(
                "The ranks pass different optimizers. Pass one on every rank, or none."
            )
        self._first, self._reports = reports[0], reports
        self._entries, self._aliases = combine(reports)
        self._ranks = [(report["place"], report["digests"]) for report in reports]
        if self._job.rank == 0:
            stack.enter_context(self._transaction.open())
        self._duties = {
            section: [
                _Duty.of(live, copies)
                for live in lives
                if self._entries[section, live.name].writers[live.place] == self._job.rank
            ]
            for section, lives in self._mine.items()
        }
        del self._mine

    def write(self) -> dict[str, Any]:
        rank, shards = self._job.rank, self._first["shards"]
        if not (self._folder / shards).is_dir():
            raise CheckpointError(
                f"Rank {rank} cannot see what rank 0 wrote in {self._folder}. Give every rank the "
                "same path, on a file system that they share."
            )
        files, pieces = {}, []
        while self._duties:
            mine = self._duties.pop(section := next(iter(self._duties)))
            if not mine:
                continue
            name = f"{shards}/{section}-rank{rank:05d}.safetensors"
            listing = [(duty.name, duty.dtype, duty.shape) for duty in mine]
            with (
                os_errors(f"write {self._folder / name}", UNCHANGED),
                Writer(self._folder / name, section, listing) as writer,
            ):
                for duty in mine:
                    offset, crc = writer.write(duty.name, [raw(duty.get())])
                    piece = {"rank": duty.place[0], "file": name, "offset": offset, "crc32": crc}
                    piece |= {"elements": duty.shape[0]} if duty.is_run else {}
                    pieces.append((section, duty.name, duty.place, piece))
            files[name] = dataclasses.asdict(writer.record)
        name = _own_name(shards, rank)
        with os_errors(f"write {self._folder / name}", UNCHANGED):
            files[name] = dataclasses.asdict(rank_files.write(self._folder / name, self._own_file))
        return {"files": files, "pieces": pieces}

    def commit(self, written: Sequence[dict[str, Any]]) -> None:
        if self._job.rank:
            return
        ranks = [
            {"place": place, "file": _own_name(self._first["shards"], rank)}
            for rank, (place, _) in enumerate(self._ranks)
        ]
        job = {"axes": self._job.axes, "device": self._device, "ranks": ranks}
        contents = Contents(
            self._folder,
            manifest.FORMAT,
            self._degrees,
            aliases=self._aliases,
            optimizer=self._first["optimizer"],
            scaler=self._first["scaler"],
            job=job | {"varies": streams.varying_axes(self._ranks)},
        )
        places: dict[tuple[str, str], list[Any]] = {key: [] for key in self._entries}
        for report in written:
            contents.files.update({name: File(**file) for name, file in report["files"].items()})
            for section, name, *place in report["pieces"]:
                places[section, name].append(place)
        encodings = {name: e for r in self._reports for name, e in r["encodings"].items()}
        unknown = {name for report in self._reports for name in report["unknown_parts"]}
        linear = {name for report in self._reports for name in report["linear"]}
        for (section, name), entry in self._entries.items():
            first, *further = entry.splits
            layout, degree = first.layout, first.degree
            in_order = [piece for _, piece in sorted(places[section, name])]
            pieces = manifest.pieces_of(name, layout, degree, in_order, further)
            stages = tuple(sorted(entry.stages))
            is_fused = section == "model" and has_fused_name(name)
            contents.tensors[section][name] = Stored(
                name,
                entry.dtype,
                layout,
                degree,
                pieces,
                stages,
                first.over,
                tuple(further),
                encoding=encodings.get(name),
                is_linear=name in linear if (section, len(layout.shape)) == ("model", 2) else None,
                has_known_parts=name not in unknown if is_fused else None,
            )
        adapted = [layer for report in self._reports for layer in report["adapted"]]
        contents.adapters = changes.adapters_entry(adapted, list(contents.tensors["model"]))
        self._transaction.commit(contents)
        if published := [n for n in (plain.SINGLE, plain.INDEX) if (self._folder / n).exists()]:
            warnings.warn(
                f"{self._folder} also holds {published[0]}, with older weights that transformers "
                "would load. Save to a folder of its own, and serve what checkpoint.export writes.",
                stacklevel=2,
            )
