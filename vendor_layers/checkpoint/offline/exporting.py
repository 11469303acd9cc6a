"""Export: a checkpoint of ours, rewritten one tensor at a time as a published folder has them."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats import conflicts, copies, detection, fused, links, weight_sets
from vendor_layers.checkpoint.formats.dtypes import FLOATS, STORAGE, convert, convert_in_range, raw
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import (
    Naming,
    Rename,
    Transpose,
    is_computed,
    is_head,
    require_ruled,
)
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.reader import CHUNK, Reader
from vendor_layers.checkpoint.formats.safetensors import Writer, read_header
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored, some
from vendor_layers.checkpoint.formats.values import layout_of
from vendor_layers.checkpoint.offline.configuration import QUANTIZATION_FILES, Configuration
from vendor_layers.checkpoint.offline.destination import copy_into
from vendor_layers.checkpoint.offline.merged import MergedWeight, weights_of
from vendor_layers.core.layout import Layout, Range, Shard
from vendor_layers.errors import CheckpointError, UsageError

_WRITER = {"exported_by": "vendor_layers"}
_HEAD = "lm_head.weight"
_LAYER = re.compile(r"(.*?\.|)(\d+)\.")
_TRAINING_FILES = (manifest.NAME, weight_sets.ADAPTER_CONFIG, "trainer_state.json")


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `checkpoint.export`."""

    like: Path
    dtype: str | None = None
    rename: Rename = None
    transpose: Transpose = None
    strict: bool = True
    first_copy: bool = False


@dataclass(frozen=True)
class _ExportSource:
    """`span` is that of a fused weight's part, along its last axis. `expert` is one of a stack."""

    weight: MergedWeight
    is_transposed: bool
    span: Range | None = None
    expert: int | None = None

    def part(self, piece: Piece) -> _ExportSource:
        if piece.further:
            return dataclasses.replace(self, span=piece.further[0][1][0], expert=piece.ranges[0][0])
        return dataclasses.replace(self, span=piece.ranges[0])

    def read(self, reader: Reader) -> np.ndarray:
        whole = self.weight.read(reader, self.expert)
        part = whole if self.span is None else whole[..., slice(*self.span)]
        return part.swapaxes(-1, -2) if self.is_transposed else part


def read_template(like: Path) -> Contents:
    is_published = like.is_dir() and detection.detect(like) != detection.OURS
    if not (is_published and detection.has_safetensors(like)):
        raise UsageError(
            f"{like} is not a published folder, with model.safetensors or its index. Give the "
            "folder that the model was loaded from, such as huggingface_hub.snapshot_download's."
        )
    links.require_inside(like, _companions(like))
    return huggingface.read(like)


def require_template(like: Path) -> None:
    """That it is a published folder, and that an export could copy its other files."""
    read_template(like)
    with os_errors(f"read {like}"):
        for entry in _companions(like):
            for path in (entry, *(entry.rglob("*") if entry.is_dir() else ())):
                if not path.is_dir():
                    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


