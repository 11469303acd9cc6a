"""`vendor-layers generate`: continues prompts with a published model."""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vendor_layers.cli.run import add_card_size, add_launch_arguments, ranks_of
from vendor_layers.core import quant_formats
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.launch import launch, refusals
from vendor_layers.testing.emulator.variables import emulation_of

if TYPE_CHECKING:
    from vendor_layers.models import Tokenizer

HELP = "Continue a prompt with a published model, and write the new text to standard output."
_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "seed")
_REQUEST = "request.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face's hub")
    # With nargs="?", Python before 3.12 would not find it after an option.
    prompt = parser.add_argument("prompt", metavar="[PROMPT]", help="default: standard input")
    prompt.required = False
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="one prompt on each line, as text or JSON. Each answer is written as a JSON string on "
        "one line",
    )
    parser.add_argument("--encoding", metavar="NAME", help="of FILE or of a pipe (default: UTF-8)")
    parser.add_argument(
        "--batch", type=int, default=16, metavar="N", help="prompts at a time (default: 16)"
    )
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message, with --chat")
    group = parser.add_argument_group("sampling", "The defaults are in generation_config.json.")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="256 if that sets no limit")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="1 sets no limit")
    group.add_argument("--top-k", type=int, metavar="K", help="0 sets no limit")
    group.add_argument("--seed", type=int, metavar="N", help="makes the draws repeatable")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="LoRA, in peft's format")
    parser.add_argument("--quantize", choices=quant_formats.KINDS, help="the form of the weights")
    add_launch_arguments(parser, default_ranks=1)
    add_card_size(parser)


def run(arguments: argparse.Namespace) -> int:
    """All that can be checked without the weights is checked before they are downloaded."""
    from vendor_layers import models
    from vendor_layers.models import prompts, sampling

    options = {name: getattr(arguments, name) for name in _SAMPLING}
    sampling.Sampling.of({}, **options)
    batch, ranks = whole_number("--batch", arguments.batch), ranks_of(arguments)
    emulation, adapter = emulation_of(arguments.emulate, arguments.card_size), arguments.adapter
    if arguments.system is not None and not arguments.chat:
        raise UsageError("--system is a message of a conversation, so it needs --chat.")
    if adapter is not None and not (adapter / "adapter_config.json").is_file():
        raise UsageError(f"{adapter} has no adapter_config.json. Give --adapter a LoRA folder.")
    given = _given_prompts(arguments)
    if arguments.chat:
        given = [prompts.as_chat(prompt, arguments.system) for prompt in given]
    folder = models.folder_of(arguments.model, weights=False)
    config, tokenizer = models.read_config(folder), models.Tokenizer(folder)
    settled = sampling.Sampling.of(sampling.stored_settings(folder), **options)
    rows = [prompts.ids_of(prompt, tokenizer, config) for prompt in given]
    longest = max(rows, key=len)
    settled.limit(len(longest))
    # Not a refusal, since a scaled rope may reach further than config.json says.
    if len(longest) > (config.max_position_embeddings or math.inf):
        print(
            f"{given[rows.index(longest)].place} has {len(longest)} tokens, and the model was made "
            f"for {config.max_position_embeddings}. Its answer may make no sense.",
            file=sys.stderr,
        )
    request = {
        "folder": str(models.folder_of(arguments.model).absolute()),
        "adapter": adapter and str(adapter.absolute()),
        "quantize": arguments.quantize,
        "options": options,
        "rows": rows,
        "are_texts": [isinstance(prompt, prompts.Prompt) for prompt in given],
        "batch": batch,
        "streams": arguments.prompts is None,
    }
    with (
        tempfile.TemporaryDirectory(prefix="vendor-layers-") as name,
        refusals.raised_from(Path(name)),
    ):
        script = Path(name, "on_rank.py")
        script.write_text(f"import {__name__}\n{__name__}.on_rank({name!r})\n", "utf-8")
        Path(name, _REQUEST).write_text(json.dumps(request))
        outcome = launch([script], ranks, devices=arguments.devices, emulation=emulation, echo=True)
    if outcome.status:
        print(f"vendor-layers: {outcome.failure}", file=sys.stderr)
    return outcome.status


