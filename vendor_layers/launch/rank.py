"""What Paddle's launcher starts for each rank: the script in a child, and a record of its end.

This process always exits with 0. Otherwise the launcher would end the other ranks before they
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
from contextlib import suppress
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1


def end_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _run_script(folder: Path, rank: str) -> None:
    for suffix, descriptor in (("out", 1), ("err", 2)):
        os.dup2(os.open(folder / f"{rank}.{suffix}", os.O_WRONLY | os.O_APPEND), descriptor)
    request = json.loads((folder / "request.json").read_text())
    sys.argv[:] = json.loads((folder / "command.json").read_text())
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
        runpy.run_path(sys.argv[0], run_name="__main__")
        if deferred := sys.modules.get("vendor_layers.tensors.deferred"):
            deferred.settle()  # at exit it could no longer set the status
    except BaseException as error:
        # Python takes a while to exit, so the order of exits need not be that of the errors.
        (folder / f"{rank}.raised").write_text(str(time.time()))
        if not isinstance(error, Exception):
            raise
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != sys.argv[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def main() -> None:
    folder, rank = Path(sys.argv[1]), os.environ["PADDLE_TRAINER_ID"]
    end_with_parent(os.getppid())
    supervisor = os.getpid()
    child = os.fork()
    if child == 0:
        end_with_parent(supervisor)
        _run_script(folder, rank)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the child gets its own, and may tidy up
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    when = time.time()
    if os.getpgrp() == supervisor:
        os.killpg(supervisor, signal.SIGTERM)  # whatever the script left running
    with suppress(OSError, ValueError):
        when = float((folder / f"{rank}.raised").read_text())
    (folder / f"{rank}.part").write_text(json.dumps([when, status]))
    (folder / f"{rank}.part").rename(folder / f"{rank}.exit")


if __name__ == "__main__":
    main()
