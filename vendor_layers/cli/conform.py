"""`vendor-layers conform`: checks a backend against float64 references."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path

from vendor_layers.cli.run import add_launch_arguments, ranks_of
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.testing.kit import matrix
from vendor_layers.testing.kit.cases import QUICK, THOROUGH, USUAL
from vendor_layers.testing.kit.junit import write_junit
from vendor_layers.testing.kit.session import Session, Setup
from vendor_layers.testing.kit.verdicts import FELL_BACK, PASSED

HELP = "Check a backend's layers, collectives and operations against a float64 reference."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="default: the one that is chosen here")
    add_launch_arguments(parser, default_ranks=2)
    parser.add_argument(
        "--tensor", type=int, metavar="N", help="the tensor degree (default: all the ranks)"
    )
    parser.add_argument(
        "--only",
        metavar="REGEX",
        default="",
        help="run the cases that match, such as RowParallelLinear-plain-float32",
    )
    efforts = parser.add_mutually_exclusive_group()
    for effort, meaning in (
        (QUICK, "each small sample once: a check while you work, and no certificate"),
        (THOROUGH, "more sweeps and random calls, and every check on the portable path too"),
    ):
        efforts.add_argument(
            f"--{effort}", dest="effort", action="store_const", const=effort, help=meaning
        )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="for values and random calls (default: 0)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="after which one case counts as hung (default: 60)",
    )
    parser.add_argument("--junit-xml", type=Path, metavar="FILE", help="write this too")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise UsageError(f"--only {text!r} is not a regular expression: {error}.") from error


def run(arguments: argparse.Namespace) -> int:
    ranks = whole_number("--ranks", ranks_of(arguments))
    tensor = ranks if arguments.tensor is None else whole_number("--tensor", arguments.tensor)
    if ranks % tensor:
        raise UsageError(f"--tensor {tensor} does not divide --ranks {ranks}.")
    if not 0 < arguments.timeout < math.inf:
        raise UsageError("--timeout must be a positive number of seconds.")
    if arguments.junit_xml is not None and arguments.junit_xml.is_dir():
        raise UsageError(f"{arguments.junit_xml} is a folder. Give --junit-xml a file name.")
    session = Session(
        Setup(
            ranks,
            tensor,
            arguments.timeout,
            arguments.backend,
            arguments.emulate,
            arguments.devices,
            whole_number("--seed", arguments.seed, 0),
            arguments.effort or USUAL,
        )
    )
    session.run(_pattern(arguments.only))
    data = matrix.to_dict(session)
    print(json.dumps(data, indent=2) if arguments.json else matrix.render(data))
    if arguments.junit_xml is not None:
        write_junit(session, arguments.junit_xml)
    ran = data["counts"][PASSED] + data["counts"][FELL_BACK]
    return 0 if ran and not data["causes"] and not session.was_interrupted else 1
