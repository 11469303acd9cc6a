"""What the command does before and after its ranks train."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendor_layers import models
from vendor_layers.checkpoint.formats import detection
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.checkpoint.formats.stored import Contents
from vendor_layers.checkpoint.offline.exporting import require_template
from vendor_layers.errors import UsageError
from vendor_layers.finetuning import losses, packing, reading
from vendor_layers.finetuning.output import ADAPTER, LOSSES, MERGED, PLOT, Output, remove
from vendor_layers.finetuning.recipe import Execution, Recipe, option, require_suited
from vendor_layers.finetuning.tokenizing import Encoder

_SAMPLED_BYTES = 4096
_BYTES_A_WEIGHT = {None: 4, "bfloat16": 2, "int8": 1, "nf4": 0.57}
_SOURCES = {"model": "MODEL", "data": "DATA", "held_out_data": "--held-out-data"}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Request:
    """What the ranks are told. `base_model` is the name under which peft will find `model`."""

    model: str
    base_model: str
    out: str
    recipe: Recipe
    execution: Execution
    is_terminal: bool = False

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Request:
        given = json.loads(text)
        given["recipe"] = Recipe(**given["recipe"])
        given["execution"] = Execution(**given["execution"])
        return cls(**given)


@dataclass
class Job:
    """`device` is the name of the emulated one, if any."""

    model: str
    data: Path
    held_out_data: Path | None
    output: Output
    recipe: Recipe
    execution: Execution
    device: str | None = None

    def check(self) -> None:
        """All that needs neither the weights nor the output folder."""
        recipe, files = self.recipe, [path for path in (self.data, self.held_out_data) if path]
        self.execution.require_fit(recipe)
        if self.held_out_data and recipe.held_out is not None:
            raise UsageError("Give --held-out or --held-out-data, and not both.")
        for path in files:
            reading.require_readable(path)
        folder = models.folder_of(self.model, weights=False)
        self.output.require_apart(folder, *files)
        self._config = config = models.read_config(folder)
        require_suited(config, recipe, self.execution)
        self._encoder = Encoder(folder, config.vocab_size)

    def prepare(self, restart: bool) -> Request | None:
        """None if the output folder has this very result already."""
        output, recipe, notes = self.output, self.recipe, []
        earlier, resumes = output.finished(), output.can_resume and not restart
        if not resumes:  # a bad row is found before the weights are downloaded
            remove(output.new_rows)
            output.new_rows.mkdir()
            sources = self.data, self.held_out_data
            positions = self._config.max_position_embeddings
            notes = packing.prepare(output.new_rows, *sources, recipe, self._encoder, positions)
        rows = output.rows if resumes else output.new_rows
        folder = models.folder_of(self.model).absolute()
        weights = detection.open_for_load(folder)
        base_model = str(folder) if Path(self.model).expanduser().is_dir() else self.model
        self._record: dict[str, Any] = {
            "model": base_model,
            "data": str(self.data.absolute()),
            "digests": {
                "model": _digest_of_model(weights),
                "data": _digest(self.data),
                "held_out_data": self.held_out_data and _digest(self.held_out_data),
            },
            "recipe": dataclasses.asdict(recipe),
            "execution": dataclasses.asdict(self.execution) | {"emulate": self.device},
        }
        if resumes:
            self._require_same_run(output.unfinished())
        elif earlier and not restart and self._record.items() <= earlier.items():
            return None
        for note in [*notes, *self._plan(rows)]:
            say(note)
        if not self.execution.no_merge:
            require_template(folder)
        self._require_room(weights)
        if not resumes:
            output.begin(self._record)
        remove(output.result)
        output.result.mkdir()
        out, is_terminal = str(output.folder.absolute()), sys.stderr.isatty()
        return Request(str(folder), base_model, out, recipe, self.execution, is_terminal)

    def _plan(self, folder: Path) -> list[str]:
        rows, held_out = (packing.Rows(folder, s) for s in (packing.TRAINING, packing.HELD_OUT))
        steps = self.recipe.total_steps(len(rows))
        epochs = steps / math.ceil(len(rows) / self.recipe.batch)
        lines = [
            f"{rows.tokens:,} tokens in {len(rows):,} row(s) of up to {rows.length}, and "
            f"{held_out.tokens:,} held out. {steps:,} step(s) make {epochs:.3g} epoch(s)."
        ]
        if not held_out and self.recipe.held_out is None:
            lines.append("That is too little to hold any out. --held-out-data takes a second file.")
        return lines

    def _require_same_run(self, saved: dict[str, Any]) -> None:
        now = self._record
        changes = [
            f"another {name}"
            for key, name in _SOURCES.items()
            if saved["digests"][key] != now["digests"][key]
        ] + [
            f"no {option(key)}" if value is None or value is False else f"{option(key)} {value}"
            for key, value in saved["recipe"].items()
            if value != now["recipe"].get(key)
        ]
        if changes:
            raise UsageError(
                f"{self.output.folder} holds an unfinished run with {' and '.join(changes)}. "
                "Repeat its command to resume it, add --restart to discard it, or change --out."
            )

    def _require_room(self, weights: Contents) -> None:
        """At the end, the disk holds the checkpoint, the ranks' shards and the merged model."""
        count = sum(math.prod(t.layout.shape) for t in weights.tensors["model"].values())
        needed = count * (4 + _BYTES_A_WEIGHT[self.recipe.quantize]) * (not self.execution.no_merge)
        if self.recipe.full:  # weights and two moments, and the last checkpoint beside the new one
            needed = count * 24
        saved = (path.stat().st_size for path in self.output.checkpoint.rglob("*"))
        if needed > (free := shutil.disk_usage(self.output.work).free + sum(saved)):
            other = "" if self.recipe.full else ", or add --no-merge"
            raise UsageError(
                f"The run needs {needed / 1e6:,.0f} MB in {self.output.folder}, and "
                f"{free / 1e6:,.0f} MB are free. Make room, or choose another --out{other}."
            )

    def publish(self) -> None:
        """Once the ranks have written the adapter and the merged model."""
        output = self.output
        shutil.copyfile(output.losses, output.result / LOSSES)
        (output.result / PLOT).write_text(losses.plot(losses.read(output.losses)))
        output.publish(self._record)

    def summary(self) -> list[str]:
        folder, lines = self.output.folder, []
        entries = losses.read(folder / LOSSES)
        if held_out := [entry["held_out_loss"] for entry in entries if "held_out_loss" in entry]:
            lines.append(f"Held-out loss: {held_out[0]:.4f} before, {held_out[-1]:.4f} after.")
            if held_out[-1] > held_out[0]:
                lines.append("It has become worse. Try a lower --learning-rate, or fewer steps.")
        else:
            first, last = entries[0]["loss"], entries[-1]["loss"]
            lines.append(
                f"Training loss: {first:.4f} in the first step, {last:.4f} in the last. There is "
                "no held-out loss."
            )
        paths = (folder / name for name in (ADAPTER, MERGED, LOSSES, PLOT))
        return [*lines, f"The result: {', '.join(str(path) for path in paths if path.exists())}"]


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with os_errors(f"read {path}"), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digest_of_model(weights: Contents) -> str:
    """Of its settings, its tokenizer and the start of each tensor, which is enough to tell."""
    folder, digest = weights.folder, hashlib.sha256()
    for path in sorted(
        [folder / "config.json", *folder.glob("tokenizer*.json"), *folder.glob("*.jinja")]
    ):
        digest.update(_digest(path).encode())
    with os_errors(f"read {folder}"):
        for _, stored in sorted(weights.tensors["model"].items()):
            with (folder / stored.pieces[0].file).open("rb") as file:
                file.seek(stored.pieces[0].offset)
                digest.update(file.read(min(stored.nbytes, _SAMPLED_BYTES)))
    return digest.hexdigest()
