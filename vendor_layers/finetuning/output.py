"""The output folder: the last whole result, and beside it the run that will replace it."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats import permissions
from vendor_layers.checkpoint.formats.files import os_errors, read_json, sync
from vendor_layers.checkpoint.formats.transaction import locked
from vendor_layers.errors import UsageError

ADAPTER, MERGED, LOSSES, PLOT = "adapter", "merged", "losses.jsonl", "losses.svg"
RECORD = "finetune.json"
_RESULT = (ADAPTER, MERGED, LOSSES, PLOT, RECORD)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _files_of_result(folder: Path) -> set[str]:
    found = [path for name in _RESULT for path in (folder / name, *(folder / name).rglob("*"))]
    return {str(p.relative_to(folder)) for p in found if p.is_symlink() or p.is_file()}


def _write_json(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n")
    sync(path)


class Output:
    """A run writes only within `work`, until `publish` moves its whole result up."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / "unfinished-run"
        self.rows, self.new_rows = self.work / "rows", self.work / "new-rows"
        self.checkpoint, self.losses = self.work / "checkpoint", self.work / LOSSES
        self.result = self.work / "result"
        # The result's names once it is whole, and once the earlier one is out of its way.
        self._whole, self._arriving = self.work / "whole", self.work / "arriving"

    def require_apart(self, model: Path, *files: Path) -> None:
        real = self.folder.resolve()
        if real.is_relative_to(model.resolve()):
            raise UsageError(f"--out {self.folder} is within the model's folder. Choose another.")
        for path in (model, *files):
            for name in (*_RESULT, self.work.name):
                if path.resolve().is_relative_to(real / name):
                    raise UsageError(
                        f"The run reads {path}, and its result would replace {self.folder / name}. "
                        "Choose another --out."
                    )

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For this process alone. A run that has saved nothing leaves nothing behind."""
        with os_errors(f"write to {self.folder}"):
            if self.folder.exists() and not self.folder.is_dir():
                raise UsageError(f"--out {self.folder} is a file. Give the name of a folder.")
            new = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder):
                try:
                    self._finish_publishing()
                    self.work.mkdir(permissions.PRIVATE, exist_ok=True)
                    yield
                finally:
                    if not (self.can_resume or self._whole.exists() or self._arriving.exists()):
                        shutil.rmtree(self.work, ignore_errors=True)
                    with suppress(OSError):  # they are not empty
                        for path in new:
                            path.rmdir()

    @property
    def can_resume(self) -> bool:
        return checkpoint.exists(self.checkpoint) and (self.work / RECORD).exists()

    def unfinished(self) -> dict[str, Any]:
        return read_json(self.work / RECORD)

    def finished(self) -> dict[str, Any] | None:
        """The earlier result's record, if it is whole. Only files that it lists may be replaced."""
        record = read_json(self.folder / RECORD) if (self.folder / RECORD).is_file() else {}
        listed, present = set(record.get("files", ())), _files_of_result(self.folder)
        if others := sorted(present - listed):
            raise UsageError(
                f"{self.folder / others[0]} was not written by this command, and the result would "
                "replace it. Move it away, or choose another --out."
            )
        for path in (self.folder, self.folder / ADAPTER, self.folder / MERGED):
            if path.exists() and not os.access(path, os.W_OK):
                raise UsageError(f"{path} is read-only. Change that, or choose another --out.")
        return record if record and listed == present else None

    def begin(self, record: dict[str, Any]) -> None:
        """In place of any unfinished run, with the rows that were written to `new_rows`."""
        for path in (self.work / RECORD, self.checkpoint, self.losses, self.rows):
            remove(path)
        for path in self.new_rows.iterdir():
            sync(path)
        self.new_rows.rename(self.rows)
        _write_json(self.work / RECORD, record)

    def publish(self, record: dict[str, Any]) -> None:
        files = sorted({*_files_of_result(self.result), RECORD})
        _write_json(self.result / RECORD, record | {"files": files})
        for path in self.result.rglob("*"):
            permissions.inherit(path, [self.folder / path.relative_to(self.result)])
            sync(path)
        self.result.rename(self._whole)
        self._finish_publishing()

    def _finish_publishing(self) -> None:
        """Parts of two results are never side by side. After a kill, the next command goes on."""
        if self._whole.exists():
            (replaced := self.work / "replaced").mkdir(exist_ok=True)
            for name in reversed(_RESULT):
                if os.path.lexists(self.folder / name):
                    (self.folder / name).rename(replaced / name)
            self._whole.rename(self._arriving)
        if self._arriving.exists():
            for name in _RESULT:
                if (self._arriving / name).exists():
                    (self._arriving / name).rename(self.folder / name)
            sync(self.folder)
            remove(self.work / RECORD)
            remove(self.work)
