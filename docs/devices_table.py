"""Writes the table of what each device can do, in reference/backends.md, from emulated runs.

It takes a minute or two. With `--check` it only compares, and with names of devices it only prints.
"""

from __future__ import annotations

import dataclasses
import json
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.launch import launch
from vendor_layers.testing.emulator.variables import emulation_of

PAGE = Path(__file__).parent / "reference" / "backends.md"
START = "<!-- devices table: written by docs/devices_table.py -->\n"
END = "<!-- end of the devices table -->"
DEVICES = {
    "Ascend A2": ("npu", "a2"),
    "XPU P800": ("xpu", "p800"),
    "XPU2": ("xpu", "xpu2"),
    "MLU": ("mlu", ""),
    "SDAA": ("sdaa", ""),
    "GCU": ("gcu", ""),
}
INTRODUCTION = (
    "**This table comes from runs on the emulator, and not on cards.** `python "
    "docs/devices_table.py` runs a small Llama on two emulated ranks, with each device's own "
    "list of kernels. *Yes* means that the losses or logits were the CPU's, and that every "
    "operator had a kernel on the device. *On the host* means that they were the CPU's too, but "
    "that Paddle copies the tensors of the operators listed below to the host and back. "
    "*Refused* means that this package raises an error with the reason before it trains, and "
    "*Raises* that Paddle would raise its own in the first step."
)


@dataclasses.dataclass(frozen=True)
class Feature:
    """`mesh` is for `initialize_model_parallel`."""

    work: str = "train"
    mesh: dict[str, int] = dataclasses.field(default_factory=dict)
    dtype: str = "float32"


TENSOR = {"tensor_model_parallel_size": 2}
FEATURES = {
    "Decode": Feature("decode", TENSOR),
    "Decode with NF4 weights": Feature("decode_quantised", TENSOR),
    "Train in float32, data parallel": Feature(),
    "Train with float16 `auto_cast`": Feature(mesh=TENSOR, dtype="float16"),
    "Train bfloat16 weights": Feature(mesh=TENSOR, dtype="bfloat16"),
    "Train on packed documents": Feature("packed", dtype="float16"),
    "Tensor parallel": Feature(mesh=TENSOR),
    "Sequence parallel": Feature("sequence", TENSOR),
    "2-D tensor parallel": Feature(mesh=TENSOR | {"tp_y": 2}),
    "Context parallel": Feature(mesh={"context_parallel_size": 2}),
    "Expert parallel": Feature("experts", {"expert_parallel_size": 2}),
    "Pipeline parallel": Feature(mesh={"pipeline_model_parallel_size": 2}),
}
TOLERANCES = {"float32": 2e-3, "float16": 5e-3, "bfloat16": 2e-2}  # an XPU multiplies in TF32


def results_of(feature: Feature) -> list[float]:
    """On a rank: two steps' losses, or some logits."""
    import paddle

    import vendor_layers as vl
    from vendor_layers import models, mpu

    dtype = "float32" if paddle.get_device() == "cpu" else feature.dtype
    paddle.set_default_dtype("bfloat16" if dtype == "bfloat16" else "float32")
    layers, experts = mpu.get_pipeline_model_parallel_world_size(), 4 * (feature.work == "experts")
    config = models.Config(64, 32, 32, layers, 2, head_dim=128, num_experts=experts)
    model = models.CausalLM(config, sequence_parallel=feature.work == "sequence")
    for parameter in model.parameters():  # alike on every device, whatever its generator
        if parameter.ndim > 1:
            values = np.random.default_rng(parameter.shape).normal(0, 0.1, parameter.shape)
            on_host = paddle.to_tensor(values, "float32", paddle.CPUPlace())
            parameter.set_value(on_host.astype(parameter.dtype))
    ids = np.random.default_rng(0).integers(0, 64, [2, 8])
    if feature.work.startswith("decode"):
        if feature.work == "decode_quantised":
            vl.quantize(model, "nf4")
        model.generate([[1, 2, 3], [4]], 2, temperature=0)
        with paddle.no_grad():
            return model(ids).numpy().ravel().tolist()
    parameters, is_half = model.parameters(), dtype == "float16"
    optimizer = paddle.optimizer.AdamW(3e-3, 0.9, 0.99, 1e-4, parameters, multi_precision=True)
    scaler, reducer, losses = paddle.amp.GradScaler(is_half, 128.0), mpu.GradientReducer(model), []
    batch = (ids, ids, [[0, 0, 0, 1, 1, 2, 2, 2]] * 2) if feature.work == "packed" else (ids, ids)
    for _ in range(2):
        with paddle.amp.auto_cast(is_half):
            loss = model.forward_backward([batch], scaler)
        reducer.step(optimizer, max_norm=1.0, scaler=scaler)
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def on_a_rank() -> None:
    import vendor_layers as vl
    from vendor_layers import mpu, resolver

    warnings.simplefilter("ignore", vl.errors.FallbackWarning)
    found: dict[str, dict[str, Any]] = {}
    for name, feature in FEATURES.items():
        mpu.destroy_model_parallel()
        resolver.reset()
        mpu.initialize_model_parallel(**{"tensor_model_parallel_size": 1} | feature.mesh)
        try:
            found[name] = {"values": results_of(feature)}
        except vl.errors.UnsupportedError as error:
            found[name] = {"refused": str(error)}
        fallbacks = vl.explain().to_dict()["fallbacks"]
        found[name]["kernels"] = [f for f in fallbacks if re.fullmatch(r"\w+ in \w+", f["subject"])]
    print(json.dumps(found))


