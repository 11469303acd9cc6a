"""SmolLM2-135M's whole step and its decoding, beside the machine's limits and the peers."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from harness import show, smollm2, use_two_cores, verdict
from turns import Contestant, Times, contestant, in_turns, median_ratio

HAS_TORCH = all(map(importlib.util.find_spec, ("torch", "transformers")))
HAS_LLAMA_CPP = HAS_TORCH and all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
LLAMA_CPP_AVX2 = Path(sys.prefix, "llama-avx2")
PARAMETERS, NEW_TOKENS, PROMPT_TOKENS = 134_515_008, 64, 512
FORMS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "nf4": "IQ4_NL"}  # and llama.cpp's
EIGHT = "ours, float32, eight rows"


def step(precision: str, rounds: int) -> None:
    folder, is_float32 = smollm2(), precision == "float32"
    with ExitStack() as stack:
        kinds = {"bare matmuls": ("bare", 1), "ours": ("ours", 1), "ours, 2 ranks": ("ours", 2)}
        kinds |= {f"PyTorch, {kind}": (kind, 1) for kind in ("eager", "compiled") if HAS_TORCH}
        all_ = {
            name: stack.enter_context(contestant("step.py", kind, folder, precision, ranks=ranks))
            for name, (kind, ranks) in kinds.items()
        }
        losses = [who.run("step")[1] for name, who in all_.items() if name != "bare matmuls"]
        if max(losses) > min(losses) * (1.0001 if is_float32 else 1.01):
            sys.exit(f"The first losses differ: {losses}")
        times = in_turns({name: (who, "step") for name, who in all_.items()}, rounds)
        peaks = {n: all_[n].run("peak")[1] / 1e6 for n in all_ if n == "ours" or "PyTorch" in n}
        for _ in range(2):
            all_["ours"].run("step, keeping zeros")
        peaks["ours, with clear_grad() keeping zeros"] = all_["ours"].run("peak")[1] / 1e6
    show(f"A step in {precision}", {name: 1000 * median(t) for name, t in times.items()}, "ms")
    ratio = partial(median_ratio, times)
    verdict("ours / bare matmuls", ratio("ours", "bare matmuls"), most=1.18 if is_float32 else 1.5)
    verdict("two ranks / two threads", ratio("ours, 2 ranks", "ours"))
    if HAS_TORCH:
        verdict("eager PyTorch / ours", ratio("PyTorch, eager", "ours"))
        least = 0 if is_float32 else 1.6
        verdict("compiled PyTorch / ours", ratio("PyTorch, compiled", "ours"), least=least)
    show("Its peak memory", peaks, "MB")
    for name in (name for name in peaks if "PyTorch" in name):
        verdict(f"ours / {name}", peaks["ours"] / peaks[name], most=0 if is_float32 else 0.75)


def decoders(stack: ExitStack) -> dict[str, Contestant]:
    """Each beside its peer, so that the two are timed at nearly the same moment."""
    kinds: dict[str, tuple[str, object, int]] = {}
    for form, theirs in FORMS.items():
        if size := {"float32": 4, "bfloat16": 2}.get(form):
            kinds[f"limit, {form}"] = "limit", size * PARAMETERS, 1
        kinds[f"ours, {form}"] = "ours", form, 1
        if HAS_LLAMA_CPP:
            kinds[f"llama.cpp, {theirs}"] = "llama.cpp", theirs, 1
    kinds["ours, float32, 2 ranks"] = "ours", "float32", 2
    if HAS_TORCH:
        kinds["transformers, float32"] = "transformers", "float32", 1
    return {
        name: stack.enter_context(contestant("decoding.py", who, smollm2(), kind, ranks=ranks))
        for name, (who, kind, ranks) in kinds.items()
    }


def require_the_same_tokens(all_: dict[str, Contestant]) -> None:
    exact = [name for name in all_ if "float32" in name and "limit" not in name]
    tokens = {name: all_[name].run("decode")[1] for name in exact}
    if len(set(map(tuple, tokens.values()))) > 1:
        sys.exit(f"The decoders gave different tokens: {tokens}")
    if HAS_LLAMA_CPP and all_["llama.cpp, F32"].run("decode")[1][:8] != tokens["ours, float32"][:8]:
        sys.exit("llama.cpp gave other tokens, so its file is not of this model.")


def over_llama_cpp(times: Times, least: Mapping[str, float]) -> None:
    if not HAS_LLAMA_CPP:
        print('  For llama.cpp\'s rates: pip install ".[bench,llama-cpp]"')
    for form, theirs in FORMS.items() if HAS_LLAMA_CPP else ():
        speed_up = median_ratio(times, f"llama.cpp, {theirs}", f"ours, {form}")
        verdict(f"{form} / llama.cpp's {theirs}", speed_up, least=least.get(form, 0))


def decoding(rounds: int) -> None:
    with ExitStack() as stack:
        all_ = decoders(stack)
        require_the_same_tokens(all_)
        entries = {EIGHT: (all_["ours, float32"], "eight rows")}
        times = in_turns(entries | {name: (who, "decode") for name, who in all_.items()}, rounds)
        readers = {name: (who, "prompt") for name, who in all_.items() if "limit" not in name}
        prompt_times = in_turns(readers, rounds)
    rates = {name: NEW_TOKENS * (8 if name == EIGHT else 1) / median(times[name]) for name in times}
    show("Greedy decoding", rates, "tokens/s")
    ratio = partial(median_ratio, times)
    for form, least in (("float32", 0.85), ("bfloat16", 0.7)):
        verdict(f"{form} / its limit", ratio(f"limit, {form}", f"ours, {form}"), least=least)
    over_llama_cpp(times, dict.fromkeys(("float32", "bfloat16", "int8"), 1.1))
    verdict("nf4 / our int8", ratio("ours, int8", "ours, nf4"), least=1.1)
    verdict("eight rows / one", 8 * ratio("ours, float32", EIGHT), least=3.5)
    rates = {name: PROMPT_TOKENS / median(seconds) for name, seconds in prompt_times.items()}
    show(f"A prompt of {PROMPT_TOKENS} tokens", rates, "tokens/s")
    over_llama_cpp(prompt_times, dict.fromkeys(FORMS, 1.0))


def cap_at_avx2() -> None:
    """For every contestant. llama.cpp settles its instructions when it is built."""
    if HAS_LLAMA_CPP and not LLAMA_CPP_AVX2.is_dir():
        sys.exit("For llama.cpp to be capped too, first run: make .venv/llama-avx2")
    os.environ["PYTHONPATH"] = str(LLAMA_CPP_AVX2)
    os.environ |= dict.fromkeys(("VENDOR_LAYERS_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY"), "avx2")
    os.environ |= dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["step", "decoding"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="use no wider instructions")
    arguments = parser.parse_args()
    print(processor := use_two_cores(), *["capped at AVX2"] * arguments.avx2, sep=", ")
    if arguments.avx2:
        cap_at_avx2()
    if arguments.part != "decoding":
        step("float32", arguments.rounds)
        if "bf16" in processor and not arguments.avx2:
            step("bfloat16", arguments.rounds)
        else:
            print("\nA step in bfloat16: not measured, for want of bfloat16 instructions.")
    if arguments.part != "step":
        decoding(arguments.rounds)


if __name__ == "__main__":
    main()
