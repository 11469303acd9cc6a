"""The atomic save. Shards go in a new subfolder, and renaming the manifest commits them.

Until that rename the old manifest names only old files, which nothing has touched. Before it,
every new file and name is on the disk. The old shards are removed only after it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vendor_layers.checkpoint.formats import manifest
from vendor_layers.checkpoint.formats.files import os_errors, sync
from vendor_layers.checkpoint.formats.stored import Contents
from vendor_layers.errors import CheckpointError

UNCHANGED = "Any earlier checkpoint there is whole."


def is_shard_folder(name: str) -> bool:
    return re.fullmatch(r"shards-[0-9a-f]{12}", name) is not None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep out other writers. The lock ends with the process, so a kill leaves none behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise CheckpointError(
                f"Another process is writing to {folder}. Wait for it, or choose another folder."
            ) from error
        except OSError as error:  # some network file systems cannot lock a folder
            if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        os.close(descriptor)


def _current_files(folder: Path) -> set[str]:
    if not os.path.lexists(folder / manifest.NAME):
        return set()
    try:
        return set(manifest.read(folder).files)
    except CheckpointError as error:
        raise CheckpointError(
            f"Will not save over a manifest that cannot be read; move it away, or choose another "
            f"folder. {error}"
        ) from error


def _remove_shards(folder: Path, keep: set[str]) -> None:
    """What cannot be removed now, the next save will try again."""
    kept = {name.partition("/")[0] for name in keep}
    for entry in folder.glob("shards-*"):
        if is_shard_folder(entry.name) and entry.name not in kept:
            shutil.rmtree(entry, ignore_errors=True)


class Transaction:
    """One save, as the first rank sees it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.shards = f"shards-{secrets.token_hex(6)}"

    @contextmanager
    def open(self) -> Iterator[None]:
        folder = self._folder
        with os_errors(f"save to {folder}", UNCHANGED):
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync(path.parent)
            with locked(folder):
                self._previous = _current_files(folder)
                _remove_shards(folder, self._previous)  # those of saves that were killed
                (folder / self.shards).mkdir()
                try:
                    yield
                except BaseException:
                    # The manifest on disk decides, since an interrupt can follow the rename.
                    with suppress(CheckpointError):
                        if not any(n.startswith(self.shards) for n in _current_files(folder)):
                            shutil.rmtree(folder / self.shards, ignore_errors=True)
                    raise

    def commit(self, contents: Contents) -> None:
        folder = self._folder
        staged = folder / self.shards / manifest.NAME
        with os_errors(f"save to {folder}", UNCHANGED):
            manifest.write(contents, staged)
            for path in (staged, staged.parent, folder):
                sync(path)
            os.replace(staged, folder / manifest.NAME)
        with os_errors(f"sync {folder}", "The new checkpoint may not survive a power cut."):
            sync(folder)
        _remove_shards(folder, set(contents.files))
        for name in self._previous:  # `reshard` keeps its files beside the manifest
            with suppress(OSError):
                (folder / name).unlink()
