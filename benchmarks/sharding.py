"""Each level of sharding on SmolLM2-135M at two ranks, beside plain data parallel and FSDP2."""

from __future__ import annotations

import argparse
import importlib.util

from harness import show, smollm2, use_two_cores, verdict
from turns import best_in_turns, contestant

HAS_PEER = all(map(importlib.util.find_spec, ("torch", "transformers")))
# The most memory and time, over plain data parallel's.
TARGETS = {"os": (0.8, 1.1), "os_g": (0.68, 1.15), "p_g_os": (0.58, 1.3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each (default: 3)")
    rounds, folder, times = parser.parse_args().rounds, smollm2(), {}
    print(use_two_cores())
    # One at a time takes turns with plain data parallel, since all five would not fit in memory.
    with contestant("sharded_step.py", folder, "plain", ranks=2) as plain:
        for kind in [*TARGETS, *["fsdp2"] * HAS_PEER]:
            with contestant("sharded_step.py", folder, kind, ranks=2) as other:
                both = {"plain data parallel": plain, kind: other}
                seconds = best_in_turns({name: (who, "step") for name, who in both.items()}, rounds)
                show("A step", {name: 1e3 * value for name, value in seconds.items()}, "ms")
                times[kind] = seconds[kind] / seconds["plain data parallel"]
                most_memory, most_time = TARGETS.get(kind, (0, 0))
                verdict(f"{kind} / plain", times[kind], most=most_time)
                sizes = {"peak": ("The peak of a rank's process", 0.0)}
                if kind in TARGETS:
                    sizes["held"] = "Weights, gradients and state on the fuller rank", most_memory
                for task, (title, most) in sizes.items():
                    found = {name: who.largest(task) / 1e6 for name, who in both.items()}
                    show(title, found, "MB")
                    verdict(
                        f"{kind} / plain", found[kind] / found["plain data parallel"], most=most
                    )
    print()
    for level in TARGETS if HAS_PEER else ():
        verdict(f"time of {level} / FSDP2", times[level] / times["fsdp2"], most=1)


if __name__ == "__main__":
    main()
