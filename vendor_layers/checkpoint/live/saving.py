"""Saving: the ranks agree on who writes what, write it, and the first rank commits."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats.dtypes import raw
from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.fused import has_fused_name
from vendor_layers.checkpoint.formats.native import manifest, rank_files
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import Contents, Copies, File, Stored
from vendor_layers.checkpoint.formats.transaction import UNCHANGED, Transaction
from vendor_layers.checkpoint.formats.weight_sets import SUPERSEDED
from vendor_layers.checkpoint.live import changes, streams
from vendor_layers.checkpoint.live.background import PendingSave, finish_earlier
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.inventory import Entry, Version, combine
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, Describe, LocalTensor, shared_uses
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, has_share, require_scaler
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import PIPELINE, TENSOR, current_mesh
from vendor_layers.tensors.deferred import pending_checks


def save(
    path: object,
    describe: Describe,
    optimizer: Any = None,
    scaler: Any = None,
    extra: Any = None,
    wait: bool = True,
) -> PendingSave | None:
    """`describe` gives the model's tensors."""
    finish_earlier()
    coordinator = Coordinator()
    saving = _Saving(coordinator)
    with ExitStack() as stack:
        survey = functools.partial(saving.survey, path, describe, optimizer, scaler, extra)
        reports = coordinator.together("checkpoint.save", survey)
        label = f"checkpoint.save ({reports[0]['shards']})"
        coordinator.together(
            f"the start of {label}", lambda: saving.begin(reports, stack, not wait)
        )
        transaction = stack.pop_all()

    def finish() -> None:
        with transaction:
            written = coordinator.together(f"the writing of {label}", saving.write)
            coordinator.on_first_rank(f"the end of {label}", lambda: saving.commit(written))

    if not wait:
        return PendingSave(finish)
    finish()
    return None


def _scaler_state(scaler: Any) -> dict[str, Any] | None:
    state = require_scaler(scaler) and scaler.state_dict()
    return {key: np.asarray(value).item() for key, value in state.items()} if state else None


def _own_name(shards: str, rank: int) -> str:
    return f"{shards}/rank{rank:05d}.json"


