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

from vendor_layers.checkpoint.formats import copies, detection, fused, transaction, weight_sets
from vendor_layers.checkpoint.formats.dtypes import raw
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import (
    Naming,
    Rename,
    Source,
    Transpose,
    is_computed,
    is_table,
    require_ruled,
)
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import MASTER, SECTIONS, Stored, some
from vendor_layers.checkpoint.formats.values import Values
from vendor_layers.checkpoint.live import changes, state_dicts, streams
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import Describe, LocalTensor
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, require_scaler
from vendor_layers.checkpoint.live.staging import Staged
from vendor_layers.core.layout import Shard
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh.axes import PIPELINE
from vendor_layers.mesh.random import restorer
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.lazy import is_lazy
from vendor_layers.paddle_internals.optimizer_state import refresh_master_weights
from vendor_layers.training import stage_copies

# `models.from_pretrained` and the commands raise this too, and have neither option.
_SAME_MODEL = (
    "Build the model that was saved, or correct the config.json that describes it. checkpoint.load "
    "also takes rename= and strict=False."
)


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `checkpoint.load`. `describe` gives the model's tensors."""

    describe: Describe
    optimizer: Any = None
    scaler: Any = None
    restore_random: bool | None = None
    rename: Rename = None
    transpose: Transpose = None
    strict: bool = True
    first_copy: bool = False


def load(path: object, request: LoadRequest) -> Any:
    finish_earlier()
    coordinator = Coordinator()
    for _ in range(transaction.MOST_READS):
        with suppress(_Replaced), ExitStack() as undo:
            loading = _CheckpointLoad(coordinator, undo, request)
            loading.in_step("checkpoint.load", loading.open, path)
            reports = loading.in_step("the reading of checkpoint.load", loading.read)
            loading.in_step("the checks of checkpoint.load", loading.settle, reports)
            break
    else:
        raise transaction.keeps_changing(as_path(path))
    for message in loading.warnings if coordinator.rank == 0 else ():
        warnings.warn(message, stacklevel=3)
    loading.assign()
    return loading.extra


class _Replaced(Exception):
    """A writer came between, so every rank starts again."""


