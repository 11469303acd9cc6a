"""Which kernels a case ran, from Paddle's own log. Its errors do not name the kernel."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

# The source files that log each choice of a kernel, each with the level at which it does.
_LEVELS = {"kernel_factory": 3, "custom_operator_utils": 7}
_LEVELS |= dict.fromkeys(
    ("api", "api_custom_impl", "dygraph_api", "fused_api", "*backward_api*"), 6
)
VARIABLES = {
    "GLOG_minloglevel": "0",
    "GLOG_vmodule": ",".join(f"{file}={level}" for file, level in _LEVELS.items()),
}
_EVENTS = re.compile(
    r"\] (?:(?P<kernel>\w+) API kernel key: \[(?P<place>\w+), [^,]+, (?P<dtype>\w+)\]"
    r"|(?P<missing>missing) \w+ kernel: |Begin run Kernel of Custom Op)"
)
_LOGGED = re.compile(r'I\d{4} |\t|\]|"(output|attribute)":\[|$')
_QUOTED_LINES = 3


class Kernel(NamedTuple):
    name: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} in {self.dtype}"


class Trace(NamedTuple):
    """`ran` has each operator's kernel in turn, or None for one that is not the device's."""

    ran: Sequence[Kernel | None] = ()
    on_host: Collection[Kernel] = ()

    @property
    def on_device(self) -> set[Kernel]:
        return set(filter(None, self.ran))

    @property
    def last(self) -> Kernel | None:
        return self.ran[-1] if self.ran else None


class KernelLog:
    """One rank's standard error. It outlives the rank, and so names the kernel that crashed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self) -> None:
        """On the rank, before each case."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def _text(self) -> str:
        return self._path.read_text(errors="replace") if self._path.exists() else ""

    def read(self) -> Trace:
        ran: list[Kernel | None] = []
        on_host = set()
        for name, place, dtype, missing in _EVENTS.findall(self._text()):
            if not missing:
                ran.append(Kernel(name, dtype) if name and place != "CPU" else None)
            elif ran and (lacked := ran[-1]):
                on_host.add(lacked)
                ran[-1] = None
        return Trace(ran, on_host)

    def last_words(self) -> str:
        """What the rank wrote last, apart from Paddle's log."""
        lines = [line for line in self._text().splitlines() if not _LOGGED.match(line)]
        return " ".join(lines[-_QUOTED_LINES:])
