"""The atomic save. Shards go in a new subfolder, and renaming the manifest commits them.

Until that rename the old manifest names only old files, which nothing has touched. Before it,
every new file and name is on the disk. The old shards are removed only after it, and only if no
reader holds a lock on their folder.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from vendor_layers.checkpoint.formats import conflicts, permissions
from vendor_layers.checkpoint.formats.files import os_errors, sync
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.stored import Contents
from vendor_layers.errors import CheckpointError

UNCHANGED = "Any earlier checkpoint there is whole."
MOST_READS = 50
_SWAP_SECONDS = 0.05  # `reshard --force` moves one folder out and then the other in
_Result = TypeVar("_Result")
_locks: set[int] = set()


class Locked(CheckpointError):
    """Another writer has the folder."""


def _let_go_of_locks() -> None:
    """In a forked worker, which could outlive a killed parent and keep its locks."""
    for descriptor in _locks:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_locks)


def is_shard_folder(name: str) -> bool:
    return re.fullmatch(r"shards-[0-9a-f]{12}", name) is not None


@contextmanager
def _lock(folder: Path, kind: int) -> Iterator[None]:
    """Raises BlockingIOError if it is taken. It ends with the process, so a kill leaves none."""
    _locks.add(descriptor := os.open(folder, os.O_RDONLY))
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems cannot lock a folder
            if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        with suppress(OSError):  # a child that has only just been forked still shares it
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        _locks.discard(descriptor)
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep out other writers."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock(folder, fcntl.LOCK_EX))
        except BlockingIOError as error:
            raise Locked(
                f"Another process is writing to {folder}. Wait for it, or choose another folder."
            ) from error
        yield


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


def is_committed(folder: Path, shards: Collection[str | None]) -> bool:
    """Whether the folder's checkpoint is in one of these subfolders."""
    return any(name.partition("/")[0] in shards for name in _current_files(folder))


def _remove_shards(folder: Path, keep: set[str]) -> None:
    """What cannot be removed now, the next save will try again."""
    kept = {name.partition("/")[0] for name in keep}
    for entry in folder.glob("shards-*"):
        if is_shard_folder(entry.name) and entry.name not in kept:
            with suppress(OSError), _lock(entry, fcntl.LOCK_EX):
                shutil.rmtree(entry, ignore_errors=True)


def generation(folder: Path) -> tuple[int, int] | None:
    """It changes whenever a save commits."""
    with suppress(OSError):
        found = (folder / manifest.NAME).stat()
        return found.st_ino, found.st_ctime_ns
    return None


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep any save from removing the shards that are there now, and those that it is writing."""
    with ExitStack() as stack:
        with suppress(OSError):  # whoever reads the folder will say what is wrong with it
            for entry in [entry for entry in folder.iterdir() if is_shard_folder(entry.name)]:
                with suppress(OSError):  # it is being removed, so no manifest names it
                    stack.enter_context(_lock(entry, fcntl.LOCK_SH))
        yield


def has_changed(folder: Path, earlier: tuple[int, int] | None) -> bool:
    """After a fault: whether a writer explains it."""
    if generation(folder) is None:
        time.sleep(_SWAP_SECONDS)
    return generation(folder) != earlier


def steadily(folder: Path, read: Callable[[], _Result]) -> _Result:
    """`read()`, again if a writer has pulled the files from under it."""
    for _ in range(MOST_READS):
        earlier = generation(folder)
        try:
            with held(folder):
                return read()
        except CheckpointError:
            if not has_changed(folder, earlier):
                raise
    raise keeps_changing(folder)


def keeps_changing(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder} was replaced during each of {MOST_READS} tries to read it. Save less often, or "
        "to a new folder each time."
    )


class Transaction:
    """One save, as the first rank sees it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._privacy = folder, ExitStack()
        self.shards = f"shards-{secrets.token_hex(6)}"

    @contextmanager
    def open(self) -> Iterator[None]:
        folder, shards = self._folder, self._folder / self.shards
        with os_errors(f"save to {folder}", UNCHANGED):
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync(path.parent)
            with locked(folder):
                self._previous = _current_files(folder)
                _remove_shards(folder, self._previous)  # those of saves that were killed
                self._earlier_sets = conflicts.sets_in(folder, self._previous)
                shards.mkdir()
                try:
                    if self._previous or self._earlier_sets:
                        self._privacy.enter_context(permissions.private_while_filled(shards))
                    yield
                except BaseException:
                    # The manifest on disk decides, since an interrupt can follow the rename.
                    with suppress(CheckpointError):
                        if not is_committed(folder, [self.shards]):
                            shutil.rmtree(shards, ignore_errors=True)
                    raise

    def commit(self, contents: Contents) -> list[str]:
        """Returns the older sets of weights that it has renamed."""
        folder, contents.earlier_sets = self._folder, sorted(self._earlier_sets)
        staged = folder / self.shards / manifest.NAME
        with os_errors(f"save to {folder}", UNCHANGED):
            manifest.write(contents, staged)
            self._keep_permissions(staged.parent)
            for path in (staged, staged.parent, folder):
                sync(path)
            os.replace(staged, folder / manifest.NAME)
        with os_errors(f"sync {folder}", "The new checkpoint may not survive a power cut."):
            sync(folder)
        _remove_shards(folder, set(contents.files))
        for name in self._previous:  # `reshard` keeps its files beside the manifest
            with suppress(OSError):
                (folder / name).unlink()
        with os_errors(f"rename the older weights in {folder}", "The new checkpoint is whole."):
            return conflicts.set_aside(folder, self._earlier_sets)

    def _keep_permissions(self, shards: Path) -> None:
        """Each file gets those of its earlier namesake, or else those of the earlier weights."""
        others = [name for files in self._earlier_sets.values() for name in files]
        earlier = [self._folder / name for name in (*sorted(self._previous), *others)]
        namesakes = {path.name: path for path in (*earlier, self._folder / manifest.NAME)}
        for file in shards.iterdir():
            namesake = namesakes.get(file.name, self._folder / file.name)
            permissions.inherit(file, [namesake, *earlier])
        self._privacy.close()
        permissions.inherit(shards, (p.parent for p in earlier if is_shard_folder(p.parent.name)))
