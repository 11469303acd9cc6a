"""How far each way of offloading lowers the peak of the emulated device. It measures no speed.

vendor-layers run --ranks 1 --emulate npu benchmarks/offloading.py
"""

from __future__ import annotations

import argparse
import gc

import numpy as np
import paddle
from harness import verdict

import vendor_layers as vl
from vendor_layers import models, offload
from vendor_layers.testing import emulator

WAYS = ("optimizer_state", "master_remainders", "activations")


def train(ways: tuple[str, ...], layers: int, tokens: int) -> tuple[int, int, list[float]]:
    """The peak of two steps, the bytes that were moved or dropped, and the losses."""
    gc.collect()
    paddle.seed(0)
    config = models.Config(49152, 576, 1536, layers, 9, 3, tie_word_embeddings=True)
    model = models.CausalLM(config)  # SmolLM2-135M's shape
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    paddle.amp.decorate(model, optimizer, "O2", "bfloat16")
    for way in ways:
        getattr(offload, way)(model.model.layers if way == "activations" else optimizer)
    ids, losses = np.random.default_rng(0).integers(0, config.vocab_size, [1, tokens]), []
    emulator.reset_max_memory_allocated()
    for _ in range(2):
        losses.append(model.forward_backward([(ids, ids)]).item())
        optimizer.step()
        optimizer.clear_grad()
    report = vl.explain().to_dict()["offload"]
    return emulator.max_memory_allocated(), sum(report[way]["bytes"] for way in ways), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128)
    size = vars(parser.parse_args())
    whole, _, wanted = train((), **size)
    print(f"No offloading: a peak of {whole / 1e6:,.0f} MB, and the losses {wanted}")
    for ways in [*((way,) for way in WAYS), WAYS]:
        peak, moved, losses = train(ways, **size)
        print(f"{', '.join(ways)}: a peak of {peak / 1e6:,.0f} MB, {moved / 1e6:,.0f} MB moved")
        if losses != wanted:
            raise SystemExit(f"The losses differ: {losses}")
        if len(ways) == 1:
            verdict("The fall of the peak / the bytes moved", (whole - peak) / moved, least=0.8)


if __name__ == "__main__":
    main()
