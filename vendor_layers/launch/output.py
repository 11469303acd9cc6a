"""Follows what a rank writes. Rank 0 is shown as it is; the others' lines get a prefix."""

from __future__ import annotations

import codecs
import errno
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

_KEPT_READS = 2000
# Paddle prints these whatever the script does: about our thread count, its flag and the emulator's.
_PADDLE_BANNERS = re.compile(
    r"WARNING: OMP_NUM_THREADS set to .*\nPLEASE USE OMP_NUM_THREADS WISELY.\n"
    r"|=+ Modified FLAGS detected =+\n"
    r"(FLAGS\(name='FLAGS_(enable_pir_in_executor|free_idle_chunk)'.*\n)+=+\n"
)
# The first is written in several pieces, and a read may come between them.
_BANNER_BEGUN = re.compile(r"WARNING: OMP_NUM_THREADS set to .*\n?.*\Z")


def show(text: str, stream: TextIO, must_go_on: bool = True) -> None:
    """A terminal may hang up, or `tee` die of the same Ctrl-C, while the ranks are saving."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        if error.errno != errno.EIO and not (must_go_on and error.errno == errno.EPIPE):
            raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Stream:
    def __init__(self, path: Path, prefix: str, echo: TextIO | None) -> None:
        self._path = path
        self._prefix = prefix
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0
        self._unfinished = self._held = ""
        self.kept: deque[str] = deque(maxlen=_KEPT_READS)
        path.touch()

    def read(self, last: bool, is_ending: bool) -> None:
        with self._path.open("rb") as file:
            file.seek(self._position)
            text = _PADDLE_BANNERS.sub("", self._held + self._decoder.decode(file.read()))
            self._position = file.tell()
        begun = None if last else _BANNER_BEGUN.search(text)
        text, self._held = (text[: begun.start()], begun[0]) if begun else (text, "")
        if text:
            self.kept.append(text)
        if self._echo is None:
            return
        if self._prefix:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            if last and self._unfinished:
                lines, self._unfinished = [*lines, self._unfinished], ""
            text = "".join(f"{self._prefix}{line}\n" for line in lines)
        if text:
            show(text, self._echo, is_ending)


class RankOutput:
    def __init__(self, folder: Path, rank: int, echo: bool, is_ending: Callable[[], bool]) -> None:
        self._is_ending = is_ending
        prefix = f"[rank {rank}] " if rank else ""
        self._streams = [
            _Stream(folder / f"{rank}.{suffix}", prefix, stream if echo else None)
            for suffix, stream in (("out", sys.stdout), ("err", sys.stderr))
        ]

    def read(self, last: bool = False) -> None:
        for stream in self._streams:
            stream.read(last, self._is_ending())

    def texts(self) -> list[str]:
        """The recent standard output and standard error."""
        return ["".join(stream.kept) for stream in self._streams]
