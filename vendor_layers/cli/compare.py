"""`vendor-layers compare`: says whether two recorded runs agree, and where they first differ."""

from __future__ import annotations

import argparse
import json

from vendor_layers.diagnostics.alignment.comparison import compare

HELP = (
    "Compare two records of `run --record`. Exits with 0 if they agree, 1 if they do not, and 2 if "
    "one cannot be read."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a record's folder, or its one file")
    parser.add_argument("b", metavar="B", help="the other record")
    parser.add_argument("--json", action="store_true", help="print every measurement as JSON")
    parser.add_argument(
        "--draw", metavar="FILE.svg", help="draw the differences by layer and step as well"
    )
    parser.add_argument(
        "--tolerance-factor",
        type=float,
        default=1.0,
        metavar="X",
        help="multiply the tolerances, which come from the runs' dtypes",
    )


def run(arguments: argparse.Namespace) -> int:
    result = compare(arguments.a, arguments.b, arguments.tolerance_factor)
    if arguments.draw is not None:
        result.draw(arguments.draw)
    print(json.dumps(result.to_dict(), indent=1, allow_nan=False) if arguments.json else result)
    return 0 if result else 1
