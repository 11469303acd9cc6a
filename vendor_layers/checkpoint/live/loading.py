"""Loading: match names, read and check everything on every rank, and only then assign."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import paddle

from vendor_layers.checkpoint.formats import detection, folder, plain
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert, raw
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import MASTER, Stored, some
from vendor_layers.checkpoint.live import streams
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, Live, tensors_of
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, require_scaler
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.layout import Shard
from vendor_layers.mesh import random


def load(path: object, model: Any, optimizer: Any, scaler: Any, restore_random: bool) -> Any:
    finish_earlier()
    job = Job()
    for _ in range(folder.MOST_READS):
        with suppress(_Replaced), ExitStack() as undo:
            loading = _Loading(job, undo)
            loading.in_step("checkpoint.load", loading.open, path)
            reports = loading.in_step(
                "the reading of checkpoint.load", loading.read, model, optimizer, scaler
            )
            loading.in_step(
                "the checks of checkpoint.load", loading.settle, reports, restore_random
            )
            break
    else:
        raise folder.keeps_changing(as_path(path))
    unused = set.intersection(*(set(report["unused"]) for report in reports))
    if unused and job.rank == 0:
        message = f"The model has no place for these tensors of {path}: {some(sorted(unused))}."
        warnings.warn(message, stacklevel=3)
    if loading.notes and job.rank == 0:
        warnings.warn(f"Not restored from {path}: {'; '.join(loading.notes)}.", stacklevel=3)
    loading.assign()
    return loading.extra


class _Replaced(Exception):
    """A writer came between, so every rank starts again."""


class _Loading:
    def __init__(self, job: Job, undo: ExitStack) -> None:
        self._job, self._undo = job, undo
        self.extra: Any = None
        self.notes: list[str] = []
        self._last_steps: list[Callable[[], None]] = []
        self._staged: dict[int, tuple[Live, np.ndarray, str]] = {}
        self._used: set[str] = set()
        self._ties: list[tuple[Live, str, str]] = []
        self._optimizer: LiveOptimizer | None = None

    def in_step(self, activity: str, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Every rank's result of `step`, if all have the same checkpoint before them."""

        def attempt() -> dict[str, Any]:
            try:
                result = step(*arguments)
            except CheckpointError:
                if not folder.has_changed(self._path, self._generation):
                    raise
                return {"failed": True}
            files = zlib.crc32(str(sorted(self._contents.files)).encode())
            return {"failed": False, "result": result, "files": files}

        replies = self._job.together(activity, attempt)
        if any(reply["failed"] for reply in replies):
            raise _Replaced
        if len({reply["files"] for reply in replies}) > 1:
            has_changed = functools.partial(folder.has_changed, self._path, self._generation)
            if any(self._job.together(f"a doubt in {activity}", has_changed)):
                raise _Replaced
            raise UsageError(
                f"The ranks are loading different checkpoints; this one has {self._path}. Give "
                "every rank the same path."
            )
        return [reply["result"] for reply in replies]

    def open(self, path: object) -> None:
        self._path = as_path(path)
        self._generation = folder.generation(self._path)
        self._undo.enter_context(folder.held(self._path))
        self._contents = detection.open_for_load(self._path)
        self._reader = Reader(self._contents)

    def read(self, model: Any, optimizer: Any, scaler: Any) -> dict[str, Any]:
        tensors, path, contents = tensors_of(model), self._path, self._contents
        if require_scaler(scaler):
            if contents.scaler is None:
                raise CheckpointError(f"{path} holds no loss scaler's state. Load without scaler=.")
            state = contents.scaler | {"scale": [contents.scaler["scale"]]}
            self._last_steps.append(lambda: scaler.load_state_dict(state))
        sources = {live.name: self._sources(live) for live in tensors}
        if missing := [live.name for live in tensors if not sources[live.name]]:
            spare = sorted(set(contents.tensors["model"]) - self._used)
            raise CheckpointError(
                f"{path} has no tensor for {some(missing)}. Build the model that was saved."
                + (f" Unmatched in the checkpoint: {some(spare)}." if spare else "")
            )
        if optimizer is not None:
            self._optimizer = LiveOptimizer(optimizer, tensors)
            if contents.optimizer is None:
                raise CheckpointError(
                    f"{path} holds no optimizer state. Load the model without an optimizer."
                )
            self._optimizer.check_settings(contents.optimizer)
        for name, file in contents.files.items():
            if file.section == "model" or (file.section == "optimizer" and optimizer is not None):
                self._reader.check_file(name)
        for live in tensors:
            first, *others = sources[live.name]
            self._stage(live, first)
            for other in others:
                array = convert(self._fetch(live, other), other.dtype, first.dtype)
                if raw(array) != raw(self._staged[id(live.tensor)][1]):
                    self._ties.append((live, first.name, other.name))
        if self._optimizer is not None:
            self._read_state(self._optimizer, tensors, sources)
        unused = set(contents.tensors["model"]) - self._used
        return {
            "place": self._job.place,
            "digests": streams.digests(random.exported_streams()),
            "shares": self._reader.shares,
            # Older Hugging Face files hold this table, which models now compute.
            "unused": sorted(name for name in unused if not name.endswith(".inv_freq")),
        }

    def _sources(self, live: Live) -> list[Stored]:
        """The stored tensors that answer to any of this tensor's names."""
        contents, found = self._contents, {}
        stored = contents.tensors["model"]
        for name in (contents.aliases.get(name, name) for name in live.names):
            parts = plain.parts_of(name) if contents.format == plain.FORMAT else []
            if name in stored:
                found[name] = stored[name]
                self._used.add(name)
            elif parts and all(part in stored for part in parts):
                if len(live.shard.layout.parts) != len(parts):
                    raise CheckpointError(
                        f"{name} would be filled from {', '.join(parts)}, but its layer does not "
                        f"declare {len(parts)} fused parts. Build it with output_sizes."
                    )
                axis = 0 if self._is_transposed(live) else len(live.shard.shape) - 1
                found[name] = plain.fuse(name, [stored[part] for part in parts], axis)
                self._used.update(parts)
        return list(found.values())

    def _is_transposed(self, live: Live) -> bool:
        if live.is_linear_weight and self._contents.from_torch is None:
            raise CheckpointError(
                f"{self._path} does not say whether {live.name} is [in, out] or [out, in]. Write "
                "its files with the metadata {'format': 'pt'} for PyTorch's [out, in], or "
                "{'format': 'np'} for Paddle's [in, out]."
            )
        return live.is_linear_weight and bool(self._contents.from_torch)

    def _fetch(self, live: Live, stored: Stored) -> np.ndarray:
        transposed, wanted = self._is_transposed(live), live.shard
        layout = wanted.layout
        if transposed:
            axis = None if layout.axis is None else 1 - layout.axis
            layout = dataclasses.replace(layout, shape=layout.shape[::-1], axis=axis)
            wanted = Shard(layout, wanted.degree, wanted.rank)
        theirs, where = stored.layout, f"{stored.name} in {self._path}"
        if stored.encoding is not None:
            raise CheckpointError(
                f"{where} is quantised as {stored.encoding['kind']}, which this release cannot "
                "decode. Upgrade vendor_layers."
            )
        if theirs.shape != layout.shape:
            raise CheckpointError(
                f"{where} has shape {list(theirs.shape)}, but the model needs "
                f"{list(layout.shape)}. Build the model with the sizes that were saved."
            )
        if stored.dtype != live.dtype and not {stored.dtype, live.dtype} <= set(FLOATS):
            raise CheckpointError(
                f"{where} is {stored.dtype}, but the model needs {live.dtype}. Only "
                f"{', '.join(FLOATS)} convert to one another."
            )
        if theirs.axis == layout.axis and theirs.parts != layout.parts:
            raise CheckpointError(
                f"{where} has fused parts {list(theirs.parts)}, but the model declares "
                f"{list(layout.parts)}. Build the layer with the output_sizes that were saved."
            )
        if live.has_unknown_parts and stored.degree != wanted.degree:
            raise CheckpointError(
                f"{where} is a fused layer, stored at degree {stored.degree}, and its library does "
                f"not say how to split it at degree {wanted.degree}. {DECLARE_PARTS}"
            )
        array = self._reader.read(stored, wanted)
        return array.T if transposed else array

    def _stage(self, live: Live, stored: Stored) -> None:
        self._staged[id(live.tensor)] = live, live.cut(self._fetch(live, stored)), stored.dtype

    def _read_state(
        self, optimizer: LiveOptimizer, tensors: list[Live], sources: dict[str, list[Stored]]
    ) -> None:
        by_parameter: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, stored in self._contents.tensors["optimizer"].items():
            owner, _, slot = name.rpartition("/")
            by_parameter[owner][slot] = stored
        saved = {
            live.name: next(filter(None, (by_parameter[s.name] for s in sources[live.name])), {})
            for live in tensors
        }
        for live in tensors:
            # A run that had master weights resumes in float32 from them, not from their rounding.
            if MASTER in saved[live.name] and live.dtype in ("float32", "float64"):
                self._stage(live, saved[live.name][MASTER])
        stepped = [parameter for parameter in optimizer.parameters if saved[parameter.name]]
        self._undo.enter_context(optimizer.with_state_for(stepped))
        for parameter in stepped:
            theirs, ours = saved[parameter.name], optimizer.slots(parameter)
            if differing := sorted((set(theirs) ^ set(ours)) - {MASTER}):
                holder = "the optimizer" if differing[0] in ours else "the checkpoint"
                raise CheckpointError(
                    f"Only {holder} has {parameter.name}/{differing[0]}. Build the optimizer with "
                    f"the options that {self._path} was saved with."
                )
            for slot, live in ours.items():
                self._stage(live, theirs.get(slot) or sources[parameter.name][0])

    def settle(self, reports: list[dict[str, Any]], restore_random: bool) -> None:
        self._reader.settle(report["shares"] for report in reports)
        for live, first, other in self._ties:  # after the checksums, which explain more
            raise CheckpointError(
                f"The model ties {' to '.join(live.names)}, but {first} and {other} differ in "
                f"{self._path}. Build the model without that tie."
            )
        if self._contents.job is None:
            self.notes += ["the random streams: it holds none"] * restore_random
            return
        resumption = streams.Resumption(self._job, self._reader, self._contents.job)
        self.extra, self.notes = resumption.extra(), resumption.notes
        if restore_random:
            varies = streams.varying_axes([(r["place"], r["digests"]) for r in reports])
            states = resumption.streams(varies, paddle.get_device().partition(":")[0])
            try:
                self._last_steps.append(random.restorer(states))
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise CheckpointError(
                    f"The random state in {self._path} does not fit this process: {error}. Load "
                    "without restore_random."
                ) from error

    def assign(self) -> None:
        while self._staged:
            _, (live, array, dtype) = self._staged.popitem()
            live.set(np.asarray(convert(array, dtype, live.dtype), order="C"))
        if self._optimizer is not None and self._contents.optimizer is not None:
            self._optimizer.restore_settings(self._contents.optimizer)
        for step in self._last_steps:
            step()
