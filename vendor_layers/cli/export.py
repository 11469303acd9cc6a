"""`vendor-layers export`: rewrites a checkpoint as a Hugging Face folder. Needs no Paddle."""

from __future__ import annotations

import argparse
from pathlib import Path

from vendor_layers.cli.inspect import add_output_options, progress, size, warn
from vendor_layers.errors import CheckpointError

HELP = "Write a checkpoint as a folder that transformers loads, with its adapters merged."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a folder from checkpoint.save")
    parser.add_argument("destination", metavar="DST", help="the folder to write")
    parser.add_argument(
        "--like",
        required=True,
        metavar="FOLDER",
        help="the published folder whose names, orientation and other files DST gets",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="by default, the checkpoint's"
    )
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        metavar=("REGEX", "TEXT"),
        help="how a name in FOLDER becomes the model's",
    )
    for flag, how in (("--transpose", "the other way round"), ("--no-transpose", "as in SRC")):
        text = f"tensors that lie in FOLDER {how}"
        parser.add_argument(flag, action="append", default=[], metavar="PATTERN", help=text)
    parser.add_argument(
        "--no-strict",
        action="store_true",
        help="leave out tensors that FOLDER has no place for, and copy those that SRC lacks",
    )
    add_output_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from vendor_layers.checkpoint.formats import files, transaction

    source, named = files.as_path(arguments.source), files.as_path(arguments.destination)
    transaction.steadily(source, lambda: _export(source, named, arguments))
    return 0


def _export(source: Path, named: Path, arguments: argparse.Namespace) -> None:
    from vendor_layers.checkpoint.formats import detection
    from vendor_layers.checkpoint.formats.files import as_path, os_errors
    from vendor_layers.checkpoint.offline.destination import check_destination, staged
    from vendor_layers.checkpoint.offline.exporting import Export, ExportOptions

    if detection.detect(source) != detection.OURS:
        raise CheckpointError(
            f"{source} was not written by checkpoint.save. Load it into its model, and call "
            "checkpoint.export."
        )
    like = as_path(arguments.like)
    check_destination(like, named, arguments.force)
    destination = check_destination(source, named, arguments.force)
    rules = dict.fromkeys(arguments.transpose, True) | dict.fromkeys(arguments.no_transpose, False)
    rename = dict(arguments.rename or ())
    strict = not arguments.no_strict
    options = ExportOptions(like, arguments.dtype, rename, rules, strict, arguments.first_copy)
    work = Export(detection.open_for_load(source), options)
    warn(work.warnings)
    with (
        progress(work.size, arguments.quiet) as bar,
        os_errors(f"write {destination}", "Nothing was changed."),
        staged(destination) as folder,
    ):
        for written in work.write(folder):
            bar.update(written)
    print(f"Wrote {named}: {size(work.size)}, like {like}.")
