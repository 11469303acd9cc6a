"""`vendor-layers explain`: what would run here, and why."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

HELP = "Show the device, the backend, and what runs each layer and operation."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # vendors' packages print as they load
        from vendor_layers.report import explain

        report = explain()
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0
