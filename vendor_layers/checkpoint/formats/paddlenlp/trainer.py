"""Reads checkpoints of PaddleNLP's `Trainer`: a pickle of local shards for each tensor rank."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats import detection, limits, pickles
from vendor_layers.checkpoint.formats.dtypes import are_replicas, of_paddle_array, raw
from vendor_layers.checkpoint.formats.files import os_errors, read_json
from vendor_layers.checkpoint.formats.paddlenlp.layouts import FamilyLayouts, LayoutFile, Rule
from vendor_layers.checkpoint.formats.pickles import array_of
from vendor_layers.checkpoint.formats.stored import COUNTERS, MASTER, Contents, Piece, Stored, some
from vendor_layers.core.layout import Layout
from vendor_layers.errors import CheckpointError, UsageError

MASTERS = "master_weights"
_FILES = {"model": ("model_state", "pdparams"), "optimizer": ("optimizer", "pdopt")}
_SHARD_FILE = re.compile(r"model_state(\..+)?\.pdparams|optimizer(\..+)?\.pdopt")


def is_shard_file(name: str) -> bool:
    return _SHARD_FILE.fullmatch(name) is not None


def file_name(section: str, degree: int, rank: int) -> str:
    stem, suffix = _FILES[section]
    return f"{stem}.{suffix}" if degree == 1 else f"{stem}.tp{rank:02d}.{suffix}"


def _arrays(state: dict[str, Any]) -> dict[tuple[str, ...], np.ndarray]:
    """By their keys in the state dict."""
    found: dict[tuple[str, ...], Any] = {(key,): value for key, value in state.items()}
    if isinstance(state.get(MASTERS), dict):
        found |= {(MASTERS, key): value for key, value in state[MASTERS].items()}
    return {key: array for key, value in found.items() if (array := array_of(value)) is not None}


@dataclass
class Held:
    """A tensor's shards. `parameter` is the one whose split it follows, if any."""

    stored: Stored
    arrays: dict[int, np.ndarray]
    parameter: str | None


