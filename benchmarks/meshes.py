"""Experts, all-to-all, the pipeline's bubble and long contexts, at two ranks on two cores."""

from __future__ import annotations

import argparse
import importlib.util

from harness import in_process, on_ranks, show, use_two_cores, verdict

HAS_PEERS = all(map(importlib.util.find_spec, ("torch", "transformers")))
STAGES, MICRO_BATCHES, LONG = 2, 8, 8000


def experts() -> None:
    times = on_ranks("mesh_axes.py", 2, "experts")
    peers = in_process("torch_axes.py", "experts") if HAS_PEERS else {}
    show("Mixture of experts, forward and backward", _scaled(times | peers, 1e3), "ms")
    verdict("ours / bare matmuls", times["ours"] / times["bare matmuls"], most=1.3)
    if peers:
        verdict("fastest transformers / ours", min(peers.values()) / times["ours"], least=1)


def all_to_all() -> None:
    times = on_ranks("mesh_axes.py", 2, "all_to_all")
    peers = in_process("torch_axes.py", "all_to_all", threads=1) if HAS_PEERS else {}
    show("All-to-all of 64 KB", _scaled(times | peers, 1e6), "µs")
    if peers:
        verdict("PyTorch on gloo / ours", min(peers.values()) / times["ours"], least=4)


def pipeline() -> None:
    times = on_ranks("mesh_axes.py", STAGES, "pipeline", MICRO_BATCHES)
    busy, step = times["a stage's work alone"], times["ours"]
    ideal = busy * (MICRO_BATCHES + STAGES - 1) / MICRO_BATCHES
    figures = _scaled(times | {"with the ideal bubble": ideal}, 1e3)
    show(f"A pipeline of {STAGES} stages and {MICRO_BATCHES} micro-batches", figures, "ms")
    verdict("ours / with the ideal bubble", step / ideal, most=1.15)
    verdict(f"idle share of the step, ideally {1 - busy / ideal:.2f}", 1 - busy / step)


def context() -> None:
    alone, shared = (on_ranks("mesh_axes.py", ranks, "context", LONG) for ranks in (1, 2))
    for kind in alone:
        figures = {"one rank": alone[kind], "the larger of two context ranks": shared[kind]}
        show(f"Activations at {LONG} tokens, {kind}", _scaled(figures, 1e-6), "MB")
        verdict("two ranks / one", shared[kind] / alone[kind], most=0.58)


def ring() -> None:
    for heads in 8, 1:
        times = on_ranks("mesh_axes.py", 2, "attention", LONG, heads)
        times |= on_ranks("mesh_axes.py", 1, "attention", LONG, heads)
        title = f"Causal attention at {LONG} tokens and {heads} head(s), forward and backward"
        show(title, _scaled(times, 1e3), "ms")
        if heads > 1:
            verdict("ring / Ulysses", times["ring"] / times["ulysses"], most=1.25)
        else:
            verdict("one rank / ring", times["one rank"] / times["ring"], least=1.6)


def _scaled(figures: dict[str, float], factor: float) -> dict[str, float]:
    return {name: factor * value for name, value in figures.items()}


def main() -> None:
    known = {part.__name__: part for part in (experts, all_to_all, pipeline, context, ring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(known)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(known):
        parser.error(f"Unknown parts {sorted(unknown)}. Choose from {', '.join(known)}.")
    processor = use_two_cores()
    print(processor if HAS_PEERS else f'{processor}\nFor PyTorch\'s times: pip install ".[bench]"')
    for name in parts or known:
        known[name]()


if __name__ == "__main__":
    main()