class Export:
    """A plan. Making one checks everything that can be checked without writing.

    Attributes:
        size: The bytes of all the tensors that it writes.
        warnings: What the user should know about the result.
    """

    def __init__(
        self,
        source: Contents,
        options: ExportOptions,
        weights: dict[str, MergedWeight] | None = None,
    ) -> None:
        """`weights` are those that `source` itself describes, unless they are given."""
        if options.dtype not in (None, *FLOATS):
            raise UsageError(f"dtype must be one of {', '.join(FLOATS)}, not {options.dtype!r}.")
        self._options, self._like = options, read_template(options.like)
        copies.keep_one(source, ["model"], options.first_copy)
        self._ours, self._theirs = Reader(source), Reader(self._like)
        self._ours.check_files("model")
        self._config, weights = Configuration(self._like.config), weights or weights_of(source)
        self._resized = self._resize_vocabulary(weights)
        self._tensors = dict(self._like.tensors["model"])
        self._origins: dict[str, _ExportSource] = {}
        self._by_tie: dict[str, _ExportSource] = {}
        self._zeros: set[str] = set()
        self.warnings = fused.check_new_degree(source, 1)
        self.extras = [e for e in _companions(options.like) if e.name != self._like.index]
        self._match(weights)
        self._settle_ties()
        self._drop_last_layers()
        self._drop_quantization()
        self._settle_the_rest()
        self._state_dtype()
        self.size = sum(map(self._size, self._tensors))

    def _resize_vocabulary(self, weights: dict[str, MergedWeight]) -> set[str]:
        """Give the template the model's number of tokens. Returns the tensors that change."""
        options, needs = self._options, [weight.need(name) for name, weight in weights.items()]
        naming = Naming(self._like, needs, options.rename, options.transpose)
        tensors, tables = self._like.tensors["model"], naming.tables[:1]
        sizes = {
            (layout_of(table).shape[0], need.layout.shape[-1 if source.is_transposed else 0])
            for need in needs
            for source in naming.sources(need)
            for table in tables
            if source.stored is table and len(need.layout.shape) == 2
        }
        old, new = sizes.pop() if len(sizes) == 1 else (0, 0)
        if old == new or not self._config.resize_vocabulary(old, new):
            return set()
        names = {tables[0].name, *(table.name for table in naming.tables)}
        names |= {n for n in tensors if is_head(re.sub(r"\.bias$", ".weight", n))}
        names |= {n for n in tensors if n.endswith("predictions.bias")}
        names = {name for name in names if tensors[name].layout.shape[:1] == (old,)}
        for name in names:
            layout = Layout((new, *tensors[name].layout.shape[1:]))
            tensors[name] = dataclasses.replace(tensors[name], layout=layout)
        return names

    def _match(self, weights: dict[str, MergedWeight]) -> None:
        options, needs = self._options, {name: w.need(name) for name, w in weights.items()}
        self._naming = Naming(self._like, [*needs.values()], options.rename, options.transpose)
        placed = set()
        for name, weight in weights.items():
            for source in self._naming.sources(needs[name]):
                self._naming.require_fit(needs[name], source)
                placed.add(weight)
                whole = _ExportSource(weight, source.is_transposed)
                if source.is_by_tie:
                    self._by_tie[name] = whole
                elif source.parts == (source.stored,):
                    self._place(source.stored, whole)
                else:
                    for part, piece in zip(source.parts, source.stored.pieces, strict=True):
                        self._place(part, whole.part(piece))
        require_ruled(self._naming.rules, self._naming.ruled)
        if lost := [name for name, weight in weights.items() if weight not in placed]:
            message = f"{options.like} has no place for {some(lost)}"
            if options.strict or not placed:
                spare = sorted(set(self._tensors) - self._naming.used)
                raise CheckpointError(
                    f"{message}. Give the folder of this architecture, or pass rename= "
                    "(--rename) or strict=False (--no-strict)."
                    + (f" Unmatched there: {some(spare)}." if spare else "")
                )
            self.warnings.append(f"{message}, which are left out.")

    def _place(self, stored: Stored, origin: _ExportSource) -> None:
        earlier = self._origins.setdefault(stored.name, origin)
        if not self._are_equal(earlier, origin):
            raise CheckpointError(
                f"{earlier.weight.stored.name} and {origin.weight.stored.name} differ, but both "
                f"belong in {stored.name} of {self._like.folder}. Tie them in the model."
            )

    def _settle_ties(self) -> None:
        """No copy of the embedding keeps its old values, and a head that differs is not lost."""
        tables = self._naming.tables
        claims = {s.name: self._origins[s.name] for s in tables if s.name in self._origins}
        claims |= self._by_tie
        if not claims:
            return
        table = claims[min(claims, key=is_head)]
        # An adapter of the embedding does not reach a head that multiplies by its weight.
        unadapted = dataclasses.replace(table, weight=MergedWeight(table.weight.stored))
        heads = [name for name in claims if is_head(name)]
        head = claims[heads[0]] if heads else unadapted
        for stored in tables:
            if stored.layout.shape == tables[0].layout.shape:
                self._origins.setdefault(stored.name, head if is_head(stored.name) else table)
        classes = self._like.config.get("architectures") or ["ForCausalLM"]
        has_head = heads or any(word in str(classes) for word in ("LM", "Generation", "Training"))
        if not (self._naming.is_tied and has_head) or self._are_equal(table, head):
            return
        if is_head(tables[0].name) or not str(classes[0]).endswith(("CausalLM", "LMHeadModel")):
            raise CheckpointError(
                f"{self._like.folder} ties the head to the embedding, but the model's differ, and "
                "only a causal language model can be untied. Give a folder that stores both."
            )
        self._config.untie()
        if not any(is_head(stored.name) for stored in tables):
            name = heads[0] if heads else _HEAD
            self._tensors[name], self._origins[name] = tables[0], head

    def _drop_last_layers(self) -> None:
        """If the model has only the first of the layers that the configuration counts."""
        stacks: dict[str, dict[str, int]] = defaultdict(dict)
        for name in self._tensors:
            if match := _LAYER.match(name):
                stacks[match[1]][name] = int(match[2])
        counts = {stack: max(numbers.values()) + 1 for stack, numbers in stacks.items()}
        for stack, numbers in stacks.items():
            old = counts[stack]
            new = max((n + 1 for name, n in numbers.items() if name in self._origins), default=0)
            is_unmistakable = list(counts.values()).count(old) == 1
            if 0 < new < old and is_unmistakable and self._config.keep_layers(old, new):
                for name in (name for name, number in numbers.items() if number >= new):
                    del self._tensors[name]

    def _drop_quantization(self) -> None:
        """The template's scales would be applied to weights that are no longer its codes."""
        if not self._config.is_quantized:
            return
        weights = [name for name in self._tensors if name.endswith("weight")]
        were_codes = [name for name in weights if self._tensors[name].dtype not in FLOATS]
        codes = [name for name in were_codes if self._dtype(name) not in FLOATS]
        if codes == were_codes != []:
            return
        if codes:
            raise CheckpointError(
                f"{self._like.folder} is quantised, and the result would hold codes for {codes[0]} "
                "but values for other layers. Give the folder of the unquantised model."
            )
        layers = tuple(name.removesuffix("weight") for name in were_codes)
        for name in [name for name in self._tensors if name not in self._origins]:
            if name.startswith(layers) and not name.endswith(".bias"):
                del self._tensors[name]
        self._config.drop_quantization()
        self.extras = [entry for entry in self.extras if entry.name not in QUANTIZATION_FILES]

    def _settle_the_rest(self) -> None:
        """What the template has and the model lacks must not come back to life."""
        like, is_head_of_task = self._like, self._naming.is_task_head
        rest = [name for name in self._tensors if name not in self._origins]
        self._zeros = {  # a layer without a bias computes what it would with one of zeros
            name
            for name in rest
            if name.endswith(".bias") and not is_computed(name) and not is_head_of_task(name)
            if name.removesuffix("bias") + "weight" in self._origins
        }
        if copied := [name for name in rest if name not in self._zeros]:
            links.require_inside(
                like.folder, {like.folder / self._tensors[name].pieces[0].file for name in copied}
            )
        if not (kept := [name for name in copied if not is_computed(name)]):
            return
        if resized := sorted(self._resized.intersection(kept)):
            raise CheckpointError(
                f"The model's vocabulary is not that of {like.folder}, and it has no tensor for "
                f"{some(resized)}. Export a model that has its head."
            )
        if self._options.strict and (revived := [n for n in kept if not is_head_of_task(n)]):
            raise CheckpointError(
                f"The model has no tensor for {some(revived)} of {like.folder}, so the result "
                "would not compute what the model does. Give the folder of this architecture, or "
                "pass strict=False (--no-strict) to copy them from there."
            )
        conflicts.require_one_set(like)
        self.warnings.append(
            f"The model has no tensor for {some(kept)}, so those of {like.folder} are kept."
        )

    def _are_equal(self, first: _ExportSource, second: _ExportSource) -> bool:
        dtype = "float64" if "float64" in (first.weight.dtype, second.weight.dtype) else "float32"

        def values(origin: _ExportSource) -> np.ndarray:
            return convert(origin.read(self._ours), origin.weight.dtype, dtype)

        return first == second or np.array_equal(values(first), values(second))

    def _dtype(self, name: str) -> str:
        if name in self._zeros:
            return self._dtype(name.removesuffix("bias") + "weight")
        if name not in self._origins and is_computed(name):
            return self._tensors[name].dtype
        dtype = (self._origins[name].weight if name in self._origins else self._tensors[name]).dtype
        return (dtype in FLOATS and self._options.dtype) or dtype

    def _state_dtype(self) -> None:
        """Loaders take the configuration's, and would round wider tensors to it."""
        dtypes = {self._dtype(n) for n in self._tensors if not is_computed(n)} & set(FLOATS)
        if dtypes:
            widest = "float64" if "float64" in dtypes else "float32"
            self._config.set_dtype(dtypes.pop() if len(dtypes) == 1 else widest)

    def _size(self, name: str) -> int:
        return math.prod(self._tensors[name].layout.shape) * STORAGE[self._dtype(name)].itemsize

    def write(self, folder: Path) -> Iterator[int]:
        """Yields the size of each tensor once it is written."""
        files = {name: stored.pieces[0].file for name, stored in self._tensors.items()}
        by_file: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, file in files.items():
            by_file[file][name] = self._tensors[name]
        copy_into(folder, self.extras)
        for file, tensors in by_file.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            yield from self._write_file(folder / file, tensors)
        self._ours.settle([self._ours.shares])  # of the stacks, which were read an expert at a time
        if self._like.index:
            index = {"metadata": {"total_size": self.size}, "weight_map": files}
            _write_json(folder / self._like.index, index)
        if self._config.data != self._like.config:
            _write_json(folder / huggingface.CONFIG, self._config.data)

    def _write_file(self, path: Path, tensors: dict[str, Stored]) -> Iterator[int]:
        listing = [(name, self._dtype(name), s.layout.shape) for name, s in tensors.items()]
        said = self._like.from_torch
        metadata = _WRITER | ({} if said is None else {"format": "pt" if said else "np"})
        foreign = {
            name: {"dtype": stored.encoding["kind"], "shape": stored.encoding["shape"]}
            for name, stored in tensors.items()
            if stored.encoding
        }
        with Writer(path, "model", listing, metadata, foreign) as writer:
            for name, stored in tensors.items():
                if origin := self._origins.get(name):
                    values, dtype = origin.read(self._ours), origin.weight.dtype
                elif name in self._zeros:
                    dtype = self._dtype(name)
                    values = np.zeros(stored.layout.shape, STORAGE[dtype])
                else:
                    values = self._theirs.read(stored, Shard(Layout(stored.layout.shape)))
                    dtype = stored.dtype
                writer.write(name, _chunks(name, values, dtype, self._dtype(name)))
                del values  # before the next is read
                yield self._size(name)

    def may_replace(self, destination: Path) -> bool:
        """Whether it holds an earlier export, and nothing that this one does not write again."""
        files = {stored.pieces[0].file for stored in self._tensors.values()}
        names = {*files, self._like.index, *(entry.name for entry in self.extras)}
        with os_errors(f"read {destination}"):
            if not (destination / min(files)).is_file():
                return False
            metadata = read_header(destination / min(files))[0].get("__metadata__") or {}
            is_ours = _WRITER.items() <= metadata.items()
            return is_ours and all(entry.name in names for entry in destination.iterdir())


def _chunks(name: str, values: np.ndarray, source: str, target: str) -> Iterator[memoryview]:
    rows = np.atleast_1d(values)
    step = max(1, CHUNK // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        yield raw(convert_in_range(name, rows[start : start + step], source, target))


def _companions(like: Path) -> list[Path]:
    """The configuration, the tokenizer and so on. Every other set of weights stays behind."""

    def is_weights(entry: Path) -> bool:
        within = [entry, *(entry.rglob("*") if entry.is_dir() else ())]
        return any(weight_sets.holds_tensors(path.name) for path in within)

    with os_errors(f"read {like}"):
        entries = [e for e in sorted(like.iterdir()) if e.name not in _TRAINING_FILES]
        entries = [entry for entry in entries if not entry.name.startswith(".")]
        return [entry for entry in entries if not is_weights(entry)]


def _write_json(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", "utf-8")
