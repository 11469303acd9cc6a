"""The `vendor-layers` command. Each module here is one subcommand."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from vendor_layers import __version__
from vendor_layers.cli.run import split_at_script
from vendor_layers.core import settings
from vendor_layers.errors import VendorLayersError

# A module has HELP, add_arguments(parser) and run(arguments), and imports Paddle only in `run`.
_COMMANDS = (
    "explain",
    "run",
    "generate",
    "finetune",
    "memory",
    "compare",
    "conform",
    "patches",
    "inspect",
    "reshard",
    "export",
)
_NO_PADDLE = (
    "Paddle is not installed. Install the build for your device; for the CPU, "
    "`pip install paddlepaddle`."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vendor-layers", description="The device-backend layer for PaddlePaddle."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] != ["run"]:
        return _parser().parse_args(words)
    ours, scripts = split_at_script(words[1:])
    arguments = _parser().parse_args(["run", *ours])
    arguments.args = scripts
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle's, on every import
    try:
        settings.check_names()
        status = arguments.handler(arguments)
        sys.stdout.flush()
    except VendorLayersError as error:
        print(f"vendor-layers: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        print(f"vendor-layers: {_NO_PADDLE}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
