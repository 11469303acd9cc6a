"""Our speed and memory beside the peers', on the same two cores. Times are the best of a run."""

from __future__ import annotations

import argparse
import importlib.util
import operator
import tempfile
from pathlib import Path
from statistics import median

from harness import in_process, on_ranks, show, smollm2, use_two_cores, verdict

from vendor_layers.testing.emulator.variables import emulation_of

HAS_PEERS = all(map(importlib.util.find_spec, ("torch", "transformers")))
OURS = "vendor_layers, 2 ranks"
Charts = dict[str, dict[str, float]]


def block() -> Charts:
    ours = on_ranks("our_block.py", 2)
    fallbacks = ours.pop("fallbacks")
    runs = {OURS: ours, "Paddle, 2 threads": in_process("paddle_block.py")}
    if HAS_PEERS:
        runs["PyTorch, 2 threads"] = in_process("torch_block.py", 1, not fallbacks)
        runs["PyTorch DTensor, 2 ranks"] = in_process("torch_block.py", 2, not fallbacks, threads=1)

    def milliseconds(part: str) -> dict[str, float]:
        times = {name: run[part] for name, run in runs.items() if part in run}
        if f"{part} matmuls" in ours:
            times["bare matmuls, 2 ranks"] = ours[f"{part} matmuls"]
        return {name: 1000 * seconds for name, seconds in times.items()}

    def fastest_peer(*parts: str) -> float:
        return min(run[part] for name, run in runs.items() for part in parts if "PyTorch" in name)

    show("Sequence-parallel gated MLP, forward and backward", milliseconds("mlp"), "ms")
    verdict("ours / bare matmuls", ours["mlp"] / ours["mlp matmuls"], most=1.15)
    verdict("Paddle / ours", runs["Paddle, 2 threads"]["mlp"] / ours["mlp"], least=3.5)
    if HAS_PEERS:
        verdict("DTensor / ours", runs["PyTorch DTensor, 2 ranks"]["mlp"] / ours["mlp"], least=1.8)
    show("Llama block, forward and backward, float32", milliseconds("block"), "ms")
    verdict("ours / bare matmuls", ours["block"] / ours["block matmuls"], most=1.25)
    if HAS_PEERS:
        verdict("fastest PyTorch / ours", fastest_peer("block") / ours["block"], least=1.8)
    if fallbacks:
        print(f"\nLlama block with bfloat16 matmuls: not measured, because {fallbacks[0]}.")
    else:
        show("Llama block with bfloat16 matmuls", milliseconds("block bfloat16"), "ms")
        if HAS_PEERS:
            ratio = fastest_peer("block", "block bfloat16") / ours["block bfloat16"]
            verdict("fastest PyTorch / ours", ratio, least=1)
    return {"Llama block, forward and backward (ms, lower is better)": milliseconds("block")}


def saving() -> Charts:
    with tempfile.TemporaryDirectory() as folder:
        found = on_ranks("saving.py", 2, smollm2(), folder)
    show("Saving SmolLM2-135M with AdamW, 2 ranks", {k: 1e3 * v for k, v in found.items()}, "ms")
    blocking, alone, call, beside = found.values()
    verdict("background / blocking", call / blocking, most=1 / 3)
    verdict("the same, with the next step's delay", (call + beside - alone) / blocking)
    return {}


def collectives() -> Charts:
    times = on_ranks("collectives.py", 2)
    for size, target in (("4 KB", 8), ("4 MB", 4)):
        pair = {name: 1e6 * times[f"{name} {size}"] for name in ("ours", "gloo")}
        show(f"All-reduce of {size}", pair, "µs")
        verdict("gloo / ours", pair["gloo"] / pair["ours"], least=target)
    names = ("reducer", "one by one", "DataParallel")
    added = {name: 1000 * (times[name] - times["backward"]) for name in names}
    show(
        f"Time added to backward by reducing 300 gradients, {times['megabytes']:.0f} MB",
        added,
        "ms",
    )
    verdict("one gloo all-reduce each / ours", added["one by one"] / added["reducer"], least=5)
    verdict("DataParallel / ours", added["DataParallel"] / added["reducer"])
    return {}


def overhead() -> Charts:
    runs = [on_ranks("overhead.py", 2, emulation=emulation_of("npu")) for _ in range(5)]
    for way, title in (("forward", "A call"), ("both", "A call and its backward")):
        print(f"\n{title} on the emulated NPU: µs that ours adds, the median of five runs")
        for name in runs[0]:
            theirs = [1e6 * run[name][f"Paddle's {way}"] for run in runs]
            ours = [1e6 * run[name][f"ours {way}"] for run in runs]
            added = list(map(operator.sub, ours, theirs))
            label = f"{name}, to {median(theirs):.0f} ({min(added):.0f} to {max(added):.0f})"
            verdict(label, median(added), most=30 * (way == "both" and "Parallel" in name))
    return {}


def memory() -> Charts:
    peaks = {f"{n} tokens": in_process("memory.py", "attention", n) / 1e6 for n in (800, 8000)}
    show("Attention's peak memory, forward and backward", peaks, "MB")
    verdict("8000 / 800", peaks["8000 tokens"] / peaks["800 tokens"], most=12)
    held = {degree: on_ranks("memory.py", degree, "parameters") / 1e6 for degree in (1, 2, 3, 4)}
    show("Rank 0's parameter memory", {f"degree {n}": size for n, size in held.items()}, "MB")
    for degree in (2, 3, 4):
        verdict(f"degree {degree} / its share", degree * held[degree] / held[1], most=1.1)
    return {}


def packing() -> Charts:
    times = {name: 1000 * seconds for name, seconds in in_process("packing.py").items()}
    show("Attention over 16 documents of 512 tokens, forward and backward", times, "ms")
    verdict("one row / 16 rows", times["one row"] / times["16 rows"], most=1.3)
    peaks = {name: in_process("packing.py", name) / 1e6 for name in times}
    show("Its peak memory, with the inputs", peaks, "MB")
    verdict("one row / 16 rows", peaks["one row"] / peaks["16 rows"], most=1.2)
    return {}


def draw(charts: Charts, processor: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}
    figure, rows = pyplot.subplots(len(charts), figsize=(7, 2 * len(charts)), squeeze=False)
    for (axes,), (title, figures) in zip(rows, charts.items(), strict=True):
        colours = ["#1f6feb" if "vendor_layers" in name else "#9aa4af" for name in figures]
        axes.bar_label(axes.barh(*zip(*figures.items(), strict=True), color=colours), fmt=" %.0f")
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(processor, fontsize=8)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parts = block, collectives, overhead, memory, packing, saving
    known = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(known)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the block here")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"Unknown parts {sorted(unknown)}. Choose from {', '.join(known)}.")
    processor, charts = use_two_cores(), {}
    print(processor if HAS_PEERS else f'{processor}\nFor PyTorch\'s times: pip install ".[bench]"')
    for name in arguments.parts or known:
        charts |= known[name]()
    if arguments.chart and charts:
        draw(charts, processor, arguments.chart)


if __name__ == "__main__":
    main()
