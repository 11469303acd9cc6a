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

Report = dict[str, Any]
latest_shards: dict[Path, str] = {}  # by resolved folder, those of the last save that has begun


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


def scaler_state(scaler: Any) -> dict[str, Any] | None:
    state = require_scaler(scaler) and scaler.state_dict()
    return {key: np.asarray(value).item() for key, value in state.items()} if state else None


def own_digests(own_file: bytes) -> dict[str, int]:
    own = json.loads(own_file)
    return streams.digests(own["streams"] | {streams.EXTRA: own["extra"]})


def line_of(section: str, local: LocalTensor, ranks: int) -> tuple[Any, ...]:
    """What `inventory.combine` needs to know of a tensor."""
    splits = [(s.layout.to_dict(), s.degree, s.over) for s in local.shard.cuts]
    has_copies = ranks > math.prod(degree for _, degree, _ in splits)
    checksum = crc32(raw(local.peek())) if has_copies else 0
    return section, local.names, local.dtype, splits, local.place, checksum


def require_shared(folder: Path, shards: str, rank: int) -> None:
    if not (folder / shards).is_dir():
        raise CheckpointError(
            f"Rank {rank} cannot see what the first rank wrote in {folder}. Give every rank the "
            "same path, on a file system that they share."
        )


def _own_name(shards: str, rank: int) -> str:
    return f"{shards}/rank{rank:05d}.json"


class WriteTask(NamedTuple):
    """A shard, or a run of one, that this rank writes."""

    section: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    is_run: bool
    place: tuple[int, ...]
    get: Callable[[], np.ndarray]

    @classmethod
    def of(cls, section: str, local: LocalTensor, copies: bool = False) -> WriteTask:
        # `pop` lets go of the copy as soon as it is written.
        get = [local.copy()].pop if copies else local.peek
        is_run = local.window is not None
        return cls(section, local.name, local.dtype, local.shape, is_run, local.place, get)


class Survey:
    """This rank's tensors with their sections, and the `report` that describes them to the others.

    A `Plan` also needs the `digests` of the rank's own file and its `scaler` in the report.
    """

    def __init__(self, coordinator: Coordinator, describe: Describe, optimizer: Any) -> None:
        tensors = describe()
        if fused := [local.name for local in tensors if local.fits_one_degree]:
            message = f"{fused[0]} is a fused layer, and is right only at this tensor degree."
            warnings.warn(f"{message} {DECLARE_PARTS}", stacklevel=2)
        live_optimizer = None if optimizer is None else LiveOptimizer(optimizer, tensors)
        updated = live_optimizer.parameters if live_optimizer else []
        stored, encodings = changes.as_stored(tensors)
        state = live_optimizer.state() if live_optimizer else []
        self.tensors = [("model", t) for t in stored] + [("optimizer", t) for t in state]
        self.report: Report = {
            "place": coordinator.place,
            "encodings": encodings,
            "adapted": changes.adapted_layers(tensors),
            "trained": changes.trained_names(tensors),
            "unknown_parts": [local.name for local in tensors if local.has_unknown_parts],
            "linear": [local.name for local in tensors if local.is_linear_weight],
            "stage": current_mesh().rank(PIPELINE),
            "optimizer": live_optimizer.settings() if live_optimizer else None,
            "updated": [p.name for p in updated if has_share(p)],
            "shared": shared_uses(tensors),
            "tensors": [line_of(*held, coordinator.size) for held in self.tensors],
        }


class _Saving:
    """This rank's part in each step of a save."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def survey(
        self, path: object, describe: Describe, optimizer: Any, scaler: Any, extra: Any
    ) -> Report:
        pending_checks.settle()  # an update by hand may have put a wrong id's NaN in the weights
        self._folder: Path = as_path(path).absolute()  # the script may move while we write
        self._transaction = Transaction(self._folder)
        self._survey = Survey(self._coordinator, describe, optimizer)
        self._own_file = rank_files.encode(random.exported_streams(), extra)
        return self._survey.report | {
            "digests": own_digests(self._own_file),
            "scaler": scaler_state(scaler),
            "shards": self._transaction.shards,
        }

    def begin(self, reports: Sequence[Report], stack: ExitStack, copies: bool) -> None:
        """After this, if it `copies`, nothing touches the model or Paddle."""
        self._plan = Plan(self._coordinator, self._folder, reports[0]["shards"], reports)
        latest_shards[self._folder.resolve()] = reports[0]["shards"]
        if (rank := self._coordinator.rank) == 0:
            stack.enter_context(self._transaction.open())
        self._tasks = [
            WriteTask.of(section, local, copies)
            for section, local in self._survey.tensors
            if self._plan.is_written_by(rank, section, local.name, local.place)
        ]
        del self._survey

    def write(self) -> Report:
        tasks, self._tasks = self._tasks, []
        return self._plan.write(self._coordinator.rank, tasks, self._own_file)

    def commit(self, written: Sequence[Report]) -> None:
        self._plan.commit(self._transaction, written)


class Plan:
    """Who writes what into the new subfolder `shards`, and the manifest that describes it."""

    def __init__(
        self, coordinator: Coordinator, folder: Path, shards: str, reports: Sequence[Report]
    ) -> None:
        if len({(report["optimizer"] or {}).get("class") for report in reports}) > 1:
            raise UsageError(
                "The ranks pass different optimizers. Pass one on every rank, or none."
            )
        self._coordinator, self._folder, self._shards = coordinator, folder, shards
        self._first, self._reports = reports[0], reports
        self._entries, self._aliases = combine(reports)
        self._ranks = [(report["place"], report["digests"]) for report in reports]
        tensor, pipeline = current_mesh().size(TENSOR), current_mesh().size(PIPELINE)
        data = max(1, coordinator.size // (tensor * pipeline))
        self._degrees = {"data": data, "pipeline": pipeline, "tensor": tensor}
        self._device = paddle.get_device().partition(":")[0]

    def is_written_by(self, rank: int, section: str, name: str, place: tuple[int, ...]) -> bool:
        return self._entries[section, name].is_written_by(rank, place)

    def write(
        self, rank: int, tasks: Sequence[WriteTask], own_file: bytes | None, suffix: str = ""
    ) -> Report:
        """The files of `rank`. If several ranks write some in its place, each adds a `suffix`."""
        require_shared(self._folder, self._shards, self._coordinator.rank)
        files, pieces = {}, []
        for section in dict.fromkeys(task.section for task in tasks):
            mine = [task for task in tasks if task.section == section]
            name = f"{self._shards}/{section}-rank{rank:05d}{suffix}.safetensors"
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
        if own_file is not None:
            path = self._folder / (name := _own_name(self._shards, rank))
            with os_errors(f"write {path}", UNCHANGED):
                files[name] = dataclasses.asdict(rank_files.write(path, own_file))
        return {"rank": rank, "files": files, "pieces": pieces}

    def commit(self, transaction: Transaction, written: Sequence[Report]) -> None:
        ranks = [
            {"place": place, "file": _own_name(self._shards, rank)}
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
        for report in written:
            rank = report["rank"]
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
        if older := transaction.commit(contents):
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