class _CheckpointLoad:
    def __init__(self, coordinator: Coordinator, undo: ExitStack, request: LoadRequest) -> None:
        self._coordinator, self._undo, self._request = coordinator, undo, request
        self.extra: Any = None
        self.warnings: list[str] = []
        self._last_steps: list[Callable[[], None]] = []
        self._staged: dict[int, Staged] = {}
        self._ties: list[tuple[LocalTensor, str, str]] = []
        self._optimizer: LiveOptimizer | None = None

    def in_step(self, activity: str, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Every rank's result of `step`, if all have the same checkpoint before them."""

        def attempt() -> dict[str, Any]:
            try:
                result = step(*arguments)
            except CheckpointError:
                if not transaction.has_changed(self._path, self._generation):
                    raise
                return {"failed": True}
            files = zlib.crc32(str(sorted(self._contents.files)).encode())
            return {"failed": False, "result": result, "files": files}

        replies = self._coordinator.together(activity, attempt)
        if any(reply["failed"] for reply in replies):
            raise _Replaced
        if len({reply["files"] for reply in replies}) > 1:
            has_changed = functools.partial(transaction.has_changed, self._path, self._generation)
            if any(self._coordinator.together(f"a doubt in {activity}", has_changed)):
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
            self._generation = transaction.generation(self._path)
            self._undo.enter_context(transaction.held(self._path))
            self._reader = Reader(detection.open_for_load(self._path))
        self._contents = self._reader.contents

    def read(self) -> dict[str, Any]:
        request, path, contents = self._request, self._path, self._contents
        everything = request.describe()
        scales = {id(local.encoding.scales) for local in everything if local.encoding}
        tensors = [local for local in everything if id(local.tensor) not in scales]
        self._choose_copies(everything)
        if require_scaler(request.scaler):
            if (scaler := self._setting("scaler")) is None:
                raise CheckpointError(f"{path} holds no loss scaler's state. Load without scaler=.")
            state = scaler | {"scale": [scaler["scale"]]}
            self._last_steps.append(lambda: request.scaler.load_state_dict(state))
        needs = [local.need for local in tensors]
        self._naming = naming = Naming(contents, needs, request.rename, request.transpose)
        sources = {need.names[0]: naming.sources(need) for need in needs}
        missing = [local for local in tensors if not sources[local.name]]
        unused = sorted(set(contents.tensors["model"]) - naming.used)
        found = [local for local in tensors if sources[local.name]]
        if missing and (request.strict or (not found and self._coordinator.axes[PIPELINE] == 1)):
            raise CheckpointError(
                f"{path} has no tensor for {some([local.name for local in missing])}. "
                + _SAME_MODEL
                + (f" Unmatched in the checkpoint: {some(unused)}." if unused else "")
            )
        self._last_steps += [local.tensor.initialize for local in missing if is_lazy(local.tensor)]
        changes.require_same_scales(contents, tensors)
        self._last_steps.append(lambda: changes.mark_trained(contents, tensors))
        self._loaded = [local.tensor for local in found]
        for local in found:
            self._allow_for_unknown_parts(local, sources[local.name][0].stored)
        if request.optimizer is not None:
            self._open_optimizer(everything)
        self._reader.check_files(*(SECTIONS if self._optimizer else ["model"]))
        for local in found:
            first, *others = sources[local.name]
            staged = self._stage(local, first)
            for other in others:
                if not staged.equals(self._fetch(local, other)):
                    self._ties.append((local, first.stored.name, other.stored.name))
        if self._optimizer is not None:
            self._read_state(self._optimizer, everything, sources)
        return {
            "place": self._coordinator.place,
            "seeds": streams.seeds(),
            "shares": self._reader.shares,
            "missing": [local.name for local in missing],
            "unused": [name for name in unused if not is_computed(name)],
            "tables": [name for name in sorted(naming.used) if is_table(name)],
            "task_heads": [name for name in unused if naming.is_task_head(name)],
            "ruled": sorted(naming.ruled),
        }

    def _choose_copies(self, tensors: list[LocalTensor]) -> None:
        """Where no copy fits, the tensor stays as it is, and is refused only if it is read."""
        contents, by_name = self._contents, {n: local for local in tensors for n in local.names}
        for section, stored in [entry for entry in contents if entry[1].copies]:
            owner = stored.name if section == "model" else stored.name.rpartition("/")[0]
            local = by_name.get(owner)
            uses = stage_copies.uses_of(local.tensor) if local else ()
            position = copies.Position(self._coordinator.axes, self._coordinator.place, uses)
            with suppress(CheckpointError):
                if chosen := copies.choose(contents, stored, position, self._request.first_copy):
                    contents.tensors[section][stored.name] = chosen
                elif section == "optimizer":
                    del contents.tensors[section][stored.name]
            if local and uses and stored.copies and section == "model":
                holders = copies.holders(contents, stored, position)
                is_trained = any(place[PIPELINE] in stored.copies.trained for place, _ in holders)
                mark = functools.partial(stage_copies.mark_trained, local.tensor, is_trained)
                self._last_steps.append(mark)

    def _setting(self, key: str) -> Any:
        position = copies.Position(self._coordinator.axes, self._coordinator.place)
        return copies.setting(self._contents, key, position, self._request.first_copy)

    def _allow_for_unknown_parts(self, local: LocalTensor, stored: Stored) -> None:
        """Shards that were saved without their fused parts go back to the same ranks unchanged."""
        ours, is_declared = local.shard, record_of(local.tensor).declared_by_user
        if local.has_unknown_parts or (is_declared and len(ours.layout.parts) == 1):
            return
        fused.require_degree(self._contents, stored, ours.degree)
        theirs = Shard(stored.layout, stored.degree, ours.rank)
        is_same = (theirs.degree, theirs.layout.shape) == (ours.degree, ours.layout.shape)
        may_differ = is_declared and ours.is_split and fused.may_hide_parts(stored)
        if may_differ and is_same and theirs.shape == ours.shape:
            local.shard = theirs

    def _open_optimizer(self, tensors: list[LocalTensor]) -> None:
        self._optimizer = LiveOptimizer(self._request.optimizer, tensors)
        if self._contents.optimizer is None:
            raise CheckpointError(
                f"{self._path} holds no optimizer state. Load the model without an optimizer."
            )
        if self._request.transpose:
            raise UsageError("An optimizer's state cannot be transposed. Load without one of them.")
        self._optimizer.check_settings(settings := self._setting("optimizer"))
        self._last_steps.append(functools.partial(self._optimizer.restore_settings, settings))

    def _fetch(self, local: LocalTensor, source: Source) -> Staged:
        copies.one_for_all(self._contents, source.stored)  # which explains more than a wrong shape
        self._naming.require_fit(local.need, source)
        return Staged.read(self._reader, local, source)

    def _stage(self, local: LocalTensor, source: Source | Stored) -> Staged:
        source = source if isinstance(source, Source) else Source(source, (source,))
        self._staged[id(local.tensor)] = staged = self._fetch(local, source)
        return staged

    def _read_state(
        self, optimizer: LiveOptimizer, tensors: list[LocalTensor], sources: dict[str, list[Source]]
    ) -> None:
        by_parameter: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, stored in self._contents.tensors["optimizer"].items():
            owner, _, slot = name.rpartition("/")
            by_parameter[owner][slot] = stored
        saved: dict[str, dict[str, Stored]] = {}
        for local in tensors:
            states = (by_parameter[source.stored.name] for source in sources.get(local.name, ()))
            saved[local.name] = next(filter(None, states), {})
            # A run that had master weights resumes in float32 from them, not from their rounding.
            if MASTER in saved[local.name] and local.dtype in ("float32", "float64"):
                self._stage(local, saved[local.name][MASTER])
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
            for slot, local in ours.items():
                self._stage(local, theirs.get(slot) or sources[parameter.name][0])

    def settle(self, reports: list[dict[str, Any]]) -> None:
        self._reader.settle(report["shares"] for report in reports)
        for local, first, other in self._ties:  # after the checksums, which explain more
            raise CheckpointError(
                f"The model ties {' to '.join(local.names)}, but {first} and {other} differ in "
                f"{self._path}. Build the model without that tie."
            )
        require_ruled(self._naming.rules, {rule for report in reports for rule in report["ruled"]})
        unused = set.intersection(*(set(report["unused"]) for report in reports))
        missing = sorted({name for report in reports for name in report["missing"]})
        path = self._path
        # Only the first rank compares tables, and so it alone knows what is left.
        if self._coordinator.rank == 0:
            tables = {name for report in reports for name in report["tables"]}
            unused -= {name for name in unused if is_table(name) and self._is_among(name, tables)}
            if self._request.strict:
                heads = set.intersection(*(set(report["task_heads"]) for report in reports))
                self._require_nothing_dropped(unused - heads)
        notes = self._resume(reports)
        messages = {
            f"The model has no place for these tensors of {path}: {some(sorted(unused))}.": unused,
            f"{path} has no tensor for {some(missing)}, which keep their values.": missing,
            f"{path} also holds an adapter, which only lora.load applies.": self._has_adapter,
            f"Not restored exactly from {path}: {'; '.join(notes)}.": notes,
        }
        self.warnings = [text for text, applies in messages.items() if applies]

    def _is_among(self, name: str, others: set[str]) -> bool:
        """Whether it equals one of them, as a tied head that is stored again does."""
        tensors = self._contents.tensors["model"]
        stored = tensors[name]
        form = stored.dtype, stored.layout.shape, None, None
        return any(
            raw(Values(self._reader, stored).whole()) == raw(Values(self._reader, other).whole())
            for other in map(tensors.__getitem__, others)
            if (other.dtype, other.layout.shape, stored.encoding, stored.copies) == form
        )

    @property
    def _has_adapter(self) -> bool:
        """Whether transformers would add one to these weights."""
        is_folder = self._contents.format == huggingface.FORMAT and self._contents.entry is not None
        return is_folder and (self._path / weight_sets.ADAPTER_CONFIG).is_file()

    def _require_nothing_dropped(self, unused: set[str]) -> None:
        changes.require_adapters_used(self._contents, unused)
        stored = set(self._contents.tensors["model"])
        if 2 * len(unused) > len(stored):  # an excerpt, which may leave out layers but not parts
            layers = {name.rpartition(".")[0] for name in stored - unused}
            unused = {name for name in unused if name.rpartition(".")[0] in layers}
        if unused:
            where = self._path / (self._contents.entry or "")
            untie = "If that head was trained apart, set tie_word_embeddings to false. "
            raise CheckpointError(
                f"The model has no place for {some(sorted(unused))} of {where}, and would "
                "compute something else without them. "
                + untie * (unused == {"lm_head.weight"})
                + _SAME_MODEL
            )
        if self._has_adapter:
            raise CheckpointError(
                f"{self._path} also holds an adapter, in {weight_sets.ADAPTER_CONFIG}, which "
                "transformers would add to its weights. Move the adapter to a folder of its own, "
                "or pass strict=False and then call lora.load."
            )

    def _resume(self, reports: list[dict[str, Any]]) -> list[str]:
        """Find `extra` and the random streams. Returns notes on what cannot go on exactly."""
        request, resumption = self._request, streams.Resumption(self._coordinator, self._reader)
        resumes = request.optimizer is not None
        self.extra = resumption.extra(must_be_own=resumes and not request.first_copy)
        if not (resumes if request.restore_random is None else request.restore_random):
            return resumption.notes
        ranks = [(report["place"], report["seeds"]) for report in reports]
        try:
            states, causes = resumption.streams(ranks, paddle.get_device().partition(":")[0])
            self._last_steps.append(restorer(states))
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(
                f"The random state in {self._path} does not fit this process: {error}. Load "
                "with restore_random=False."
            ) from error
        return resumption.notes + (causes if request.restore_random else [])

    def assign(self) -> None:
        while self._staged:
            self._staged.popitem()[1].assign()
        if self._optimizer is None:
            refresh_master_weights(self._loaded)
        for step in self._last_steps:
            step()