class _WriteTask(NamedTuple):
    """A shard, or a run of one, that this rank writes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    place: tuple[int, int, int]
    is_run: bool
    get: Callable[[], np.ndarray]

    @classmethod
    def of(cls, local: LocalTensor, copies: bool) -> _WriteTask:
        # `pop` lets go of the copy as soon as it is written.
        get = [local.copy()].pop if copies else local.peek
        return cls(local.name, local.dtype, local.shape, local.place, local.window is not None, get)


class _Saving:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def survey(
        self, path: object, describe: Describe, optimizer: Any, scaler: Any, extra: Any
    ) -> dict[str, Any]:
        pending_checks.settle()  # an update by hand may have put a wrong id's NaN in the weights
        self._folder: Path = as_path(path).absolute()  # the script may move while we write
        self._transaction = Transaction(self._folder)
        tensors = describe()
        if fused := [local.name for local in tensors if local.fits_one_degree]:
            message = f"{fused[0]} is a fused layer, and is right only at this tensor degree."
            warnings.warn(f"{message} {DECLARE_PARTS}", stacklevel=2)
        live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, tensors)
        updated = live_optimizer.parameters if live_optimizer else []
        stored, encodings = changes.as_stored(tensors)
        state = live_optimizer.state() if live_optimizer else []
        self._mine = [("model", t) for t in stored] + [("optimizer", t) for t in state]
        self._own_file = rank_files.encode(random.exported_streams(), extra)
        own = json.loads(self._own_file)
        mesh = current_mesh()
        tensor, pipeline = mesh.size(TENSOR), mesh.size(PIPELINE)
        data = max(1, self._coordinator.size // (tensor * pipeline))
        self._degrees = {"data": data, "pipeline": pipeline, "tensor": tensor}
        self._device = paddle.get_device().partition(":")[0]
        return {
            "place": self._coordinator.place,
            "digests": streams.digests(own["streams"] | {streams.EXTRA: own["extra"]}),
            "scaler": _scaler_state(scaler),
            "encodings": encodings,
            "adapted": changes.adapted_layers(tensors),
            "trained": changes.trained_names(tensors),
            "unknown_parts": [local.name for local in tensors if local.has_unknown_parts],
            "linear": [local.name for local in tensors if local.is_linear_weight],
            "shards": self._transaction.shards,
            "stage": mesh.rank(PIPELINE),
            "optimizer": live_optimizer.settings() if live_optimizer else None,
            "updated": [p.name for p in updated if has_share(p)],
            "shared": shared_uses(tensors),
            "tensors": [self._line(section, local) for section, local in self._mine],
        }

    def _line(self, section: str, local: LocalTensor) -> tuple[Any, ...]:
        splits = [(s.layout.to_dict(), s.degree, s.over) for s in local.shard.cuts]
        has_copies = self._coordinator.size > math.prod(degree for _, degree, _ in splits)
        checksum = crc32(raw(local.peek())) if has_copies else 0
        return section, local.names, local.dtype, splits, local.place, checksum

    def begin(self, reports: Sequence[dict[str, Any]], stack: ExitStack, copies: bool) -> None:
        """After this, if it `copies`, nothing touches the model or Paddle."""
        if len({(report["optimizer"] or {}).get("class") for report in reports}) > 1:
            raise UsageError(
                "The ranks pass different optimizers. Pass one on every rank, or none."
            )
        self._first, self._reports = reports[0], reports
        self._entries, self._aliases = combine(reports)
        self._ranks = [(report["place"], report["digests"]) for report in reports]
        if (rank := self._coordinator.rank) == 0:
            stack.enter_context(self._transaction.open())
        self._tasks: dict[str, list[_WriteTask]] = defaultdict(list)
        for section, local in self._mine:
            if self._entries[section, local.name].is_written_by(rank, local.place):
                self._tasks[section].append(_WriteTask.of(local, copies))
        del self._mine

    def write(self) -> dict[str, Any]:
        rank, shards = self._coordinator.rank, self._first["shards"]
        if not (self._folder / shards).is_dir():
            raise CheckpointError(
                f"Rank {rank} cannot see what rank 0 wrote in {self._folder}. Give every rank the "
                "same path, on a file system that they share."
            )
        files, pieces = {}, []
        for section in list(self._tasks):
            mine = self._tasks.pop(section)
            name = f"{shards}/{section}-rank{rank:05d}.safetensors"
            listing = [(task.name, task.dtype, task.shape) for task in mine]
            with (
                os_errors(f"write {self._folder / name}", UNCHANGED),
                Writer(self._folder / name, section, listing) as writer,
            ):
                for task in mine:
                    offset, crc = writer.write(task.name, [raw(task.get())])
                    piece = {"rank": task.place[0], "file": name, "offset": offset, "crc32": crc}
                    piece |= {"elements": task.shape[0]} if task.is_run else {}
                    pieces.append((section, task.name, piece))
            files[name] = dataclasses.asdict(writer.record)
        name = _own_name(shards, rank)
        with os_errors(f"write {self._folder / name}", UNCHANGED):
            files[name] = dataclasses.asdict(rank_files.write(self._folder / name, self._own_file))
        return {"files": files, "pieces": pieces}

    def commit(self, written: Sequence[dict[str, Any]]) -> None:
        ranks = [
            {"place": place, "file": _own_name(self._first["shards"], rank)}
            for rank, (place, _) in enumerate(self._ranks)
        ]
        for key in manifest.SETTINGS:
            if len({json.dumps(report[key]) for report in self._reports}) > 1:
                ranks = [rank | {key: r[key]} for rank, r in zip(ranks, self._reports, strict=True)]
        job = {"axes": self._coordinator.axes, "device": self._device, "ranks": ranks}
        contents = Contents(
            self._folder,
            manifest.FORMAT,
            self._degrees,
            aliases=self._aliases,
            optimizer=self._first["optimizer"],
            scaler=self._first["scaler"],
            job=job | {"varies": streams.varying_axes(self._ranks)},
        )
        self._pieces: dict[tuple[str, str, int], dict[str, Any]] = {}
        for rank, report in enumerate(written):
            contents.files.update({name: File(**file) for name, file in report["files"].items()})
            self._pieces |= {(section, name, rank): p for section, name, p in report["pieces"]}
        self._encodings = {name: e for r in self._reports for name, e in r["encodings"].items()}
        self._unknown = {name for report in self._reports for name in report["unknown_parts"]}
        self._linear = {name for report in self._reports for name in report["linear"]}
        for (section, name), entry in self._entries.items():
            contents.tensors[section][name] = self._with_copies(section, name, entry)
        adapted = [layer for report in self._reports for layer in report["adapted"]]
        trained = [name for report in self._reports for name in report["trained"]]
        contents.adapters = changes.adapters_entry(
            adapted, list(contents.tensors["model"]), trained
        )
        if older := self._transaction.commit(contents):
            warnings.warn(
                f"{self._folder} held older weights, in {older[0]}. Their files' names now end in "
                f"{SUPERSEDED}, so that transformers cannot take them for this checkpoint's.",
                stacklevel=2,
            )

    def _with_copies(self, section: str, name: str, entry: Entry) -> Stored:
        stored = [self._stored(section, name, v, entry.stages) for v in entry.versions]
        if not entry.along:
            return stored[0]
        pairs = zip(entry.versions, stored, strict=True)
        by_rank = {rank: copy for version, copy in pairs for rank in version.ranks}
        owner = name if section == "model" else name.rpartition("/")[0]
        shared = [(r["stage"], *r["shared"][owner]) for r in self._reports if owner in r["shared"]]
        uses = {stage: found for stage, found, _ in shared}
        trained = sorted({stage for stage, _, is_trained in shared if is_trained})
        return Copies(by_rank, tuple(entry.along), uses, tuple(trained)).as_tensor()

    def _stored(self, section: str, name: str, version: Version, stages: set[int]) -> Stored:
        first, *further = version.splits
        layout, degree = first.layout, first.degree
        written = [self._pieces[section, name, rank] for _, rank in sorted(version.writers.items())]
        is_matrix = section == "model" and len(layout.shape) == 2
        is_fused = section == "model" and has_fused_name(name)
        return Stored(
            name,
            version.dtype,
            layout,
            degree,
            manifest.pieces_of(name, layout, degree, written, further),
            tuple(sorted(stages)),
            first.over,
            tuple(further),
            encoding=self._encodings.get(name),
            is_linear=name in self._linear if is_matrix else None,
            has_known_parts=name not in self._unknown if is_fused else None,
        )
