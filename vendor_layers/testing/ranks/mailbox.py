"""The files through which the first process asks the ranks for a case, and hears back."""

from __future__ import annotations

import faulthandler
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vendor_layers.core import settings

RANK = settings.text("PADDLE_TRAINER_ID") or "0"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


def post(path: Path, message: Any) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(message, default=str))
    unfinished.rename(path)


def read(path: Path) -> Any:
    """The message, or None if there is none yet."""
    return json.loads(path.read_text()) if path.exists() else None


def pause(waiting_since: float) -> None:
    """Longer as the wait goes on, so that a short case is heard at once and a long one cheaply."""
    time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - waiting_since) / 10, _LONGEST_PAUSE))


def greet(folder: Path, greeting: Any = None) -> None:
    """On a rank, once it has started."""
    post(folder / f"0.{RANK}", [greeting, True])


def serve(folder: Path, answer: Callable[[Any], tuple[Any, bool]]) -> None:
    """On a rank, until the pool ends it. `answer` also says whether its case ran to the end."""
    for turn in itertools.count(1):
        since = time.monotonic()
        while not (message := read(folder / f"{turn}.request")):
            pause(since)
        request, timeout = message
        with (folder / f"{RANK}.stack").open("w") as stack:
            # Just before the first process gives up, so that it can say where this one was.
            faulthandler.dump_traceback_later(0.9 * timeout, file=stack)
            reply = answer(request)
            faulthandler.cancel_dump_traceback_later()
        post(folder / f"{turn}.{RANK}", reply)
