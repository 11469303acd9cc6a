"""A whole step of SmolLM2 on two sequences of 512 tokens: "ours", "bare", "eager" or "compiled"."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import serve

ROWS = np.random.default_rng(0).integers(49152, size=(2, 512))
Tasks = dict[str, Callable[[], object]]


def ours(folder: Path, precision: str) -> Tasks:
    import paddle

    import vendor_layers as vl

    vl.mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model, rows = vl.models.from_pretrained(folder), paddle.to_tensor(ROWS)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    reducer = vl.mpu.GradientReducer(model)

    def step(keeps_zeros: bool = False) -> float:
        with vl.matmul_precision(precision):
            loss = model(rows, rows)
        loss.backward()
        reducer.step(optimizer, max_norm=1.0)
        optimizer.clear_grad(keeps_zeros)  # False drops the gradients, as PyTorch does
        return loss.item()

    return {"step": step, "step, keeping zeros": lambda: step(True)}


def bare(folder: Path, precision: str) -> Tasks:
    """The three products of each linear layer and of the head, straight on oneDNN."""
    from vendor_layers.backends.cpu.libraries import load_onednn
    from vendor_layers.models import read_config

    config, onednn, tokens = read_config(folder), load_onednn(), ROWS.size
    width, inner = config.hidden_size, config.intermediate_size
    fused = width + 2 * config.kv_heads * config.head_width
    shapes = [(width, fused), (width, width), (width, 2 * inner), (inner, width)]
    shapes = shapes * config.num_hidden_layers + [(width, config.vocab_size)]
    gemm, dtype = (
        (onednn.gemm, "float32") if precision == "float32" else (onednn.gemm_bfloat16, "u2")
    )
    weights = [np.ones(shape, dtype) for shape in shapes]
    x, dy = (np.full((tokens, n), 0x3F80, dtype) for n in (inner, config.vocab_size))
    for weight in weights:
        weight *= 0x3F80  # which is 1 in bfloat16
    out = np.zeros(dy.size, "float32")

    def step() -> None:
        a, d, c = (array.ctypes.data for array in (x, dy, out))
        for weight in weights:
            (k, n), b = weight.shape, weight.ctypes.data
            gemm(b"N", b"N", tokens, n, k, 1.0, a, k, b, n, 0.0, c, n)
            gemm(b"N", b"T", tokens, k, n, 1.0, d, n, b, n, 0.0, c, k)
            gemm(b"T", b"N", k, n, tokens, 1.0, a, k, d, n, 0.0, c, n)

    return {"step": step}


def pytorch(folder: Path, precision: str, is_compiled: bool) -> Tasks:
    import torch
    from transformers import AutoModelForCausalLM

    model, rows = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        torch.tensor(ROWS),
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            logits = model(rows, use_cache=False).logits[:, :-1]
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), rows[:, 1:].flatten()
        )

    forward = torch.compile(loss_of) if is_compiled else loss_of

    def step() -> float:
        (loss := forward(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"step": step}


if __name__ == "__main__":
    who, arguments = sys.argv[1], (Path(sys.argv[2]), sys.argv[3])
    own = {"ours": ours, "bare": bare}
    serve(own[who](*arguments) if who in own else pytorch(*arguments, who == "compiled"))
