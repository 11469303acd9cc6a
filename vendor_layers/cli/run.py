"""`vendor-layers run`: starts a script on several ranks of this host."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from vendor_layers.core.layout import whole_number
from vendor_layers.diagnostics.alignment import folder as folders
from vendor_layers.diagnostics.alignment.contents import DEFAULT_STEPS, FINISHED
from vendor_layers.errors import RecordError, UsageError
from vendor_layers.launch import launch, signals
from vendor_layers.launch.output import show
from vendor_layers.testing.emulator.variables import emulation_of

HELP = "Run a script on several ranks of this host, as paddle.distributed.launch would."
_TRACE = Path("vendor-layers-trace.json")
_GRACE_SECONDS = 300.0  # enough to finish a step and write some hundred gigabytes
_WITHOUT_A_VALUE = ("-h", "--help", "--retrofit", "--profile")


def add_launch_arguments(parser: argparse.ArgumentParser, default_ranks: int) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help=f"how many processes (default: one for each of --devices, or {default_ranks})",
    )
    parser.add_argument(
        "--devices", type=_indices, metavar="I,J", help="the accelerator of each rank, such as 2,3"
    )
    parser.add_argument(
        "--emulate",
        metavar="DEVICE",
        help="use an emulated npu, xpu, mlu, sdaa or gcu, or a generic device of another name",
    )
    parser.set_defaults(default_ranks=default_ranks)


def add_card_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--card-size", metavar="SIZE", help="the memory of each emulated device, such as 64GiB"
    )


def ranks_of(arguments: argparse.Namespace) -> int:
    if arguments.ranks is not None:
        return arguments.ranks
    return len(arguments.devices) if arguments.devices else arguments.default_ranks


def _indices(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of device indices, such as 2,3")
    return [int(part) for part in parts]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_arguments(parser, default_ranks=1)
    add_card_size(parser)
    parser.add_argument(
        "--retrofit", action="store_true", help="call vendor_layers.retrofit() before the script"
    )
    parser.add_argument(
        "--profile", action="store_true", help="show where the time went, by layer and by rank"
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help=f"profile, and write the trace here instead of {_TRACE}",
    )
    parser.add_argument(
        "--record",
        metavar="FOLDER",
        help="record the first steps there, for `vendor-layers compare`",
    )
    parser.add_argument(
        "--record-steps", type=int, metavar="N", help=f"how many (default: {DEFAULT_STEPS})"
    )
    parser.add_argument(
        "--record-skip", type=int, metavar="N", help="let N steps pass before recording"
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=_GRACE_SECONDS,
        metavar="SECONDS",
        help="how long the ranks may take to end after SIGTERM or Ctrl-C, or to rescue a "
        "checkpoint (default: %(default)g)",
    )
    parser.add_argument(
        "--restarts", type=int, default=0, metavar="N", help="start a failed job up to N more times"
    )
    parser.add_argument("script", type=Path, help="the Python file that every rank runs")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")


def split_at_script(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, which end with the script's name, and the script's.

    argparse must not see the latter: it drops a `--`, and refuses what could abbreviate two of
    our options.
    """
    position = 0
    while position < len(words) and (word := words[position]).startswith("-"):
        position += 1
        if word == "--":
            break
        if "=" not in word and not any(option.startswith(word) for option in _WITHOUT_A_VALUE):
            position += 1
    return words[: position + 1], words[position + 1 :]


def _record_of(arguments: argparse.Namespace) -> dict[str, Any] | None:
    """The arguments of `record`. Its folder is tried now, before any rank has started."""
    steps, skip = arguments.record_steps, arguments.record_skip
    if arguments.record is None:
        if steps is not None or skip is not None:
            raise UsageError("--record-steps and --record-skip need --record FOLDER.")
        return None
    if not arguments.record:
        raise UsageError("--record needs the name of a folder.")
    steps = whole_number("--record-steps", DEFAULT_STEPS if steps is None else steps)
    skip = whole_number("--record-skip", skip or 0, 0)
    folders.prepare(folder := Path(arguments.record).expanduser())
    return {"folder": str(folder.absolute()), "steps": steps, "skip": skip}


def _report_record(folder: Path, since: float) -> None:
    """A rank that was killed has not joined its file with the others."""
    folders.join(folder)
    try:
        record = folders.read(folder)
    except RecordError as error:
        text = str(error)
    else:
        text = f"recorded {len(record.steps)} step(s) in {folder}."
        if record.written < since:
            text = f"nothing was recorded, and {folder} still holds an older record."
        elif record.ending != FINISHED:
            text += f" The record is incomplete: {record.ending}."
        elif not record.steps:
            text += " The script called no layer in dynamic mode, or took too few steps."
    show(f"vendor-layers: {text}\n", sys.stderr)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.script.is_file():
        remedy = "Give the path of a Python file."
        if arguments.script.parent == Path("examples"):  # a command from the manual
            remedy += " Our examples are in the repository and the source distribution."
        raise UsageError(f"There is no script {arguments.script}. {remedy}")
    if not arguments.grace >= 0:
        raise UsageError(f"--grace must be a number of seconds from 0 up, not {arguments.grace}.")
    restarts = whole_number("--restarts", arguments.restarts, 0)
    emulation = emulation_of(arguments.emulate, arguments.card_size)
    record, began = _record_of(arguments), time.time()
    with signals.handled(signals.WARNING, lambda number: None):  # also while no ranks run
        for attempt in range(restarts + 1):
            if attempt:
                print(f"vendor-layers: restart {attempt} of {restarts}.", file=sys.stderr)
            outcome = launch(
                [arguments.script, *arguments.args],
                ranks_of(arguments),
                signal_grace=arguments.grace,
                devices=arguments.devices,
                emulation=emulation,
                retrofit=arguments.retrofit,
                profile=arguments.trace or (_TRACE if arguments.profile else None),
                record=None if attempt else record,  # a restart may begin at a later step
                variables={"VENDOR_LAYERS_RESTART": str(attempt)},
                echo=True,
            )
            if record and not attempt:
                _report_record(Path(arguments.record).expanduser(), began)
            if outcome.status:
                show(f"vendor-layers: {outcome.failure}\n", sys.stderr)
            if not outcome.status or outcome.signal:
                break
    return outcome.status
