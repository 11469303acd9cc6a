"""`vendor-layers finetune`: trains a published model on a file of text or conversations."""

from __future__ import annotations

import argparse
import dataclasses
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from vendor_layers.cli.run import add_card_size, add_launch_arguments, ranks_of
from vendor_layers.core import quant_formats
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.errors import UsageError
from vendor_layers.finetuning.recipe import DECAYS, Execution, Recipe
from vendor_layers.launch import launch, refusals
from vendor_layers.launch.output import show
from vendor_layers.testing.emulator.variables import emulation_of

if TYPE_CHECKING:
    from vendor_layers.finetuning.job import Job

HELP = "Fine-tune a published model on text or conversations, for peft and transformers."
_REQUEST, _SCRIPT = "request.json", "on_rank.py"
_GRACE_SECONDS = 300.0  # to finish a step and save it, after SIGTERM or Ctrl-C


class _AmbiguousRank(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise argparse.ArgumentError(self, "use --lora-r for LoRA's rank, or --ranks for processes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face's hub")
    parser.add_argument(
        "data", metavar="DATA", help='plain text, or JSON lines with "text" or "messages"'
    )
    parser.add_argument("--out", required=True, metavar="FOLDER", help="where the result goes")
    parser.add_argument("--no-merge", action="store_true", help="write the adapter alone")
    parser.add_argument("--restart", action="store_true", help="train anew, and do not resume")
    parser.add_argument("--rank", action=_AmbiguousRank, help=argparse.SUPPRESS)

    add = parser.add_argument_group("what is trained").add_argument
    add("--lora-r", "--lora-rank", type=int, metavar="R", help="the adapters' rank (default: 8)")
    add("--lora-alpha", type=float, metavar="A", help="default: twice --lora-r")
    add("--lora-dropout", type=float, metavar="P", help="default: 0")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add("--quantize", choices=quant_formats.KINDS, help="the form of the frozen weights")
    add("--full", action="store_true", help="train all the weights, and no adapter")

    add = parser.add_argument_group("data").add_argument
    add(
        "--length",
        type=int,
        metavar="N",
        help="tokens in a row (default: 512, or the longest chat)",
    )
    add("--batch", type=int, metavar="N", help="rows in a step, on all ranks together (default: 4)")
    add("--held-out", type=float, metavar="SHARE", help="of DATA, not trained on (default: 0.1)")
    add("--held-out-data", metavar="FILE", help="measure the held-out loss on this file instead")
    add("--encoding", metavar="NAME", help="of the files (default: UTF-8)")

    add = parser.add_argument_group("schedule").add_argument
    add("--steps", type=int, metavar="N", help="how many times the weights are updated")
    add("--epochs", type=float, metavar="N", help="passes over the data (default: 1)")
    add("--learning-rate", type=float, metavar="RATE", help="default: 2e-4, or 2e-5 with --full")
    add("--warmup-steps", type=int, metavar="N", help="default: 5%% of the steps")
    add("--decay", choices=list(DECAYS), help="of the learning rate (default: cosine)")
    add("--weight-decay", type=float, metavar="W", help="AdamW's (default: 0)")
    add("--max-grad-norm", type=float, metavar="NORM", help="0 sets no limit (default: 1)")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--evaluate-every", type=int, metavar="STEPS", help="default: only before and after")
    add("--save-every", type=int, metavar="STEPS", help="default: about once a minute")

    add_launch_arguments(parser, default_ranks=1)
    add_card_size(parser)
    add = parser.add_argument_group("memory and mesh", "These do not change the loss.").add_argument
    add("--accumulation", type=int, metavar="N", help="take each step in N micro-batches")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add(
        "--sharding", choices=LEVELS, help="share state, gradients and weights among the data ranks"
    )
    add("--offload-optimizer", action="store_true", help="keep AdamW's state on the host")
    add("--offload-activations", action="store_true", help="keep what backward needs on the host")
    add("--tensor-parallel", type=int, metavar="N", help="default: the ranks that are left over")
    add("--data-parallel", type=int, metavar="N", help="ranks that share a step's rows")
    add("--pipeline-parallel", type=int, metavar="N", help="ranks that share the layers")
    add("--context-parallel", type=int, metavar="N", help="ranks that share each row")
    add("--expert-parallel", type=int, metavar="N", help="data ranks that share the experts")
    add("--tp-y", type=int, metavar="N", help="columns of the tensor ranks' grid, for 2-D layers")
    add("--sequence-parallel", action="store_true", help="split tokens over the tensor ranks too")


def _settings(kind: Any, given: dict[str, Any]) -> Any:
    names = (field.name for field in dataclasses.fields(kind))
    return kind(**{name: given[name] for name in names if given[name] is not None})


def job_of(arguments: argparse.Namespace) -> Job:
    from vendor_layers.finetuning.job import Job
    from vendor_layers.finetuning.output import Output

    if not arguments.out:
        raise UsageError("--out needs the name of a folder.")
    given = vars(arguments) | ({"ranks": ranks_of(arguments)} if arguments.devices else {})
    held_out = arguments.held_out_data
    return Job(
        arguments.model,
        Path(arguments.data).expanduser(),
        None if held_out is None else Path(held_out).expanduser(),
        Output(Path(arguments.out).expanduser()),
        _settings(Recipe, given),
        _settings(Execution, given),
        arguments.emulate,
    )


def run(arguments: argparse.Namespace) -> int:
    job, emulation = job_of(arguments), emulation_of(arguments.emulate, arguments.card_size)
    job.check()
    with job.output.opened():
        if (request := job.prepare(arguments.restart)) is None:
            print("This run has finished already. Add --restart to repeat it.", file=sys.stderr)
        else:
            work = job.output.work.absolute()
            (work / _REQUEST).write_text(request.to_json())
            script = f"import {__name__}\n{__name__}.on_rank({str(work)!a})\n"
            (work / _SCRIPT).write_text(script)
            with refusals.raised_from(work):
                outcome = launch(
                    [work / _SCRIPT],
                    job.execution.world,
                    signal_grace=_GRACE_SECONDS,
                    devices=arguments.devices,
                    emulation=emulation,
                    echo=True,
                )
            if outcome.status:
                show(f"vendor-layers: {outcome.failure}\n", sys.stderr)
                if job.output.can_resume and not outcome.signal:
                    show("The same command resumes from the last saved step.\n", sys.stderr)
                return outcome.status
            job.publish()
        summary = job.summary()
    print(*summary, sep="\n")
    return 0


def on_rank(work: str) -> None:
    import logging

    from vendor_layers.finetuning import training
    from vendor_layers.finetuning.job import Request

    logging.disable(logging.INFO)  # fleet describes its groups
    request, signals = Request.from_json(Path(work, _REQUEST).read_text()), []
    with refusals.noted_in(work):
        training.start_mesh(request.execution)
        loop = training.Training(request)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: signals.append(number))
        if not loop.run(lambda: bool(signals)) and signals:
            sys.exit(128 + signals[0])  # the command may not know of it, and must not publish
