"""SmolLM2-135M's whole step and its decoding, beside the machine's limits and the peers."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from contextlib import ExitStack

from harness import show, smollm2, use_two_cores, verdict
from turns import best_in_turns, contestant

HAS_TORCH = all(map(importlib.util.find_spec, ("torch", "transformers")))
HAS_LLAMA_CPP = HAS_TORCH and all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
PARAMETERS, NEW_TOKENS = 134_515_008, 64


def step(precision: str, rounds: int) -> None:
    folder, is_float32 = smollm2(), precision == "float32"
    with ExitStack() as stack:
        kinds = {"ours": ("ours", 1), "ours, 2 ranks": ("ours", 2), "bare matmuls": ("bare", 1)}
        kinds |= {f"PyTorch, {kind}": (kind, 1) for kind in ("eager", "compiled") if HAS_TORCH}
        all_ = {
            name: stack.enter_context(contestant("step.py", kind, folder, precision, ranks=ranks))
            for name, (kind, ranks) in kinds.items()
        }
        losses = [who.run("step")[1] for name, who in all_.items() if name != "bare matmuls"]
        if max(losses) > min(losses) * (1.0001 if is_float32 else 1.01):
            sys.exit(f"The first losses differ: {losses}")
        times = best_in_turns({name: (who, "step") for name, who in all_.items()}, rounds)
        peaks = {n: all_[n].run("peak")[1] / 1e6 for n in all_ if n == "ours" or "PyTorch" in n}
        for _ in range(2):
            all_["ours"].run("step, keeping zeros")
        peaks["ours, with clear_grad() keeping zeros"] = all_["ours"].run("peak")[1] / 1e6
    show(f"A step in {precision}", {name: 1000 * value for name, value in times.items()}, "ms")
    verdict(
        "ours / bare matmuls",
        times["ours"] / times["bare matmuls"],
        most=1.2 if is_float32 else 1.6,
    )
    verdict("two ranks / two threads", times["ours, 2 ranks"] / times["ours"], most=1)
    if HAS_TORCH and is_float32:
        fastest = min(times["PyTorch, eager"], times["PyTorch, compiled"])
        verdict("fastest PyTorch / ours", fastest / times["ours"], least=1.35)
    elif HAS_TORCH:
        verdict("compiled PyTorch / ours", times["PyTorch, compiled"] / times["ours"], least=2)
    show("Its peak memory", peaks, "MB")
    for name in (name for name in peaks if "PyTorch" in name):
        verdict(f"ours / {name}", peaks["ours"] / peaks[name], most=0.8)


def decoding(rounds: int) -> None:
    kinds = {f"ours, {kind}": ("ours", kind, 1) for kind in ("float32", "bfloat16", "int8", "nf4")}
    kinds["ours, float32, 2 ranks"] = "ours", "float32", 2
    kinds |= {f"limit, {8 * size} bits": ("limit", str(size * PARAMETERS), 1) for size in (4, 2)}
    if HAS_TORCH:
        kinds["transformers, float32"] = "transformers", "float32", 1
    if HAS_LLAMA_CPP:
        kinds |= {f"llama.cpp, {kind}": ("llama.cpp", kind, 1) for kind in ("F32", "BF16", "Q8_0")}
    folder = smollm2()
    with ExitStack() as stack:
        all_ = {
            name: stack.enter_context(contestant("decoding.py", who, folder, kind, ranks=ranks))
            for name, (who, kind, ranks) in kinds.items()
        }
        tokens = {name: who.run("decode")[1] for name, who in all_.items() if "float32" in name}
        if len(set(map(tuple, tokens.values()))) > 1:
            sys.exit(f"The decoders gave different tokens: {tokens}")
        if (
            HAS_LLAMA_CPP
            and all_["llama.cpp, F32"].run("decode")[1][:8] != tokens["ours, float32"][:8]
        ):
            sys.exit("llama.cpp gave other tokens, so its file is not of this model.")
        times = best_in_turns({name: (who, "decode") for name, who in all_.items()}, rounds)
    rates = {name: NEW_TOKENS / seconds for name, seconds in times.items()}
    show("Greedy decoding", rates, "tokens/s")
    verdict("float32 / its limit", rates["ours, float32"] / rates["limit, 32 bits"], least=0.8)
    verdict("bfloat16 / its limit", rates["ours, bfloat16"] / rates["limit, 16 bits"], least=0.65)
    if HAS_LLAMA_CPP:
        verdict("int8 / llama.cpp's Q8_0", rates["ours, int8"] / rates["llama.cpp, Q8_0"], least=1)
    else:
        print('  For llama.cpp\'s rates: pip install ".[bench,llama-cpp]"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["step", "decoding"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(processor := use_two_cores())
    if arguments.part != "decoding":
        step("float32", arguments.rounds)
        if "bf16" in processor:
            step("bfloat16", arguments.rounds)
        else:
            print("\nA step in bfloat16: not measured, for want of bfloat16 instructions.")
    if arguments.part != "step":
        decoding(arguments.rounds)


if __name__ == "__main__":
    main()