def _given_prompts(arguments: argparse.Namespace) -> list[Any]:
    from vendor_layers.models import prompts

    if arguments.prompts is not None:
        if arguments.prompt is not None:
            raise UsageError("Give a PROMPT or --prompts FILE, and not both.")
        return prompts.in_file(arguments.prompts, arguments.encoding)
    if (text := arguments.prompt) is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("Give a PROMPT, or --prompts FILE, or pipe a prompt in.")
        return [prompts.piped(sys.stdin.buffer.read(), arguments.encoding)]
    if os.path.isfile(text):
        print(f"The prompt is the name {text}. To read that file, use --prompts.", file=sys.stderr)
    return [prompts.Prompt("The prompt", text)]


def on_rank(job: str) -> None:
    output = os.dup(1)
    os.dup2(2, 1)  # vendors' packages print as they load
    with refusals.noted_in(job):
        _answer(json.loads(Path(job, _REQUEST).read_text()), output)


def _answer(request: dict[str, Any], output: int) -> None:
    import logging

    import paddle

    from vendor_layers import lora, models, mpu
    from vendor_layers.models.sampling import MAX_NEW_TOKENS, Sampling

    # There is nothing to save after Ctrl-C or `| head`, and Paddle's handler would print a crash.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    logging.disable(logging.INFO)  # fleet describes its groups
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = models.from_pretrained(request["folder"], request["quantize"])
    if request["adapter"]:
        lora.load(request["adapter"], model)
        # Merged weights decode faster. An adapter of a tied embedding has to stay as it is.
        with suppress(UnsupportedError):
            model = model if request["quantize"] else lora.merge(model)
    settled = Sampling.of(model.generation_config, **request["options"])
    is_first, tokenizer = paddle.distributed.get_rank() == 0, models.Tokenizer(request["folder"])
    unfinished = 0
    for start in range(0, len(request["rows"]), request["batch"]):
        batch = slice(start, start + request["batch"])
        rows, are_texts = request["rows"][batch], request["are_texts"][batch]
        # An answer in a chat is a text of its own, so it begins with no space.
        continued: list[list[int]] = [
            ids if is_text else [] for ids, is_text in zip(rows, are_texts, strict=True)
        ]
        answers = _Answers(tokenizer, continued, settled.stop_tokens, output, request["streams"])
        found = model.generate(
            rows, **request["options"], on_token=answers.add if is_first else None
        )
        unfinished += sum(ids[-1] not in settled.stop_tokens for ids in found if ids)
        if is_first:
            answers.finish()
    if is_first and unfinished and request["options"]["max_new_tokens"] is None:
        limit = settled.max_new_tokens or settled.max_length or MAX_NEW_TOKENS
        print(f"Stopped at the limit of {limit} tokens. --max-new-tokens sets it.", file=sys.stderr)


class _Answers:
    """Writes one prompt's text as it comes, or a batch's as JSON lines at its end."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: list[list[int]],
        stop_tokens: tuple[int, ...],
        output: int,
        streams: bool,
    ) -> None:
        self._decoders = [tokenizer.stream(prompt) for prompt in prompts]
        self._texts = [""] * len(prompts)
        self._stop_tokens, self._output, self._streams = stop_tokens, output, streams

    def add(self, row: int, token: int | None) -> None:
        text = "" if token in self._stop_tokens else self._decoders[row](token)
        self._texts[row] += text
        if self._streams:
            os.write(self._output, text.encode())

    def finish(self) -> None:
        for row in range(len(self._texts)):
            self.add(row, None)
            line = "" if self._streams else json.dumps(self._texts[row], ensure_ascii=False)
            os.write(self._output, f"{line}\n".encode())
