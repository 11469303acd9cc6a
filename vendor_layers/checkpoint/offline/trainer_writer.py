"""Writes a `Trainer` checkpoint back at another tensor degree."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats import conflicts, copies, links, pickles
from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.paddlenlp.layouts import Rule
from vendor_layers.checkpoint.formats.paddlenlp.trainer import (
    MASTERS,
    Held,
    TrainerCheckpoint,
    file_name,
    is_shard_file,
)
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import TENSOR
from vendor_layers.checkpoint.offline.resharding import Progress, chunks, other_entries
from vendor_layers.core.layout import Shard
from vendor_layers.errors import CheckpointError

_LINEAR = re.compile(r"((?:column|row)_sequence_parallel_)?linear_\d+(?=\.)")


class TrainerResharding:
    def __init__(self, source: TrainerCheckpoint, degree: int, first_copy: bool) -> None:
        self.contents, self._source, self._degree = source.contents, source, degree
        folder, model = self.contents.folder, self.contents.tensors["model"]
        read = [
            e for e in folder.iterdir() if is_shard_file(e.name) or e.name == huggingface.CONFIG
        ]
        links.require_inside(folder, read)
        conflicts.require_one_set(self.contents)
        if source.drifted and not first_copy:
            raise copies.refusal(folder, source.drifted[0], [TENSOR])
        self.warnings: list[str] = []
        if source.family is not None:
            source.family.check_degree(degree, list(model))
        self._layouts = {
            name: (source.rule(name, degree) or Rule()).layout([stored.layout.shape])
            for name, stored in model.items()
        }
        for name, layout in self._layouts.items():
            if layout.shape != model[name].layout.shape:
                raise CheckpointError(
                    f"{name} has shape {list(model[name].layout.shape)}, but config.json gives "
                    f"{list(layout.shape)}. Check that the files belong together."
                )
        self._renamed = self._generated_names()
        self.sizes = {
            file_name(section, degree, rank): sum(self._size(h, rank) for h in held.values())
            for section, held in source.held.items()
            for rank in range(degree)
        }
        if degree == 1:
            self.sizes[huggingface.SINGLE] = sum(stored.nbytes for stored in model.values())
        rewritten = {huggingface.SINGLE, *(entry.name for entry in read)}
        self.extras = other_entries(folder, lambda name: name in rewritten)

    def _shard(self, held: Held, rank: int) -> Shard:
        layout = self._layouts[held.parameter] if held.parameter else held.stored.layout
        return Shard(layout, self._degree, rank)

    def _size(self, held: Held, rank: int) -> int:
        return math.prod(self._shard(held, rank).shape) * held.stored.itemsize

    def _generated_names(self) -> dict[str, str]:
        """Sequence-parallel layers have names of their own, which they lose when not split."""
        generated = self._source.generated
        matches = {name: _LINEAR.match(made) for name, made in generated.items()}
        if not any(match and match[1] for match in matches.values()):
            return {}
        layers: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for name, match in matches.items():  # in the order that the model built them
            if match and match[0] not in layers:
                axis = self._layouts[name].axis if self._degree > 1 else None
                kind = "" if axis is None else match[1] or "column_sequence_parallel_"
                layers[match[0]] = f"{kind}linear_{counts[kind]}"
                counts[kind] += 1
        return layers

    def _rename(self, text: str) -> str:
        match = _LINEAR.match(text)
        return self._renamed.get(match[0], match[0]) + text[match.end() :] if match else text

    def write(self, folder: Path, progress: Progress) -> None:
        source = self._source
        for section, state in source.states.items():
            for rank in range(self._degree):
                rebuilt = self._rebuild(section, state, (), rank, progress)
                pickles.dump(rebuilt, folder / file_name(section, self._degree, rank))
        if self._degree == 1:
            model = list(source.held["model"].values())
            listing = [(h.stored.name, h.stored.dtype, h.stored.layout.shape) for h in model]
            with Writer(folder / huggingface.SINGLE, "model", listing) as writer:
                for held in model:
                    data = chunks(held.stored, held.arrays, self._shard(held, 0))
                    writer.write(held.stored.name, data)
                    progress(held.stored.nbytes)
        if source.config:
            config = source.config | {"tensor_parallel_degree": self._degree}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")

    def _rebuild(
        self,
        section: str,
        state: dict[str, Any],
        at: tuple[str, ...],
        rank: int,
        progress: Progress,
    ) -> dict[str, Any]:
        """The same state dict, with this rank's shards."""
        # The model's keys are structured names, and only the optimizer's are generated.
        rename_key = self._rename if section == "optimizer" else str
        rebuilt = {}
        for key, value in state.items():
            if held := self._source.held[section].get((*at, key)):
                shard = self._shard(held, rank)
                data = functools.partial(self._bytes, held, shard, progress)
                array = pickles.LazyArray(shard.shape, STORAGE[held.stored.dtype], data)
                value = (self._rename(value[0]), array) if isinstance(value, tuple) else array
            elif key == MASTERS and isinstance(value, dict):
                value = self._rebuild(section, value, (key,), rank, progress)
            elif key == pickles.NAME_TABLE:
                value = {rename_key(name): self._rename(made) for name, made in value.items()}
            rebuilt[rename_key(key)] = value
        return rebuilt

    @staticmethod
    def _bytes(held: Held, shard: Shard, progress: Progress) -> bytes:
        data = b"".join(map(bytes, chunks(held.stored, held.arrays, shard)))
        progress(len(data))
        return data
