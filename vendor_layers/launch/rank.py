"""A rank's supervisor: it runs the script in a child, and records how that ended.

It exits with 0 whatever the script did. Otherwise the starter would end the other ranks before they
could say what they saw.
"""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import signal
import sys
import time
import traceback
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from vendor_layers.launch import signals
from vendor_layers.launch.job import is_running

_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.02
_LEFTOVERS_SECONDS = 1.0
_MOST_CAUSES = 8


def end_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _causes(error: BaseException | None) -> str:
    """Its text, and that of those during which it was raised."""
    texts: list[str] = []
    while error is not None and len(texts) < _MOST_CAUSES:
        texts += [] if isinstance(error, SystemExit) else [f"{type(error).__name__}: {error}"]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


def _run_main(trace: str | None, rank: str) -> None:
    if trace is None:
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    from vendor_layers.diagnostics.profiling import profile

    with profile(trace) as result:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as request:
            if request.code:
                raise
    if rank == "0":
        print(f"{result}\nThe trace is {trace}; https://ui.perfetto.dev opens it.", file=sys.stderr)


def _run_script(folder: Path, rank: str) -> None:
    for suffix, descriptor in (("out", 1), ("err", 2)):
        os.dup2(os.open(folder / f"{rank}.{suffix}", os.O_WRONLY | os.O_APPEND), descriptor)
    request = json.loads((folder / "request.json").read_text())
    os.environ["VENDOR_LAYERS_RESCUE_MARKER"] = str(folder / f"{rank}.rescuing")
    del sys.argv[:2]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle's, on every import
    import vendor_layers
    from vendor_layers.paddle_internals import COPY_PATCHES, START_UP_PATCHES

    vendor_layers.patching.apply(COPY_PATCHES)
    if request["ranks"] > 1:
        vendor_layers.patching.apply(START_UP_PATCHES)
    if request["retrofit"]:
        vendor_layers.retrofit()
    try:
        signals.admit()
        with vendor_layers.record(**request["record"]) if request["record"] else nullcontext():
            _run_main(request["profile"], rank)
        # These also run at exit, where their errors could no longer be recorded.
        if saves := sys.modules.get("vendor_layers.checkpoint.live.background"):
            saves.finish_earlier()
        if deferred := sys.modules.get("vendor_layers.tensors.deferred"):
            deferred.pending_checks.settle()
    except BaseException as error:
        # Python takes a while to exit, so the order of exits need not be that of the errors.
        (folder / f"{rank}.raised").write_text(json.dumps([time.time(), _causes(error)]))
        if isinstance(error, KeyboardInterrupt):  # one line, since every rank says it
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"KeyboardInterrupt at {place.filename}:{place.lineno}", file=sys.stderr)
            sys.exit(128 + signal.SIGINT)
        if not isinstance(error, Exception):
            raise
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != sys.argv[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def _others_in(group: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != group == os.getpgid(process.pid) and is_running(process):
                found.append(process)
    return found


def _end_leftovers(group: int) -> None:
    """A forked worker holds the rank's sockets open, and may have its handler for SIGTERM too."""
    os.killpg(group, signal.SIGTERM)
    deadline = time.monotonic() + _LEFTOVERS_SECONDS
    while (left := _others_in(group)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> None:
    folder, rank = Path(sys.argv[1]), os.environ["PADDLE_TRAINER_ID"]
    end_with_parent(os.getppid())
    supervisor = os.getpid()
    child = os.fork()
    if child == 0:
        end_with_parent(supervisor)
        _run_script(folder, rank)
        return
    with signals.SignalRelay(folder, child).delivering():
        ended = os.waitpid(child, 0)
    code, when, error = os.waitstatus_to_exitcode(ended[1]), time.time(), ""
    if os.getpgrp() == supervisor:
        _end_leftovers(supervisor)
    with suppress(OSError, ValueError):
        when, error = json.loads((folder / f"{rank}.raised").read_text())
    (folder / f"{rank}.part").write_text(json.dumps([when, code, error]))
    (folder / f"{rank}.part").rename(folder / f"{rank}.exit")


if __name__ == "__main__":
    main()
