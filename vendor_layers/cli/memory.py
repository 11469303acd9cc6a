"""`vendor-layers memory`: what each rank of a run would hold, and the meshes that fit a card."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from vendor_layers.core import quant_formats
from vendor_layers.core.byte_sizes import parse_size
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.errors import UsageError
from vendor_layers.finetuning.recipe import Execution, Recipe
from vendor_layers.footprint.devices import DEVICES, FLOAT32, PRECISIONS

if TYPE_CHECKING:
    from vendor_layers.footprint.run import Run

HELP = "Estimate each rank's memory in training a published model, and list the meshes that fit."
_MOST_RANKS = 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder with config.json, or a name on Hugging Face's hub")
    add("--ranks", type=int, metavar="N", help="default: as many as the degrees need")
    add("--card-size", metavar="SIZE", help="list the meshes that fit this much, such as 64GiB")
    add(
        "--device",
        "--emulate",
        type=str.lower,
        choices=list(DEVICES),
        default="npu",
        help="whose kernels run (default: npu)",
    )
    add("--json", action="store_true", help="print the figures as JSON, in bytes")

    add = parser.add_argument_group("what is trained").add_argument
    add("--lora-r", "--lora-rank", type=int, metavar="R", help="the adapters' rank (default: 8)")
    add("--lora-dropout", type=float, metavar="P", help="default: 0")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add("--quantize", choices=quant_formats.KINDS, help="the form of the frozen weights")
    add("--full", action="store_true", help="train all the weights, and no adapter")
    add("--precision", choices=PRECISIONS, default=FLOAT32, help="default: finetune's float32")
    add("--length", type=int, metavar="N", help="tokens in a row (default: 512)")
    add("--batch", type=int, metavar="N", help="rows in a step, on all ranks together (default: 4)")

    about = "As for finetune. With --card-size, all that you leave out but offloading is searched."
    add = parser.add_argument_group("memory and mesh", about).add_argument
    add("--accumulation", type=int, metavar="N", help="take each step in N micro-batches")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add("--offload-optimizer", action="store_true", help="keep AdamW's state on the host")
    add("--offload-activations", action="store_true", help="keep what backward needs on the host")
    add("--sharding", choices=LEVELS, help="what the data ranks share out")
    add("--tensor-parallel", type=int, metavar="N", help="default: the ranks that are left over")
    add("--data-parallel", type=int, metavar="N", help="ranks that share a step's rows")
    add("--pipeline-parallel", type=int, metavar="N", help="ranks that share the layers")
    add("--context-parallel", type=int, metavar="N", help="ranks that share each row")
    add("--expert-parallel", type=int, metavar="N", help="data ranks that share the experts")
    add("--sequence-parallel", action="store_true", help="split tokens over the tensor ranks too")


def _given(kind: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    values = ((f.name, getattr(arguments, f.name, None)) for f in dataclasses.fields(kind))
    return {name: value for name, value in values if value is not None and value is not False}


def run_of(arguments: argparse.Namespace) -> Run:
    from vendor_layers.footprint.run import Run
    from vendor_layers.models import hub, read_config

    recipe = Recipe(**_given(Recipe, arguments))
    execution = Execution(**_given(Execution, arguments))
    if execution.world > _MOST_RANKS:
        raise UsageError(f"That is {execution.world:,} ranks. Give at most {_MOST_RANKS:,}.")
    config = read_config(hub.folder_of_config(arguments.model))
    return Run(config, recipe, execution, arguments.precision, arguments.device)


def run(arguments: argparse.Namespace) -> int:
    """1 if the mesh that was asked for does not fit the card."""
    from vendor_layers.footprint import report
    from vendor_layers.footprint.ranks import Estimate
    from vendor_layers.footprint.search import Search

    typed, card = arguments.card_size, None
    size = None if typed is None else parse_size("--card-size", typed)
    estimate = Estimate(run_of(arguments))
    if size is not None:
        search = Search(estimate.run, _given(Execution, arguments), size)
        card = report.Card(size, search.fitting(), search.least)
    if arguments.json:
        print(json.dumps(report.to_dict(estimate, card), indent=2))
    else:
        print(report.to_text(estimate, card))
    return int(size is not None and estimate.peak > size)
