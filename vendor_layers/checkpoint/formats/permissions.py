"""What replaces a file or a folder gets its owner, group, mode and access control lists."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vendor_layers.checkpoint.formats.files import sync

PRIVATE = stat.S_IRWXU
_ACLS = ("system.posix_acl_access", "system.posix_acl_default") if hasattr(os, "getxattr") else ()


@dataclass(frozen=True)
class Permissions:
    owner: int
    group: int
    mode: int
    acls: dict[str, bytes]

    @classmethod
    def of(cls, path: Path) -> Permissions:
        status, acls = path.stat(), {}
        for name in _ACLS:
            with suppress(OSError):  # it has none
                acls[name] = os.getxattr(path, name)
        return cls(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode), acls)

    @property
    def writable(self) -> Permissions:
        """For a folder that we must still fill, or later remove."""
        return replace(self, mode=self.mode | PRIVATE)

    def give_to(self, path: Path) -> None:
        """Only root may give a file away, and others only to a group that they are in."""
        mode, acls = self.mode, self.acls
        for owner, group in ((-1, self.group), (self.owner, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
        if path.stat().st_gid != self.group:  # another group gets no more than everyone has
            mode, acls = mode & ~(stat.S_ISGID | stat.S_IRWXG) | mode & (mode & 0o7) << 3, {}
        for name in _ACLS:
            if name in acls:
                os.setxattr(path, name, acls[name])
            else:
                with suppress(OSError):  # it has inherited none
                    os.removexattr(path, name)
        if stat.S_IMODE(path.stat().st_mode) != mode:  # some file systems refuse any change
            path.chmod(mode)


def inherit(new: Path, earlier: Iterable[Path]) -> None:
    """From the first of `earlier` that is there. With none, `new` keeps what the umask gave it."""
    for path in earlier:
        if path.exists() and path.is_dir() == new.is_dir():
            found = Permissions.of(path)
            return (found.writable if new.is_dir() else found).give_to(new)
    return None


@contextmanager
def private_while_filled(folder: Path) -> Iterator[None]:
    """Keep others out of a new folder until its files have their permissions."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    with suppress(PermissionError):  # a file system without modes
        folder.chmod(mode & ~(stat.S_IRWXG | stat.S_IRWXO))
    yield
    with suppress(PermissionError):
        folder.chmod(mode)


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """A private folder to write files in. Each then replaces its namesake in `folder`, whole."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
    try:
        yield staging
        files = sorted(staging.iterdir())
        for file in files:
            sync(file)
            inherit(file, [folder / file.name])
        for file in files:
            os.replace(file, folder / file.name)
        sync(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
