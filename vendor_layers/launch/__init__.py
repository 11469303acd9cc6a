"""Runs ranks on this host, and reports how they ended.

`starter.py` gives each rank the variables that `paddle.distributed.launch` would. A rank runs under
`rank.py`, which records its output and its exit in a temporary folder, and `Job` follows those.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.launch import signals
from vendor_layers.launch.job import TIMED_OUT, Job, Outcome
from vendor_layers.launch.variables import Emulation, for_launcher

__all__ = ["TIMED_OUT", "Job", "Outcome", "launch", "started"]

_GRACE_SECONDS = 5.0  # for the other ranks to report a failure


def launch(
    command: Sequence[object],
    ranks: int,
    *,
    timeout: float | None = None,
    grace: float = _GRACE_SECONDS,
    signal_grace: float | None = None,
    **options: Any,
) -> Outcome:
    """Run a script and its arguments on every rank, with the options of `started`.

    With `signal_grace`, signals go to the ranks, which then have that many seconds to end.
    """
    with started(command, ranks, relay=signal_grace is not None, **options) as job:
        return job.watch(timeout, grace, signal_grace or 0)


def _leave(number: int) -> None:
    raise SystemExit(128 + number)  # so that a termination cleans up, as Ctrl-C does


@contextmanager
def started(
    command: Sequence[object],
    ranks: int,
    *,
    devices: Sequence[int] | None = None,
    emulation: Emulation | None = None,
    retrofit: bool = False,
    profile: Path | None = None,
    record: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
    echo: bool = False,
    relay: bool = False,
) -> Iterator[Job]:
    """A running job. No process or file outlives the block.

    `record` is the arguments of `vendor_layers.record`, as JSON data.
    """
    from vendor_layers.core.layout import whole_number  # here, so that the starter needs no NumPy

    settings.check_names()
    ranks = whole_number("The number of ranks", ranks)
    if devices is not None and not len(set(devices)) == len(devices) == ranks:
        raise UsageError(f"{ranks} rank(s) need as many different devices, not {list(devices)}.")
    if importlib.util.find_spec("paddle") is None:
        raise ModuleNotFoundError("No module named 'paddle'", name="paddle")
    given = {**settings.inherited(), **(variables or {})}
    given = for_launcher(given, ranks, emulation, max(devices) + 1 if devices else ranks)
    with tempfile.TemporaryDirectory(prefix="vendor-layers-") as name:
        folder = Path(name)
        request: dict[str, Any] = {
            "ranks": ranks,
            "devices": devices,
            "retrofit": retrofit,
            "record": record,
            "front": os.getpid(),
        }
        request["profile"] = profile and str(profile.absolute())
        (folder / "request.json").write_text(json.dumps(request))
        starter = [sys.executable, "-m", f"{__name__}.starter", name, *map(str, command)]
        sender, terminations = signals.Sender(folder), (signal.SIGTERM, signal.SIGHUP)
        with signals.handled(*(signals.RELAYED, sender.send) if relay else (terminations, _leave)):
            with (folder / "launcher.log").open("wb") as log, signals.blocked():
                launcher = subprocess.Popen(
                    starter,
                    env=given,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            job = Job(launcher, folder, ranks, echo, sender)
            try:
                yield job
            finally:
                job.stop()
