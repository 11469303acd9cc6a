"""`vendor-layers reshard`: rewrites a checkpoint at another tensor degree. Needs no Paddle."""

from __future__ import annotations

import argparse
from pathlib import Path

from vendor_layers.cli.inspect import add_layout_argument, add_output_options, progress, size, warn
from vendor_layers.errors import UsageError

HELP = "Rewrite a checkpoint at another tensor degree, without a device or the model's code."

_MAX_DEGREE = 512  # every rank's file is open at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a folder from checkpoint.save or PaddleNLP's Trainer"
    )
    parser.add_argument("destination", metavar="DST", help="the folder to write, in SRC's format")
    parser.add_argument(
        "--degree",
        type=int,
        required=True,
        metavar="N",
        help="the new tensor degree; 1 gives whole tensors in model.safetensors",
    )
    add_layout_argument(parser)
    add_output_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the files, and write nothing")


def run(arguments: argparse.Namespace) -> int:
    from vendor_layers.checkpoint.formats import files, transaction

    if not 1 <= arguments.degree <= _MAX_DEGREE:
        raise UsageError(f"--degree must be from 1 to {_MAX_DEGREE}, not {arguments.degree}.")
    source, named = files.as_path(arguments.source), files.as_path(arguments.destination)
    transaction.steadily(source, lambda: _reshard(source, named, arguments))
    return 0


def _reshard(source: Path, named: Path, arguments: argparse.Namespace) -> None:
    from vendor_layers.checkpoint.offline import commands, resharding
    from vendor_layers.checkpoint.offline.destination import check_destination

    destination = check_destination(source, named, arguments.force)
    work = commands.plan_resharding(
        source, arguments.degree, arguments.layout, arguments.first_copy
    )
    warn(work.warnings)
    total = sum(work.sizes.values())
    if arguments.dry_run:
        for name, count in sorted(work.sizes.items()):
            print(f"write {name} ({size(count)})")
        for entry in work.extras:
            print(f"copy  {entry.name}")
    else:
        with progress(total, arguments.quiet) as bar:
            resharding.carry_out(work, destination, bar.update)
    print(
        f"{'Would write' if arguments.dry_run else 'Wrote'} {named}: {size(total)}, from degree "
        f"{work.contents.mesh['tensor']} to {arguments.degree}."
    )
