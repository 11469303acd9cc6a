"""Loading: match names, read and check everything on every rank, and only then assign."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import paddle

from vendor_layers.checkpoint.formats import detection, folder, fused
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.naming import (
    Naming,
    Rename,
    Source,
    Transpose,
    is_computed,
    require_ruled,
)
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import MASTER, Stored, some
from vendor_layers.checkpoint.live import changes, state_dicts, streams
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.model import Live
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, require_scaler
from vendor_layers.checkpoint.live.staging import Staged
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.layout import Shard
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import PIPELINE
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.lazy import is_lazy


@dataclass(frozen=True)
class Request:
    """The arguments of `checkpoint.load`. `describe` gives the model's tensors."""

    describe: Callable[[], list[Live]]
    optimizer: Any = None
    scaler: Any = None
    restore_random: bool = False
    rename: Rename = None
    transpose: Transpose = None
    strict: bool = True


def load(path: object, request: Request) -> Any:
    finish_earlier()
    job = Job()
    for _ in range(folder.MOST_READS):
        with suppress(_Replaced), ExitStack() as undo:
            loading = _Loading(job, undo, request)
            loading.in_step("checkpoint.load", loading.open, path)
            reports = loading.in_step("the reading of checkpoint.load", loading.read)
            loading.in_step("the checks of checkpoint.load", loading.settle, reports)
            break
    else:
        raise folder.keeps_changing(as_path(path))
    for message in loading.warnings if job.rank == 0 else ():
        warnings.warn(message, stacklevel=3)
    loading.assign()
    return loading.extra


class _Replaced(Exception):
    """A writer came between, so every rank starts again."""


