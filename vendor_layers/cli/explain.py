"""`vendor-layers explain`: what would run here, and why."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from vendor_layers.core import settings
from vendor_layers.launch.variables import for_launcher
from vendor_layers.testing.emulator.variables import emulation_of

HELP = "Show the device, the backend, and what runs each layer and operation."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--emulate", metavar="DEVICE", help="use an emulated device, such as npu")


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """That of C and C++ libraries too, which write to the descriptor."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def run(arguments: argparse.Namespace) -> int:
    if arguments.emulate is not None:  # Paddle looks for plug-ins only as it loads
        command = [sys.executable, "-m", "vendor_layers", "explain", *["--json"] * arguments.json]
        given = {"OMP_NUM_THREADS": "1", **settings.inherited()}  # Paddle warns of more
        variables = for_launcher(given, 1, emulation_of(arguments.emulate), 1)
        status = subprocess.call(command, env=variables)
        return status if status >= 0 else 128 - status
    with _output_to_stderr():  # vendors' packages print as they load
        from vendor_layers.diagnostics.report import explain

        report = explain()
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0
