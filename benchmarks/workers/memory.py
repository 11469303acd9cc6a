"""Growth of the resident set in bytes: for "attention" on some tokens, or for "parameters"."""

from __future__ import annotations

import json
import sys

import paddle
from llama import Config, Llama
from timing import forget_peak, peak_bytes, resident_bytes

from vendor_layers import mpu, ops


def attend(tokens: int) -> None:
    inputs = [paddle.rand([1, tokens, 16, 64]) for _ in range(3)]
    for x in inputs:
        x.stop_gradient = False
    ops.attention(*inputs, causal=True).sum().backward()


def attention_peak(tokens: int) -> int:
    attend(8)
    before = resident_bytes()
    forget_peak()
    attend(tokens)
    return peak_bytes() - before


def parameters() -> int:
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    Llama(Config())
    before = resident_bytes()
    model = Llama(Config(32000, 1024, 2816, 4, 16, 16))
    grown = resident_bytes() - before
    del model
    return grown


if __name__ == "__main__":
    print(
        json.dumps(
            parameters() if sys.argv[1] == "parameters" else attention_peak(int(sys.argv[2]))
        )
    )
