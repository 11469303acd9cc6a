"""`vendor-layers export`: writes a checkpoint or an adapter for transformers. Needs no Paddle."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from vendor_layers.cli.inspect import add_output_options, progress, size, warn
from vendor_layers.errors import CheckpointError, UsageError

HELP = "Write a checkpoint or a LoRA adapter as a merged model that transformers loads."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SRC",
        help="a folder from checkpoint.save, or an adapter in peft's format",
    )
    parser.add_argument("destination", metavar="DST", help="the folder to write")
    parser.add_argument(
        "--like",
        metavar="FOLDER",
        help="the published folder, or hub name, whose names, orientation and other files DST "
        "gets. For an adapter it is the base model, and by default the one that the adapter names",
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


def _published_folder(source: Path, given: str | None, is_adapter: bool) -> Path:
    from vendor_layers.checkpoint.formats.files import as_path, read_json
    from vendor_layers.checkpoint.formats.weight_sets import ADAPTER_CONFIG
    from vendor_layers.models import folder_of

    if given is None and is_adapter:
        given = read_json(source / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not given or not isinstance(given, str):
        raise UsageError(f"{source} does not name its published model. Give that with --like.")
    is_hub_name = given.count("/") == 1 and not os.path.lexists(as_path(given).parts[0])
    return folder_of(given) if is_hub_name else as_path(given)


def _export(source: Path, named: Path, arguments: argparse.Namespace) -> None:
    from vendor_layers.checkpoint.formats import detection
    from vendor_layers.checkpoint.formats.files import os_errors
    from vendor_layers.checkpoint.formats.weight_sets import ADAPTER_CONFIG
    from vendor_layers.checkpoint.offline.adapter_merging import export_of_adapter
    from vendor_layers.checkpoint.offline.destination import check_destination, staged
    from vendor_layers.checkpoint.offline.exporting import Export, ExportOptions

    with os_errors(f"read {source}"):
        is_adapter = (source / ADAPTER_CONFIG).is_file() and not detection.format_of(source)
    if not is_adapter and detection.detect(source) != detection.OURS:
        raise CheckpointError(
            f"{source} was not written by checkpoint.save, and is not an adapter alone. Load it "
            "into its model, and call checkpoint.export."
        )
    like = _published_folder(source, arguments.like, is_adapter)
    check_destination(like, named, arguments.force)
    destination = check_destination(source, named, arguments.force)
    rules = dict.fromkeys(arguments.transpose, True) | dict.fromkeys(arguments.no_transpose, False)
    rename = dict(arguments.rename or ())
    strict = not arguments.no_strict
    options = ExportOptions(like, arguments.dtype, rename, rules, strict, arguments.first_copy)
    if is_adapter:
        work = export_of_adapter(source, options)
    else:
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
