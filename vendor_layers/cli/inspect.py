"""`vendor-layers inspect`: what a checkpoint holds, and whether it is whole. Needs no Paddle."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vendor_layers.core.text_table import aligned
from vendor_layers.errors import CheckpointError

HELP = "Show a checkpoint's degrees, tensors, layouts and sizes, and check its integrity."


def add_layout_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layout",
        type=Path,
        metavar="FILE",
        help="a JSON layout file, for a Trainer checkpoint of a model other than Llama and Qwen2",
    )


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--first-copy",
        action="store_true",
        help="of a tensor that differs between ranks, keep only the first rank's values",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace all of DST, if it holds a checkpoint"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a folder from checkpoint.save, PaddleNLP's Trainer or Hugging Face",
    )
    add_layout_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from vendor_layers.checkpoint.formats import files
    from vendor_layers.checkpoint.offline import commands

    report = commands.inspect(files.as_path(arguments.path), arguments.layout)
    print(json.dumps(_strict(report), indent=2) if arguments.json else _text(report))
    if problems := report["integrity"]["problems"]:
        more = f" The report lists {len(problems) - 1} more." if problems[1:] else ""
        raise CheckpointError(problems[0] + more)
    return 0


def _strict(value: Any) -> Any:
    """A scheduler's state can hold what JSON cannot, such as an infinite best loss."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"vendor-layers: warning: {message}", file=sys.stderr)


def progress(total: int, quiet: bool) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, unit="B", unit_scale=True, disable=quiet, leave=False)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def _split(tensor: dict[str, Any]) -> str:
    layout = tensor["layout"]
    if layout["axis"] is None:
        return "whole"
    over = "" if tensor.get("over", "tensor") == "tensor" else f" {tensor['over']} ranks"
    words = [f"axis {layout['axis']} over {tensor['degree']}{over}"]
    if len(layout["parts"]) > 1:
        words.append("parts " + "+".join(map(str, layout["parts"])))
    if layout["granularity"] > 1:
        words.append(f"units of {layout['granularity']}")
    if layout["kv_heads"]:
        words.append(f"{layout['kv_heads']} kv heads")
    words += [f"and {_split(split)}" for split in tensor.get("further", ())]
    return ", ".join(words)


def _text(report: dict[str, Any]) -> str:
    integrity, optimizer = report["integrity"], report["optimizer"] or {}
    checked = "every checksum matches" if integrity["checksums"] else "readable; has no checksums"
    rate = f"{optimizer.get('scheduler') or 'learning rate'} {optimizer.get('learning_rate')}"
    version = f", version {report['version']}" if report["version"] else ""
    summary = [
        ("Format", report["format"] + version),
        ("Degrees", ", ".join(f"{axis} {degree}" for axis, degree in report["degrees"].items())),
        ("Tensors", f"{len(report['tensors'])}, {size(report['bytes'])} when whole"),
        ("Optimizer", f"{optimizer['class'] or 'present'}, {rate}" if optimizer else "none"),
        *([("Loss scale", f"{report['scaler']['scale']:g}")] if report["scaler"] else []),
        *(("Adapter", name) for name in report["adapters"]),
        *(("Tied", f"{alias} is {name}") for alias, name in report["aliases"].items()),
        *(("Warning", doubt) for doubt in report["warnings"]),
        ("Integrity", f"ok: {checked}" if integrity["ok"] else "DAMAGED"),
        *(("", problem) for problem in integrity["problems"]),
    ]
    rows = [("Tensor", "Dtype", "Shape", "Layout", "Stage", "Size")]
    for tensor in report["tensors"]:
        shape, stages = str(tensor["layout"]["shape"]), ",".join(map(str, tensor["stages"]))
        kind = tensor["encoding"]["kind"] if "encoding" in tensor else tensor["dtype"]
        copies = f", in {tensor['copies']} copies" if tensor.get("copies", 1) > 1 else ""
        row = (tensor["name"], kind, shape, _split(tensor) + copies, stages)
        rows.append((*row, size(tensor["bytes"])))
    return "\n".join([*aligned(rows), "", *(f"{label:<11}{value}" for label, value in summary)])
