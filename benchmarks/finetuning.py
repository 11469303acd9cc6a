"""Quantised weights beside float32 and bitsandbytes, and a step of LoRA beside peft's."""

from __future__ import annotations

from contextlib import ExitStack

from harness import show, smollm2, use_two_cores, verdict
from turns import best_in_turns, contestant

KINDS = ("float32", "bfloat16", "int8", "nf4")


def main() -> None:
    print(use_two_cores())
    with ExitStack() as stack:
        ours, theirs = (
            {
                kind: stack.enter_context(contestant("adapting.py", who, smollm2(), kind))
                for kind in kinds
            }
            for who, kinds in (("ours", KINDS), ("peft", ("float32", "nf4")))
        )
        memory = {kind: who.run("memory")[1] for kind, who in ours.items()}
        for key, title in (("held", "SmolLM2-135M, resident"), ("loading", "The peak of its load")):
            show(title, {kind: found[key] / 1e6 for kind, found in memory.items()}, "MB")
            share = memory["nf4"][key] / memory["float32"][key]
            verdict("nf4 / float32", share, most=0.2 * (key == "held"))

        found = {kind: who.run("perplexity")[1] for kind, who in ours.items()}
        peers = {kind: who.run("perplexity")[1] for kind, who in theirs.items()}
        show("Perplexity", found | {f"transformers, {k}": v for k, v in peers.items()}, "")
        rise = {
            kind: round(100 * (value / found["float32"] - 1), 2) for kind, value in found.items()
        }
        verdict("bfloat16, rise in %", rise["bfloat16"])
        verdict("int8, rise in %", rise["int8"], most=1)
        most = round(100 * (peers["nf4"] / peers["float32"] - 1), 2)
        verdict("nf4, rise in %, against bitsandbytes'", rise["nf4"], most=most)
        for kind in ("int8", "nf4"):
            rounded = ours[kind].run("perplexity in generate")[1]
            further = 100 * (rounded / found[kind] - 1)
            verdict(f"{kind}, further rise in generate, in %", further, most=0.3)

        entries = {"LoRA": ours["float32"], "QLoRA in nf4": ours["nf4"], "peft": theirs["float32"]}
        times = best_in_turns({name: (who, "step") for name, who in entries.items()}, 3)
        show("A step on 512 tokens, rank 8", {k: 1000 * v for k, v in times.items()}, "ms")
        verdict("peft / our LoRA", times["peft"] / times["LoRA"], least=1)


if __name__ == "__main__":
    main()