def run(device: str | None, chip: str = "") -> list[dict[str, Any]]:
    """What each rank found."""
    print(f"Running on {device or 'the CPU'} {chip}", file=sys.stderr)
    variables = {"VENDOR_LAYERS_EMULATED_CHIP": chip, "VENDOR_LAYERS_STRICT": "0"}
    options: dict[str, Any] = {"emulation": emulation_of(device), "variables": variables}
    outcome = launch([__file__, "--on-a-rank"], 2, timeout=300, **options)
    if outcome.status:
        sys.exit(f"On {device}: {outcome.failure}")
    print(outcome.stderr[0].partition("(emulated):")[2], file=sys.stderr)  # where each was used
    return [json.loads(text.splitlines()[-1]) for text in outcome.stdout]


def cell(name: str, ranks: list[dict[str, Any]], cpu: list[dict[str, Any]]) -> str:
    if any("refused" in found[name] for found in ranks):
        return "Refused"
    kernels = [kernel for found in ranks for kernel in found[name]["kernels"]]
    if any("would raise" in kernel["reason"] for kernel in kernels):
        return "Raises"
    for found, wanted in zip(ranks, cpu, strict=True):
        allowed = TOLERANCES[FEATURES[name].dtype] * np.abs(wanted[name]["values"]).max()
        np.testing.assert_allclose(found[name]["values"], wanted[name]["values"], 0, allowed, name)
    return "On the host" if kernels else "Yes"


def on_the_host(title: str, ranks: list[dict[str, Any]]) -> list[str]:
    """A row for each set of features that share their missing kernels."""
    features = defaultdict[str, list[str]](list)
    for name in FEATURES:
        for subject in {k["subject"] for found in ranks for k in found[name]["kernels"]}:
            features[subject] += [name] * ("values" in ranks[0][name])
    kernels = defaultdict[str, list[str]](list)
    for subject, names in sorted(features.items()):
        kernels["; ".join(names)].append("`{}` in {}".format(*subject.split(" in ")))
    return [f"| {title} | {', '.join(some)} | {at} |" for at, some in sorted(kernels.items()) if at]


def section(titles: list[str]) -> str:
    cpu, runs = run(None), {title: run(*DEVICES[title]) for title in titles}
    lines = [textwrap.fill(INTRODUCTION, 100), "", f"| | {' | '.join(runs)} |"]
    lines.append("|---" * (len(runs) + 1) + "|")
    for name in FEATURES:
        lines.append(f"| {name} | {' | '.join(cell(name, r, cpu) for r in runs.values())} |")
    lines += ["", "| Device | Operators without a kernel | They are needed for |", "|---|---|---|"]
    lines += [row for title, ranks in runs.items() for row in on_the_host(title, ranks)]
    return "\n".join([*lines, "", ""])


def main() -> None:
    words = sys.argv[1:]
    if words == ["--on-a-rank"]:
        on_a_rank()
    elif words and set(words) <= set(DEVICES):
        print(section(words))
    elif words not in ([], ["--check"]):
        sys.exit(f"Give --check, or some of {', '.join(DEVICES)}.")
    else:
        text = PAGE.read_text(encoding="utf-8")
        before, rest = text.split(START)
        current = f"{before}{START}\n{section(list(DEVICES))}{rest[rest.index(END) :]}"
        if not words:
            PAGE.write_text(current, encoding="utf-8")
        elif current != text:
            sys.exit(f"{PAGE.name} does not match the runs. Run `python docs/devices_table.py`.")


if __name__ == "__main__":
    main()