class TrainerCheckpoint:
    """A folder's shards, each with its layout.

    Attributes:
        states: Rank 0's state dict for each section.
        held: For each section, the tensors by their keys in that state dict.
        generated: Paddle's generated name for each parameter, which keys the optimizer's state.
        drifted: The replicated tensors whose copies differ, though too little to be shards.
    """

    def __init__(self, folder: Path, layout_file: Path | None) -> None:
        self._layouts = None if layout_file is None else LayoutFile(layout_file)
        config = folder / "config.json"
        self.config = read_json(config) if config.is_file() else {}
        is_known = self.config.get("model_type") in FamilyLayouts.NAMES
        self.family = FamilyLayouts(self.config, config) if is_known else None
        self.contents = Contents(folder, detection.TRAINER)
        self.degree, sections = self._find_files(folder)
        self.contents.mesh["tensor"] = self.degree
        self.contents.entry = file_name("model", self.degree, 0)
        self.drifted: list[str] = []
        self.states: dict[str, dict[str, Any]] = {}
        self.held: dict[str, dict[tuple[str, ...], Held]] = {}
        self._read_model(self._load("model"))
        if "optimizer" in sections:
            self._read_optimizer(self._load("optimizer"))

    def _find_files(self, folder: Path) -> tuple[int, list[str]]:
        with os_errors(f"read {folder}"):
            names = sorted(entry.name for entry in folder.iterdir() if is_shard_file(entry.name))
        ranks = []
        for name in names:
            if name.count(".") > 1:
                if not (match := re.fullmatch(r"\w+\.tp(\d{2,4})\.\w+", name)):
                    raise CheckpointError(
                        f"{folder / name} is split by more than the tensor degree. Trainer's "
                        "pipeline, sharding and expert shards cannot be read offline. Have Trainer "
                        "save with unified_checkpoint=True."
                    )
                ranks.append(int(match[1]))
        declared = self.config.get("tensor_parallel_degree")
        declared = declared if isinstance(declared, int) else 0
        degree = max(max(ranks) + 1, 2, declared) if ranks else 1
        limits.require(f"the tensor degree of {folder}", degree, limits.DEGREE)
        sections = [s for s, (stem, _) in _FILES.items() if any(n.startswith(stem) for n in names)]
        expected = dict.fromkeys(file_name(s, degree, r) for s in sections for r in range(degree))
        present = set(names)
        if missing := [name for name in expected if name not in present]:
            raise CheckpointError(
                f"{folder / missing[0]} is missing from this checkpoint of degree {degree}. If "
                "the ranks ran on several hosts, copy all their files into one folder."
            )
        if extra := [name for name in names if name not in expected]:
            raise CheckpointError(
                f"{folder} holds both {extra[0]} and shards of degree {degree}. Move one away."
            )
        return degree, sections

    def _load(self, section: str) -> dict[tuple[str, ...], list[np.ndarray]]:
        names = [file_name(section, self.degree, rank) for rank in range(self.degree)]
        states = [pickles.load(self.contents.folder / name) for name in names]
        arrays = [_arrays(state) for state in states]
        plain = [
            {k: repr(v) for k, v in state.items() if k != MASTERS and array_of(v) is None}
            for state in states
        ]
        for rank in range(1, self.degree):
            differing = [key[-1] for key in arrays[0].keys() ^ arrays[rank].keys()]
            differing += [key for key, _ in plain[0].items() ^ plain[rank].items()]
            if differing:
                raise CheckpointError(
                    f"{self.contents.folder / names[rank]} and {names[0]} disagree about "
                    f"{some(sorted(set(differing)))}. Take all files from the same save."
                )
        self.states[section], self.held[section] = states[0], {}
        return {key: [found[key] for found in arrays] for key in arrays[0]}

    def rule(self, name: str, degree: int) -> Rule | None:
        given = self._layouts.rule(name) if self._layouts else None
        return given or (self.family.rule(name, degree) if self.family else None)

    def _read_model(self, shards: dict[tuple[str, ...], list[np.ndarray]]) -> None:
        state = self.states["model"]
        pairs = {key: value[0] for key, value in state.items() if isinstance(value, tuple)}
        self.generated: dict[str, str] = pairs | state.get(pickles.NAME_TABLE, {})
        if unknown := [key[0] for key in shards if self.rule(key[0], self.degree) is None]:
            remedy = "Add rules to the layout file." if self._layouts else "Give one with --layout."
            raise CheckpointError(
                f"The layout of {some(unknown)} is unknown: Trainer does not record it, and only "
                f"Llama's and Qwen2's are built in. Others need a layout file. {remedy}"
            )
        for key, arrays in shards.items():
            rule = self.rule(key[0], self.degree) or Rule()
            try:
                layout = rule.layout([array.shape for array in arrays])
            except UsageError as error:
                message = f"The layout given for {key[0]} does not fit. {error}"
                raise CheckpointError(message) from error
            self._add("model", key, key[0], key[0], arrays, layout)

    def _read_optimizer(self, shards: dict[tuple[str, ...], list[np.ndarray]]) -> None:
        owners = {made: name for name, made in reversed(self.generated.items())}
        for key, arrays in shards.items():
            made = self._owner_of(key[-1], owners)
            if made is None or owners[made] not in self.contents.tensors["model"]:
                raise CheckpointError(
                    f"The optimizer's {key[-1]} belongs to no parameter that the model's files "
                    f"name in {self.contents.folder}, so its layout is unknown. Take all files "
                    "from the same save, or move the optimizer's away to reshard only the weights."
                )
            slot = re.sub(r"^_(fp32_master_\d+_)?|_\d+$", "", key[-1].removeprefix(made)) or MASTER
            parameter = self.contents.tensors["model"][owners[made]]
            name, shape = f"{parameter.name}/{slot}", arrays[0].shape
            if shape in ((), (1,)) and (slot in COUNTERS or shape != parameter.pieces[0].shape):
                self._add("optimizer", key, name, None, arrays, Layout(shape))
            else:
                self._add("optimizer", key, name, parameter.name, arrays, parameter.layout)
        scheduler = self.states["optimizer"].get("LR_Scheduler")
        self.contents.optimizer = {"class": None, "scheduler": None, "learning_rate": scheduler}

    @staticmethod
    def _owner_of(key: str, generated: dict[str, str]) -> str | None:
        """The longest generated name that a key such as `linear_0.w_0_moment1_0` starts with."""
        while key and key not in generated:
            key = key.rpartition("_")[0]
        return key or None

    def _add(
        self,
        section: str,
        key: tuple[str, ...],
        name: str,
        parameter: str | None,
        arrays: list[np.ndarray],
        layout: Layout,
    ) -> None:
        folder, dtype = self.contents.folder, of_paddle_array(arrays[0])
        pieces = []
        for rank, array in enumerate(arrays):
            piece = Piece.of(layout, self.degree, rank, file_name(section, self.degree, rank))
            if (array.shape, of_paddle_array(array)) != (piece.shape, dtype):
                raise CheckpointError(
                    f"{name} in {folder / piece.file} is {of_paddle_array(array)} "
                    f"{list(array.shape)}, but its layout gives {dtype} {list(piece.shape)}. "
                    "Check that the files, config.json and any layout file belong together."
                )
            pieces.append(piece)
        if layout.axis is None:
            self._require_replicas(name, dtype, arrays)
            pieces = pieces[:1]
        stored = Stored(name, dtype, layout, len(pieces), tuple(pieces))
        if name in self.contents.tensors[section]:
            stored = dataclasses.replace(stored, name=f"{parameter}/{key[-1]}")
        self.contents.tensors[section][stored.name] = stored
        self.held[section][key] = Held(stored, dict(enumerate(arrays)), parameter)

    def _require_replicas(self, name: str, dtype: str, arrays: list[np.ndarray]) -> None:
        # Where Llama repeats key-value heads, each rank trains only those that it uses.
        exact = self.family is not None and re.search(r"\.[kv]_proj\.", name)
        for rank, array in enumerate(arrays[1:], 1):
            if raw(array) == raw(arrays[0]):
                continue
            if name not in self.drifted:
                self.drifted.append(name)
            if exact or not are_replicas(arrays[0], array, dtype):
                raise CheckpointError(
                    f"{name} should be replicated, but ranks 0 and {rank} hold different values "
                    f"in {self.contents.folder}, and keeping one would lose the other. If it is "
                    "split, say how in a layout file (--layout)."
                )
