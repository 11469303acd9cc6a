"""Growth of the resident set in bytes: for "attention" on some tokens, or for "parameters"."""

from __future__ import annotations

import json
import sys

import paddle
from timing import forget_peak, peak_bytes, resident_bytes

from vendor_layers import mpu, ops
from vendor_layers.models import CausalLM, Config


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
    CausalLM(Config(259, 128, 352, 2, 4))
    before = resident_bytes()
    model = CausalLM(Config(32000, 1024, 2816, 4, 16, tie_word_embeddings=True))
    grown = resident_bytes() - before
    del model
    return grown


if __name__ == "__main__":
    print(
        json.dumps(
            parameters() if sys.argv[1] == "parameters" else attention_peak(int(sys.argv[2]))
        )
    )