class _Loading:
    def __init__(self, job: Job, undo: ExitStack, request: Request) -> None:
        self._job, self._undo, self._request = job, undo, request
        self.extra: Any = None
        self.warnings: list[str] = []
        self._last_steps: list[Callable[[], None]] = []
        self._staged: dict[int, Staged] = {}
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
        self._reader: Reader
        if isinstance(path, Mapping):
            self._path, self._generation = state_dicts.NAME, None
            self._reader = state_dicts.StateReader(path)
        else:
            self._path = as_path(path)
            self._generation = folder.generation(self._path)
            self._undo.enter_context(folder.held(self._path))
            self._reader = Reader(detection.open_for_load(self._path))
        self._contents = self._reader.contents

    def read(self) -> dict[str, Any]:
        request, path, contents = self._request, self._path, self._contents
        everything = request.describe()
        scales = {id(live.encoding.scales) for live in everything if live.encoding}
        tensors = [live for live in everything if id(live.tensor) not in scales]
        if require_scaler(request.scaler):
            if contents.scaler is None:
                raise CheckpointError(f"{path} holds no loss scaler's state. Load without scaler=.")
            state = contents.scaler | {"scale": [contents.scaler["scale"]]}
            self._last_steps.append(lambda: request.scaler.load_state_dict(state))
        needs = [live.need for live in tensors]
        self._naming = naming = Naming(contents, needs, request.rename, request.transpose)
        sources = {need.names[0]: naming.sources(need) for need in needs}
        missing = [live for live in tensors if not sources[live.name]]
        unused = sorted(set(contents.tensors["model"]) - naming.used)
        if missing and (request.strict or (len(missing) == len(tensors) and self._is_one_stage)):
            raise CheckpointError(
                f"{path} has no tensor for {some([live.name for live in missing])}. Build the "
                "model that was saved, or pass rename= or strict=False."
                + (f" Unmatched in the checkpoint: {some(unused)}." if unused else "")
            )
        self._last_steps += [live.tensor.initialize for live in missing if is_lazy(live.tensor)]
        changes.require_same_scales(contents, tensors)
        for live in (live for live in tensors if sources[live.name]):
            self._allow_for_unknown_parts(live, sources[live.name][0].stored)
        if request.optimizer is not None:
            self._open_optimizer(everything)
        sections = ("model", "optimizer") if self._optimizer else ("model",)
        for name, file in contents.files.items():
            if file.section in sections:
                self._reader.check_file(name)
        for live in (live for live in tensors if sources[live.name]):
            first, *others = sources[live.name]
            staged = self._stage(live, first)
            for other in others:
                if not staged.equals(self._fetch(live, other)):
                    self._ties.append((live, first.stored.name, other.stored.name))
        if self._optimizer is not None:
            self._read_state(self._optimizer, everything, sources)
        return {
            "place": self._job.place,
            "digests": streams.digests(random.exported_streams()),
            "shares": self._reader.shares,
            "missing": [live.name for live in missing],
            "unused": [name for name in unused if not is_computed(name)],
            "ruled": sorted(naming.ruled),
        }

    @property
    def _is_one_stage(self) -> bool:
        return self._job.axes[PIPELINE] == 1

    def _allow_for_unknown_parts(self, live: Live, stored: Stored) -> None:
        """Shards that were saved without their fused parts go back to the same ranks unchanged."""
        ours, is_declared = live.shard, record_of(live.tensor).declared_by_user
        if live.has_unknown_parts or (is_declared and len(ours.layout.parts) == 1):
            return
        fused.require_degree(self._contents, stored, ours.degree)
        theirs = Shard(stored.layout, stored.degree, ours.rank)
        is_same = (theirs.degree, theirs.layout.shape) == (ours.degree, ours.layout.shape)
        may_differ = is_declared and ours.is_split and fused.may_hide_parts(stored)
        if may_differ and is_same and theirs.shape == ours.shape:
            live.shard = theirs

    def _open_optimizer(self, tensors: list[Live]) -> None:
        self._optimizer = LiveOptimizer(self._request.optimizer, tensors)
        if self._contents.optimizer is None:
            raise CheckpointError(
                f"{self._path} holds no optimizer state. Load the model without an optimizer."
            )
        if self._request.transpose:
            raise UsageError("An optimizer's state cannot be transposed. Load without one of them.")
        self._optimizer.check_settings(self._contents.optimizer)

    def _fetch(self, live: Live, source: Source) -> Staged:
        self._naming.require_fit(live.need, source)
        return Staged.read(self._reader, live, source)

    def _stage(self, live: Live, source: Source | Stored) -> Staged:
        source = source if isinstance(source, Source) else Source(source, (source,))
        self._staged[id(live.tensor)] = staged = self._fetch(live, source)
        return staged

    def _read_state(
        self, optimizer: LiveOptimizer, tensors: list[Live], sources: dict[str, list[Source]]
    ) -> None:
        by_parameter: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, stored in self._contents.tensors["optimizer"].items():
            owner, _, slot = name.rpartition("/")
            by_parameter[owner][slot] = stored
        saved = {
            live.name: next(
                filter(None, (by_parameter[s.stored.name] for s in sources.get(live.name, ()))), {}
            )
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

    def settle(self, reports: list[dict[str, Any]]) -> None:
        self._reader.settle(report["shares"] for report in reports)
        for live, first, other in self._ties:  # after the checksums, which explain more
            raise CheckpointError(
                f"The model ties {' to '.join(live.names)}, but {first} and {other} differ in "
                f"{self._path}. Build the model without that tie."
            )
        require_ruled(self._naming.rules, {rule for report in reports for rule in report["ruled"]})
        unused = set.intersection(*(set(report["unused"]) for report in reports))
        missing = sorted({name for report in reports for name in report["missing"]})
        if self._request.strict:
            changes.require_adapters_used(self._contents, unused)
        path, notes = self._path, self._resume(reports)
        messages = {
            f"The model has no place for these tensors of {path}: {some(sorted(unused))}.": unused,
            f"{path} has no tensor for {some(missing)}, which keep their values.": missing,
            f"Not restored from {path}: {'; '.join(notes)}.": notes,
        }
        self.warnings = self._contents.doubts + [text for text, any_ in messages.items() if any_]

    def _resume(self, reports: list[dict[str, Any]]) -> list[str]:
        """Find `extra` and the random streams. Returns notes on what cannot be restored."""
        restore_random = self._request.restore_random
        if self._contents.job is None:
            return ["the random streams: it holds none"] * restore_random
        resumption = streams.Resumption(self._job, self._reader, self._contents.job)
        self.extra = resumption.extra()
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
        return resumption.notes

    def assign(self) -> None:
        while self._staged:
            self._staged.popitem()[1].assign()
        if self._optimizer is not None and self._contents.optimizer is not None:
            self._optimizer.restore_settings(self._contents.optimizer)
        for step in self._last_steps:
            step()
